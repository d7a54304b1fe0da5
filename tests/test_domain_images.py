"""Any bands at full precision, and odd shapes, from the files to the export."""

import re
import tarfile
from dataclasses import replace

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

import sslvit
from ranks import Ranks
from sslvit import InputError
from sslvit.data.images.decoder import Decoder
from sslvit.data.packing.pack import pack
from sslvit.data.sources.opening import open_data
from sslvit.data.transforms.crops import RandomCrop
from sslvit.interchange.export import export
from sslvit.interchange.load import load_backbone
from sslvit.objectives.mae import MAE, MaskedView
from sslvit.runtime.run_folder import RunFolder
from support import ROOT, as_the_card_loads_it, build, checks, losses, shared, tiny, train_until

RECIPE, FINETUNE = "cifar/mae_vit", "cifar/finetune_vit"


def write_rasters(root, draw, count=12, seed=0):
    """`draw(rng, label)` gives [H, W, C]."""
    rng = np.random.default_rng(seed)
    for label, name in enumerate("ab"):
        (root / name).mkdir(parents=True)
        for i in range(count):
            values = draw(rng, label)
            layout = {"planarconfig": "contig"} if values.ndim == 3 else {}
            tifffile.imwrite(root / name / f"{i}.tif", values, photometric="minisblack", **layout)
    return root


def faint(rng, label):
    """The classes differ by three levels of 65,535, in the sixth of eight bands."""
    values = rng.integers(0, 65536, (20, 20, 8))
    values[..., 5] = 30_000 + 3 * label + rng.integers(0, 2, (20, 20))
    return values.astype(np.uint16)


@pytest.fixture(scope="module")
def eight_bands(tmp_path_factory):
    root = tmp_path_factory.mktemp("bands")
    write_rasters(root / "val", faint, seed=1)
    pack(write_rasters(root / "files", faint, 30), root / "train")
    return root


def features(model, data, **options):
    found = sslvit.embed(model, data, precision="fp32", **options)
    return found["features"][found["keys"].argsort()]


def test_three_levels_in_one_band_survive_pack_pretraining_export_and_probe(eight_bands, tmp_path):
    run = sslvit.train(RECIPE, tiny(eight_bands / "train", tmp_path / "run"))
    export(run, tmp_path / "out")
    assert (
        sslvit.score_probe(tmp_path / "out", eight_bands / "train", eight_bands / "val")["top1"]
        == 100
    )
    spec = load_backbone(tmp_path / "out").spec
    assert (spec.channels, spec.band_ranges[5]) == (8, (30_000, 30_004))
    assert (spec.mean[5], spec.std[0]) == pytest.approx((0.5, 12**-0.5), abs=0.01)
    assert open_data(eight_bands / "files").survey() == open_data(eight_bands / "train").survey()


@pytest.mark.slow
@pytest.mark.parametrize(
    "recipe", ["crossmae_vit_b", "simmim_swin_b", "dinov2_vit_l", "finetune/vit_b", "probe/dino"]
)
def test_every_objective_trains_resumes_reports_and_exports_on_any_bands(
    eight_bands, tmp_path, recipe
):
    more = ["train.steps=5", "objective.turns=true", "data.bands=6,5,4,2,1", "train.report=true"]
    more += [f"data.val={eight_bands / 'val'}", "data.workers=1"]
    overrides = tiny(eight_bands / "train", tmp_path / "run", *more, recipe=recipe)
    train_until(4, recipe, overrides)
    run = sslvit.train(recipe, overrides)
    assert np.isfinite(losses(run)).all()
    assert "Red, green and blue show bands 6, 5, 4." in RunFolder(run).report.read_text()
    export(run, tmp_path / "out", "timm" if "finetune" in recipe else "transformers")
    np.testing.assert_allclose(
        features(tmp_path / "out", eight_bands / "val"),
        features(run, eight_bands / "val"),
        atol=1e-3,
    )


@pytest.mark.slow
@pytest.mark.parametrize(("bands", "alone"), [("4,3,2,1,6", [4, 3, 2]), ("4,3", [4, 3, 3])])
def test_widened_weights_start_with_the_features_of_their_own_bands(
    trained, eight_bands, tmp_path, bands, alone
):
    def start(name, bands):
        more = [f"backbone.weights={trained}", f"data.bands={bands}", "train.steps=1"]
        more.append(f"data.labelled={eight_bands / 'train'}")
        return RunFolder(sslvit.train(RECIPE, tiny(eight_bands / "train", tmp_path / name, *more)))

    wide, narrow = start("wide", bands), start("narrow", alone)
    found = [features(run.checkpoint(0), eight_bands / "val") for run in (wide, narrow)]
    np.testing.assert_allclose(*found, atol=1e-4)
    assert load_backbone(wide.last).spec.channels == bands.count(",") + 1
    assert checks(wide.path)[0]["as_given"]["knn"] == checks(narrow.path)[0]["knn"]


def test_floats_get_one_scale_from_train_without_nodata(trained, tmp_path):
    def kelvin(rng, label):
        values = rng.uniform(270, 280, (16, 16)).astype(np.float32) + 40 * label
        values[0, :3] = np.nan, np.inf, -3.4e38
        return values

    train, val = (
        write_rasters(tmp_path / name, kelvin, 22, seed) for seed, name in enumerate("tv")
    )
    np.testing.assert_allclose(open_data(train).survey().ranges, [(270, 320)], atol=0.1)
    pack(train, tmp_path / "measured")
    pack(train, tmp_path / "stated", value_range=(250, 350))
    for data in (train, tmp_path / "measured", tmp_path / "stated"):
        assert sslvit.score_knn(trained, data, val)["top1"] == 100
    # A val set of one class would be stretched by a scale of its own.
    for path in (val / "a").iterdir():
        path.unlink()
    assert sslvit.score_knn(trained, train, val)["top1"] == 100


def test_missing_pixels_are_the_mean_and_nothing_is_rounded_or_clipped(tmp_path):
    values = np.array([[0, 1, 65535], [1000, 1001, 3000]], np.uint16)
    tifffile.imwrite(tmp_path / "a.tif", values, extratags=[(42113, "s", 0, "65535")])
    decoder = Decoder(1, band_ranges=((0, 2550),), mean=(0.2,))
    found = decoder((tmp_path / "a.tif").read_bytes())
    torch.testing.assert_close(found, torch.tensor([[[0, 0.1, 51], [100, 100.1, 300]]]))


def test_bands_that_cannot_work_are_refused_before_the_work(trained, eight_bands, shards, tmp_path):
    with pytest.raises(InputError, match="have bands 1 to 8, so 9,1,0 cannot"):
        sslvit.embed(trained, eight_bands / "val", bands=[9, 1, 0])
    with pytest.raises(InputError, match=r"takes 3 channels, and .* gives it 2 bands"):
        sslvit.embed(trained, eight_bands / "val", bands=[2, 1])
    with pytest.raises(InputError, match="have bands 1 to 8"):
        pack(eight_bands / "val", tmp_path / "out", bands=(9,))
    run = sslvit.train(RECIPE, tiny(eight_bands / "train", tmp_path / "run", "train.steps=1"))
    with pytest.raises(InputError, match="takes 8 channels"):
        sslvit.embed(run, shards)


def test_a_packs_bands_are_the_default_and_a_model_keeps_them(eight_bands, tmp_path):
    said = Ranks(1, "pack", eight_bands / "files", tmp_path / "data", "--bands", "4, 3, 2").end()
    assert "Band 6: black 30000, white 30004" in said
    run = sslvit.train(RECIPE, tiny(tmp_path / "data", tmp_path / "run", "train.steps=1"))
    np.testing.assert_array_equal(
        features(run, eight_bands / "files"), features(run, eight_bands / "files", bands=[4, 3, 2])
    )
    assert load_backbone(run).spec.bands == (4, 3, 2)


def test_an_objective_for_pil_images_gets_them_or_is_told_what_to_do(
    eight_bands, tmp_path, monkeypatch
):
    seen, view = set(), MaskedView.__call__
    monkeypatch.setattr(
        MaskedView, "__call__", lambda self, image: seen.add(type(image)) or view(self, image)
    )
    monkeypatch.setattr(MAE, "takes_tensors", False)
    more = ["data.bands=[1,2,3]", "train.steps=1", "train.report=true"]
    sslvit.train(RECIPE, tiny(eight_bands / "train", tmp_path / "three", *more))
    assert seen == {Image.Image}
    with pytest.raises(InputError, match="cannot hold 8 bands"):
        sslvit.train(RECIPE, tiny(eight_bands / "train", tmp_path / "all"))


def test_other_bands_get_no_hue_grey_or_negative():
    dino = build(
        "dino_vit_s",
        "backbone.channels=5",
        "objective.jitter=[0,0,1,0.5]",
        "objective.blur_prob=[0,0,0]",
    )
    image = torch.tensor([-20.0, 0.25, 130, 200, 300])[:, None, None].expand(5, 20, 20)
    for _ in range(20):
        batch = {key: value[None] for key, value in dino.transform()(image).items()}
        for views in dino.views(batch):
            expected = dino.backbone.normalize(image[None, :, :1, :1]).expand_as(views)
            torch.testing.assert_close(views, expected, atol=1e-4, rtol=0)


def test_turns_give_all_four_views_of_any_shape():
    image = torch.arange(24.0).reshape(1, 4, 6)
    square = RandomCrop((4, 4), (1, 1), flip=False, turns=True)
    seen = {tuple(square(image[..., :4]).flatten().round().tolist()) for _ in range(200)}
    assert {tuple(image[0, :, :4].rot90(k).flatten().tolist()) for k in range(4)} <= seen
    wide = RandomCrop((2, 6), (0.2, 1), turns=True)
    assert wide.several(image.movedim(0, -1), 20).shape == (20, 1, 2, 6)


def test_crops_reach_both_ends_of_a_long_image():
    boxes = np.array([RandomCrop((32, 32), (0.5, 1)).box(96, 32) for _ in range(2000)])
    assert (boxes[:, 0].min(), boxes[:, 2].max()) == (0, 96)


def test_a_mark_at_one_end_of_wide_images_is_learned_and_seen(trained, tmp_path, capsys):
    def marked(rng, label):
        pixels = rng.integers(0, 60, (16, 48, 3), np.uint8)
        pixels[2:14, 1:9] += 180 * label
        return pixels

    train, val = (
        write_rasters(tmp_path / name, marked, 30, seed) for seed, name in enumerate("tv")
    )
    sslvit.embed(trained, train)
    assert "centre crop sees about 33% of each image" in capsys.readouterr().out
    more = [f"data.val={val}", "train.steps=40", "optim.name=adamw"]
    run = sslvit.train(FINETUNE, tiny(train, tmp_path / "run", *more, recipe=FINETUNE))
    export(run, tmp_path / "out")
    assert all(key[0] == name for key, name, _ in sslvit.predict(tmp_path / "out", val))


@pytest.mark.slow
@pytest.mark.parametrize("recipe", [RECIPE, "cifar/dino_vit"])
def test_eurosats_thirteen_bands_reach_timm_and_onnx_as_the_manual_shows(
    tmp_path, monkeypatch, recipe
):
    with tarfile.open(shared("eurosat-13band.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    pack(tmp_path / "eurosat-13band", tmp_path / "data")
    run = sslvit.train(
        recipe, tiny("data", "run", "train.steps=4", "objective.turns=true", recipe=recipe)
    )
    found = sslvit.embed(run, "eurosat-13band", precision="fp32")
    tile, expected = tmp_path / "eurosat-13band" / found["keys"][0], found["features"][:1]

    model, transform = sslvit.load(run)
    for given in (tile, tifffile.imread(tile)):
        np.testing.assert_allclose(model(transform(given)[None]).detach(), expected, atol=1e-4)

    export(run, tmp_path / "my-model")
    export(run, tmp_path / "onnx", "onnx")
    (tmp_path / "tile.tif").symlink_to(tile)
    manual = {}
    page = (ROOT / "docs/guides/domain-images.md").read_text()
    exec(re.search(r"```python\n(.*?)```", page, re.S)[1], manual)
    np.testing.assert_allclose(manual["features"].detach(), expected, atol=1e-4)

    card = as_the_card_loads_it(tmp_path / "onnx")
    batch = card["prepare"](tifffile.imread(tile))[None]
    np.testing.assert_allclose(card["session"].run(None, {"images": batch})[0], expected, atol=1e-4)

    card, text = {}, (tmp_path / "my-model/README.md").read_text()
    exec(re.findall(r"```python\n(.*?)```", text, re.S)[1], card)
    images = card["prepare"](tifffile.imread(tile))[None]
    photo = (tifffile.imread(tile) // 64).astype(np.uint8)  # 8 bits are on their own scale
    torch.testing.assert_close(card["prepare"](photo), transform(photo), atol=1e-3, rtol=0)
    timms = as_the_card_loads_it(tmp_path / "my-model")["model"]
    np.testing.assert_allclose(timms(images).detach(), expected, atol=1e-4)


def test_the_transform_sees_the_frame_that_an_open_file_is_at(shards, tmp_path):
    run = sslvit.train("cifar/mae_vit", tiny(shards, tmp_path / "run", "train.steps=1"))
    transform = sslvit.load(run)[1]
    transform = replace(transform, spec=replace(transform.spec, value_range=(0, 4000)))
    frames = [Image.fromarray(np.full((16, 16), level, np.uint16)) for level in (100, 3000)]
    frames[0].save(tmp_path / "stack.tif", save_all=True, append_images=frames[1:])
    with Image.open(tmp_path / "stack.tif") as stack:
        stack.seek(1)
        torch.testing.assert_close(transform(stack), transform(frames[1]))


def ranges_of(folder):
    return np.array(open_data(folder).survey().ranges)


def test_the_scale_sees_past_a_stray_photo_a_dark_first_frame_and_a_sparse_signal(tmp_path):
    rng, dark = np.random.default_rng(0), np.full((64, 64), 100, np.uint16)
    stray = write_rasters(tmp_path / "stray", lambda *_: rng.integers(9, 301, (8, 8), np.uint16))
    Image.new("RGB", (8, 8)).save(stray / "preview.png")
    assert ranges_of(stray).tolist() == [[9, 300]] * 3

    (stack := tmp_path / "stack").mkdir()
    with tifffile.TiffWriter(stack / "a.tif") as writer:
        for level in range(1, 6):
            writer.write(level * dark)
    assert ranges_of(stack).tolist() == [[100, 500]]
    assert pack(stack, tmp_path / "frames").samples == 5

    def spots(rng, label):
        values = dark + rng.integers(0, 9, dark.shape, np.uint16)
        values[5, 5] = 2000 + 20_000 * label
        return values

    sparse = write_rasters(tmp_path / "sparse", spots)
    ((black, white),) = ranges_of(sparse)
    brightest = Decoder(1, band_ranges=((black, white),))((sparse / "b/0.tif").read_bytes()).max()
    assert brightest == pytest.approx(255 * (22_000 - black) / (white - black))


def test_a_model_keeps_the_scale_of_each_band_that_it_knows(eight_bands, tmp_path):
    def train(name, data, *more):
        return sslvit.train(RECIPE, tiny(data, tmp_path / name, "train.steps=1", *more))

    first = train("first", eight_bands / "train", "data.bands=[6,1,2]")
    other = write_rasters(tmp_path / "other", lambda rng, label: faint(rng, label) // 2)
    second = train("second", other, f"backbone.weights={first}", "data.bands=[6,1,2,3]")
    before, after = (load_backbone(run).spec.band_ranges for run in (first, second))
    assert (after[:3], after[3][1]) == (before, pytest.approx(32767, rel=0.01))

    pack(eight_bands / "val", tmp_path / "stated", value_range=(0, 4095))
    found = (features(first, data) for data in (tmp_path / "stated", eight_bands / "val"))
    np.testing.assert_allclose(*found, atol=1e-5)
