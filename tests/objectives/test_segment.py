import io
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from sslvit.backbones.backbone_config import BackboneConfig
from sslvit.backbones.build import create, reconfigure
from sslvit.backbones.layers.mask_decoder import for_decoder
from sslvit.data.images.decoder import Decoder
from sslvit.data.targets import IGNORED
from sslvit.data.transforms.paired import Pair, PairedCrop, Pairs
from sslvit.objectives.segment import losses

HEAD = {"classes": ("a", "b", "c"), "task": "masks", "decoder": True}
VIT = {"patch_size": 7, "width": 16, "depth": 6, "heads": 2}
SWIN = {"patch_size": 2, "width": 8, "depth": [1, 1], "heads": [1, 2]}


def crop_of(size, zoom=1.0, jitter=1.0, channels=3, **more):
    return PairedCrop(size, zoom, jitter, 0.0, True, True, (128.0,) * channels, **more)


def test_the_losses_are_the_plain_ones_on_the_pixels_that_count():
    torch.manual_seed(0)
    logits, weights = torch.randn(2, 4, 5, 6, requires_grad=True), torch.rand(4) + 1
    masks = torch.randint(3, (2, 5, 6)).where(torch.rand(2, 5, 6) > 0.3, IGNORED)
    found, known = losses(logits, masks, weights), masks != IGNORED
    expected = F.cross_entropy(logits, masks, weights, ignore_index=IGNORED)
    torch.testing.assert_close(found["cross_entropy"], expected)
    p, truth = logits.softmax(1).movedim(1, -1)[known][:, :3], F.one_hot(masks[known])
    dice = 2 * (p * truth).sum(0) / (p.sum(0) + truth.sum(0) + 1)
    torch.testing.assert_close(found["dice_loss"], 1 - dice.mean())
    sum(found.values()).backward()
    assert not logits.grad.movedim(1, -1)[~known].any()
    assert sum(losses(logits, torch.full_like(masks, IGNORED), weights).values()) == 0


@pytest.mark.parametrize("channels", [1, 3, 5])
@pytest.mark.parametrize(("zoom", "jitter"), [(1, 1), (0.5, 1.3), (2, 1.3)])
@pytest.mark.parametrize("shape", [(90, 70), (20, 50)])
def test_a_mask_stays_on_its_image(channels, zoom, jitter, shape):
    random.seed(0)
    mask = np.random.default_rng(0).integers(2, size=(9, 7), dtype=np.uint8).repeat(10, 0)
    mask = mask.repeat(10, 1)[: shape[0], : shape[1]]
    pair = Pair.of(255 * torch.from_numpy(mask).float().expand(channels, -1, -1), mask)
    for _ in range(20):
        view = crop_of((24, 32), zoom, jitter, channels)(pair)
        image, its = view["images"], view["masks"]
        assert (image.shape, its.shape) == ((channels, 24, 32), (24, 32))
        assert (image[:, its == IGNORED] == 128).all()
        agree = ((image[0] > 127) == its)[its != IGNORED].float().mean()
        assert agree == 1 if zoom == 1 else agree > 0.9


def png(pixels):
    Image.fromarray(pixels).save(stream := io.BytesIO(), "png")
    return stream.getvalue()


def rare_spot():
    """Twenty dark images, of which the last has one bright spot."""
    masks = np.zeros((20, 64, 64), np.uint8)
    masks[-1, 50:53, 9:12] = 1
    files = [png(10 * i + 60 * mask) for i, mask in enumerate(masks)]
    read_masks = lambda samples: iter(masks[samples])  # noqa: E731
    return Pairs(files.__getitem__, read_masks, Decoder(1), [list(range(20)), [19]], [0, 1])


def test_a_rare_class_is_in_as_many_crops_as_asked():
    random.seed(0)
    pairs = rare_spot()
    crop = crop_of((16, 16), channels=1, by_class=0.5, pairs=pairs)
    assert 80 < sum(bool(crop(pairs(0))["masks"].any()) for _ in range(200)) < 120


def test_a_pasted_region_keeps_its_contrast():
    random.seed(0)
    pairs = rare_spot()
    view = crop_of((16, 16), channels=1, pastes=8, pairs=pairs)(pairs(3))
    assert view["masks"].any()
    torch.testing.assert_close(view["images"][0], 30 + 60.0 * view["masks"])


@pytest.mark.parametrize(
    ("name", "shape", "size"),
    [
        ("vit_tiny_patch16_224", VIT, [21, 35]),
        ("vit_small_patch16_dinov3", VIT, [21, 35]),
        ("swin_tiny_patch4_window7_224", SWIN, [16, 32]),
        ("test_resnet", {}, [64, 96]),
        ("test_efficientnet", {}, [64, 96]),
    ],
)
def test_any_backbone_gives_timms_maps_and_logits_for_each_pixel(name, shape, size):
    spec = BackboneConfig(name, image_size=size, channels=5, **shape).spec()
    model, images = create(spec.changed(**HEAD)).eval(), torch.randn(2, 5, *size)
    maps = model.to_timm().forward_intermediates(images, intermediates_only=True)
    torch.testing.assert_close(model.feature_maps(images), for_decoder(maps), atol=1e-4, rtol=1e-4)
    assert model.logits(images).shape == (2, *size, 3)
    assert not model.head_layers()


def test_a_decoder_lasts_through_a_new_size_but_not_through_new_classes():
    spec = BackboneConfig("vit_tiny_patch16_224", image_size=28, **VIT).spec()
    model = create(spec.changed(**HEAD, zoom=2.0))
    assert reconfigure(model, image_size=(42, 42)).decoder is model.decoder
    assert reconfigure(model, classes=("x", "y")).decoder.patch_head.out_features == 2
    bare = reconfigure(model, classes=())
    assert (bare.decoder, bare.spec) == (None, spec)
