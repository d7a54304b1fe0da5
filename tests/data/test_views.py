import random

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.stats import ks_2samp
from torchvision.transforms import RandomResizedCrop

from sslvit.data.transforms.crops import RandomCrop


@pytest.mark.parametrize("size", [(500, 375), (32, 32), (600, 100), (20, 900)])
def test_crops_are_distributed_like_torchvisions(size):
    random.seed(0)
    torch.manual_seed(0)
    crop, image = RandomCrop((224, 224), (0.2, 1.0)), Image.new("RGB", size)
    boxes = [crop.box(*size) for _ in range(2000)]
    ours = np.array([(top, left, bottom - top, right - left) for left, top, right, bottom in boxes])
    theirs = np.array(
        [RandomResizedCrop.get_params(image, (0.2, 1), (3 / 4, 4 / 3)) for _ in boxes]
    )
    # Where nothing fits a long image, theirs takes the centre and ours any place.
    for column in range(0 if max(size) < 2 * min(size) else 2, 4):
        assert ks_2samp(ours[:, column], theirs[:, column], method="asymp").pvalue > 1e-3


@pytest.mark.parametrize("side", [12, 40, 300])
def test_pixels_are_pillows_bicubic_and_half_are_flipped(side):
    # Mid-range, because the two clip overshoot at different stages.
    noise = np.random.default_rng(0).integers(64, 192, (side, side, 3), dtype=np.uint8)
    image, crop, flipped = Image.fromarray(noise), RandomCrop((24, 32), (0.2, 1.0)), 0
    for seed in range(100):
        random.seed(seed)
        box = crop.box(side, side)
        random.seed(seed)
        view = crop(image).permute(1, 2, 0).numpy()
        expected = np.asarray(image.crop(box).resize((32, 24), Image.BICUBIC), dtype=int)
        straight, mirrored = (np.abs(each - expected).max() for each in (view, view[:, ::-1]))
        assert view.dtype == np.uint8
        assert min(straight, mirrored) <= 2
        flipped += mirrored < straight
    assert 35 < flipped < 65


@pytest.mark.parametrize("size", [(1, 1), (1, 500), (500, 1)])
def test_slivers_still_give_a_view(size):
    assert RandomCrop((16, 16), (0.2, 1.0))(Image.new("RGB", size)).shape == (3, 16, 16)
