import numpy as np
import pytest
import torch
from scipy import ndimage

from sslvit.backbones.spec import BackboneSpec
from sslvit.evaluation.predicted_masks import PackedMask
from sslvit.evaluation.specks import without_specks
from sslvit.features import windows


def logits(image, run, zoom=1.0, asked=None):
    spec = BackboneSpec("", {}, (16, 24), "cls", classes=("a", "b", "c"), decoder=True, zoom=zoom)

    def read(rows):
        (asked if asked is not None else []).append(rows)
        return image[:, rows]

    return torch.cat(list(windows.logits_by_strip(read, image.shape[1:], spec, run, 3)), dim=1)


def identity(pixels):
    assert pixels.shape[1:] == (3, 16, 24)
    return pixels.movedim(1, -1)


@pytest.mark.parametrize("shape", [(1, 1), (16, 24), (17, 25), (5, 200), (131, 77)])
def test_windows_cover_each_pixel_once_and_read_a_strip_at_a_time(shape):
    image, asked = 255 * torch.rand(3, *shape), []
    torch.testing.assert_close(logits(image, identity, asked=asked), image)
    assert max(rows.stop - rows.start for rows in asked) <= 16


@pytest.mark.parametrize("zoom", [0.3, 0.5, 2.7])
@pytest.mark.parametrize("shape", [(150, 130), (20, 130)])
def test_a_zoom_moves_nothing(zoom, shape):
    ramps = torch.stack(torch.meshgrid(*map(torch.arange, shape), indexing="ij")).float()
    image = ramps[[0, 1, 1]]
    assert (logits(image, identity, zoom) - image)[:, 4:-4, 4:-4].abs().max() < 0.4


def test_windows_that_disagree_leave_no_seam():
    torch.manual_seed(0)
    spec = BackboneSpec("", {}, (128, 128), "cls", classes=("a",), decoder=True)

    def run(pixels):  # each window has an opinion of its own, from 0 to 1
        return torch.rand(len(pixels), 1, 1, 1).expand(-1, 128, 128, 1)

    image = torch.zeros(3, 700, 900)
    strips = windows.logits_by_strip(lambda rows: image[:, rows], (700, 900), spec, run, 4)
    found = torch.cat(list(strips), dim=1)[0]
    assert found.std() > 0.1
    assert max(found.diff(dim=axis).abs().max() for axis in (0, 1)) < 0.07


@pytest.mark.parametrize("rows", [1, 4, 13, 200])
@pytest.mark.parametrize("least", [1, 2, 7])
def test_specks_go_as_if_the_mask_were_whole(rows, least):
    mask = np.random.default_rng(0).choice(3, (90, 40), p=[0.7, 0.2, 0.1]).astype(np.uint8)
    regions, expected = ndimage.label(mask, np.ones((3, 3)))[0], mask.copy()
    for number in range(1, regions.max() + 1):
        if (regions == number).sum() < least:
            expected[regions == number] = 0
    strips = (mask[top : top + rows] for top in range(0, 90, rows))
    np.testing.assert_array_equal(np.vstack(list(without_specks(strips, least))), expected)


def test_a_packed_mask_comes_back_in_strips_of_any_height():
    mask = np.random.default_rng(0).integers(3, size=(50, 70), dtype=np.uint8).repeat(9, 0)
    packed = PackedMask(mask.shape, 1.0, PackedMask.pack([mask[:150], mask[150:]]))
    for rows in (1, 64, 1000):
        np.testing.assert_array_equal(np.concatenate(list(packed.strips(rows))), mask)
