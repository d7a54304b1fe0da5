import itertools

import numpy as np
import pytest
import timm
import torch
from scipy.interpolate import RectBivariateSpline

import sslvit
from sslvit import InputError
from sslvit.backbones.backbone_config import BackboneConfig
from sslvit.backbones.build import create, reconfigure
from sslvit.backbones.layers.positions import geometric_knots, resize_bias
from sslvit.interchange import timm_folder
from support import build

NAME = "swin_tiny_patch4_window7_224"


def small(**settings):
    shape = {"name": NAME, "image_size": 32, "width": 12, "depth": [2, 2], "heads": [2, 3]}
    torch.manual_seed(0)
    swin = create(BackboneConfig(**shape | settings).spec()).eval()
    for block in swin.blocks():  # large enough that a wrong bias or mask would show
        torch.nn.init.normal_(block.attn.relative_position_bias_table)
        torch.nn.init.normal_(block.attn.qkv.weight, std=0.3)
    return swin


def naive_attention(block, x, window, shift):
    """Over all pairs of tokens. Shifted windows are drawn on the image, with no cyclic roll."""
    attention, (built_h, built_w) = block.attn, block.window_size
    places = list(itertools.product(*map(range, x.shape[1:3])))
    bias = torch.full((attention.num_heads, len(places), len(places)), -torch.inf)
    for (i, query), (j, key) in itertools.product(enumerate(places), repeat=2):
        sides = zip(query, key, window, shift, strict=True)
        if all((a - s) // w == (b - s) // w for a, b, w, s in sides):
            dy, dx = query[0] - key[0], query[1] - key[1]
            row = (dy + built_h - 1) * (2 * built_w - 1) + dx + built_w - 1
            bias[:, i, j] = attention.relative_position_bias_table[row]
    qkv = attention.qkv(x.flatten(1, 2)).unflatten(-1, (3, attention.num_heads, -1))
    q, k, v = qkv.permute(2, 0, 3, 1, 4)
    weights = (q @ k.mT / q.shape[-1] ** 0.5 + bias).softmax(dim=-1)
    return attention.proj((weights @ v).transpose(1, 2).flatten(2)).view(x.shape)


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize(
    ("block", "grid", "window", "shift"),
    [
        (0, (8, 8), (4, 4), (0, 0)),
        (1, (8, 8), (4, 4), (2, 2)),
        (1, (6, 6), (3, 3), (1, 1)),
        (1, (4, 12), (4, 4), (0, 2)),
        (1, (2, 2), (2, 2), (0, 0)),
    ],
)
@torch.no_grad()
def test_attention_equals_the_naive_formula(fused, block, grid, window, shift):
    block, x = small().blocks()[block], torch.randn(2, *grid, 12)
    assert block.attn.fused_attn
    block.attn.fused_attn = fused
    torch.testing.assert_close(block._attn(x), naive_attention(block, x, window, shift))


def seen_by(block, side, row, column):
    x = torch.randn(1, side, side, 12, requires_grad=True)
    block(x)[0, row, column].square().sum().backward()
    return {tuple(place) for place in (x.grad[0].abs().amax(dim=-1) > 1e-12).nonzero().tolist()}


def square(start, stop):
    return set(itertools.product(range(start, stop), repeat=2))


def test_attention_stays_in_a_window_and_the_shift_links_neighbouring_ones():
    plain, shifted = small().blocks()[:2]
    assert seen_by(plain, 8, 3, 3) == square(0, 4)
    assert seen_by(shifted, 8, 3, 3) == square(2, 6)


@pytest.mark.parametrize("side", [56, 24, 12])  # 12 is where timm's padding joins the edges
def test_opposite_edges_never_attend_to_each_other(side):
    shifted = small(image_size=224, window=7).blocks()[1]
    assert seen_by(shifted, side, 0, 0) == square(0, 3)
    assert min(min(place) for place in seen_by(shifted, side, side - 1, side - 1)) >= side - 4


@torch.no_grad()
def test_merging_halves_the_grid_and_doubles_the_width():
    swin, x = small(), torch.randn(2, 8, 8, 12)
    merging = swin.net.layers[1].downsample
    corners = [x[:, row::2, column::2] for row, column in ((0, 0), (1, 0), (0, 1), (1, 1))]
    expected = merging.norm(torch.cat(corners, dim=-1)) @ merging.reduction.weight.T
    torch.testing.assert_close(merging(x), expected)
    assert swin(torch.randn(2, 3, 32, 32)).patches.shape == (2, 4 * 4, 24)
    assert (swin.grid, swin.stride, swin.dim) == ((4, 4), 8, 24)


@pytest.mark.parametrize("size", [32, [32, 48]])
@torch.no_grad()
def test_at_its_own_size_it_is_timms_model(size):
    swin = small(image_size=size)
    images = torch.randn(2, 3, *swin.image_size)
    assert type(swin.to_timm().layers[0].blocks[0]).__module__.startswith("timm.")
    torch.testing.assert_close(swin(images).pooled, swin.to_timm()(images))


@pytest.mark.parametrize(("size", "windows"), [(96, (6, 6, 6, 3)), (64, (4, 4, 4, 2))])
@torch.no_grad()
def test_a_local_crop_gives_the_features_of_a_swin_built_for_its_size(size, windows):
    swin = small(image_size=224, depth=[2, 2, 2, 2], heads=[2, 2, 2, 2])
    args = swin.spec.args | {"img_size": size, "window_size": windows}
    built = timm.create_model(NAME, num_classes=0, **args).eval()
    weights = swin.net.state_dict()
    for name in [name for name in weights if name.endswith("bias_table")]:
        edge = 7 - windows[int(name.split(".")[1])]
        weights[name] = weights[name].view(13, 13, -1)[edge:-edge, edge:-edge].flatten(0, 1)
    built.load_state_dict(weights)
    images = torch.randn(2, 3, size, size)
    expected = built.forward_features(images).flatten(1, 2)
    torch.testing.assert_close(swin(images).patches, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "millions"), [("tiny", 27.5), ("small", 48.8), ("base", 86.7), ("large", 195.0)]
)
def test_the_papers_sizes(name, millions):
    with torch.device("meta"):
        swin = create(BackboneConfig(name=NAME.replace("tiny", name)).spec())
    assert round(sum(each.numel() for each in swin.parameters()) / 1e6, 1) == millions
    assert {block.window_size for block in swin.blocks()} == {(7, 7)}


def test_a_small_image_still_gets_windows_that_mix_tokens():
    swin = small(depth=[1] * 4, heads=[1] * 4)
    assert [block.window_size[0] for block in swin.blocks()] == [4, 4, 2, 1]


def test_layers_are_numbered_as_in_the_paper():
    names = ["patch_embed.norm.bias", "layers.0.blocks.1.x", "layers.1.downsample.norm.bias"]
    names += ["layers.1.blocks.0.x", "norm.bias"]
    assert list(map(small().layer_of, names)) == [0, 2, 2, 3, 5]


def test_the_window_follows_the_image_size(capsys):
    swin = small()
    larger = reconfigure(swin, image_size=(48, 48))
    assert "from windows of 4x4 to 6x6 (bicubic)" in capsys.readouterr().out
    old, new = (each.blocks()[1].attn.relative_position_bias_table for each in (swin, larger))
    expected = torch.nn.functional.interpolate(old.T.view(1, 2, 7, 7), (11, 11), mode="bicubic")
    torch.testing.assert_close(new, expected.view(2, -1).T)
    assert reconfigure(swin, window=4, image_size=(64, 64)).blocks()[0].window_size == (4, 4)
    with pytest.raises(InputError, match="Use 32 or 40"):
        reconfigure(swin, image_size=(36, 36))


@pytest.mark.parametrize(
    ("old", "new", "q", "last"),
    [
        (6, 7, 1.09128, 6),
        (12, 14, 1.03289, 13),
        (7, 12, 1.24072, 11),
        (7, 6, 1.01, 6.152),
        (7, 24, 1.5, 20.781),
    ],
)
def test_the_geometric_rule_has_simmims_knots_and_is_a_bicubic_spline(old, new, q, last):
    knots = geometric_knots(old, new)
    assert knots[old + 1] - knots[old] == pytest.approx(q, abs=1e-5)
    assert knots[-1] == pytest.approx(last, abs=1e-3)
    table = torch.randn(2 * old - 1, 2 * old - 1, 1)
    resized = resize_bias(table.flatten(0, 1), (old, old), (new, new), "geometric")
    offsets = np.arange(1 - new, new)
    expected = RectBivariateSpline(knots, knots, table[..., 0])(offsets, offsets)
    np.testing.assert_allclose(resized.view(2 * new - 1, -1), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"image_size": 36}, "stride of 8. Use 32 or 40"),
        ({"image_size": 40, "window": 4}, "windows of 4 do not tile. Use 32 or 64, or set"),
        ({"pool": "cls"}, "cannot pool by cls"),
        ({"depth": 4}, "one number per stage"),
        ({"heads": None}, "same stages"),
        ({"heads": [5, 5]}, "divide by its heads"),
        ({"registers": 4}, "no registers"),
    ],
)
def test_a_swin_that_cannot_work_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        small(**settings)


@pytest.mark.parametrize(
    ("recipe", "size", "words"),
    [
        ("mae_vit_b", 100_000, "at most 8,192"),
        ("mae_vit_b", 4096, "a ViT takes at most 65,536"),
        ("simmim_swin_b", 4096, "a Swin's are at most 64"),
    ],
)
def test_an_absurd_size_is_refused_at_once(tmp_path, recipe, size, words):
    timm_folder.write(build(recipe).backbone, tmp_path)
    with pytest.raises(InputError, match=words):
        sslvit.load(tmp_path, image_size=size)
