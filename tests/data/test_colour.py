import itertools
import random

import pytest
import torch
from PIL import Image
from scipy.stats import ks_2samp
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as tv

from sslvit.data.transforms.colour import Colour, gaussian_blur, turn_hue

DINO = Colour((0.4, 0.4, 0.2, 0.1), 0.8, 0.2, (0.1, 2.0))


@pytest.fixture
def image():
    torch.manual_seed(0)
    random.seed(0)
    pixels = torch.rand(3, 12, 14) * torch.tensor([255, 180, 90])[:, None, None]
    pixels[:, 0, :3] = torch.tensor([0, 255, 77])  # black, white and grey have no hue
    return pixels.byte()


def each(values):
    return torch.tensor(values)[:, None, None, None]


def test_every_image_gets_its_own_hue_and_blur_as_torchvision_gives_them(image):
    x = torch.stack([image, image.flip(0), image.roll(1, 0)]).float()
    turns, sigmas = [-0.1, 0.03, 0.5], [0.1, 0.8, 2.0]
    turned = [255 * tv.adjust_hue(one / 255, turn) for one, turn in zip(x, turns, strict=True)]
    torch.testing.assert_close(turn_hue(x, each(turns)), torch.stack(turned), atol=1e-2, rtol=0)
    blurred = [tv.gaussian_blur(one, 9, sigma) for one, sigma in zip(x, sigmas, strict=True)]
    torch.testing.assert_close(gaussian_blur(x, each(sigmas), 4), torch.stack(blurred))


def test_what_is_not_drawn_changes_nothing(image):
    off = Colour(DINO.jitter, 0, 0, DINO.blur_sigma)
    torch.testing.assert_close(
        off.apply(image[None], torch.tensor([off.draw(0, 0)]))[0], image.float(), atol=1e-3, rtol=0
    )


def test_the_jitter_is_torchvisions_in_each_of_its_24_orders(image, monkeypatch):
    monkeypatch.setattr(random, "uniform", lambda _, most: most)
    colour = Colour((0.4, 0.5, 0.6, 0.1), 1, 0, (1, 1))
    draws = torch.tensor([colour.draw(0, 0) for _ in range(1200)])
    ours = colour.apply(image.expand(1200, -1, -1, -1), draws)
    steps = [(tv.adjust_brightness, 1.4), (tv.adjust_contrast, 1.5), (tv.adjust_saturation, 1.6)]
    theirs = []
    for order in itertools.permutations([*steps, (tv.adjust_hue, 0.1)]):
        x = image / 255
        for adjust, by in order:
            x = adjust(x, by)
        theirs.append(255 * x)
    distances = torch.cdist(ours.flatten(1), torch.stack(theirs).flatten(1), p=torch.inf)
    assert distances.amin(dim=1).max() < 0.01  # each of ours is one of theirs
    assert (distances < 0.01).sum(dim=0).min() > 25  # and each of theirs comes often


@pytest.mark.parametrize(("blur", "solarize"), [(1.0, 0.0), (0.1, 0.2), (0.5, 0.0)])
def test_views_are_distributed_like_torchvisions_on_pillow_images(image, blur, solarize):
    pipeline = v2.Compose(
        [
            v2.RandomApply([v2.ColorJitter(0.4, 0.4, 0.2, 0.1)], p=0.8),
            v2.RandomGrayscale(0.2),
            v2.RandomApply([v2.GaussianBlur(9, (0.1, 2.0))], p=blur),
            v2.RandomSolarize(128, p=solarize),
            v2.PILToTensor(),
        ]
    )
    picture = Image.fromarray(image.permute(1, 2, 0).numpy())
    theirs = torch.stack([pipeline(picture) for _ in range(800)]).float()
    draws = torch.tensor([DINO.draw(blur, solarize) for _ in range(800)])
    ours = DINO.apply(image.expand(800, -1, -1, -1), draws).round()

    def statistics(x):
        chroma = (x.amax(dim=1) - x.amin(dim=1)).mean(dim=(1, 2))
        return *x.mean(dim=(2, 3)).T, x.std(dim=(1, 2, 3)), chroma, x.diff().abs().mean((1, 2, 3))

    for mine, other in zip(statistics(ours), statistics(theirs), strict=True):
        # Pillow rounds down after each step; the noise keeps that from moving a spike of equals.
        mine, other = (values + 2 * torch.randn(800) for values in (mine, other))
        assert ks_2samp(mine, other).statistic < 0.1
