"""Groups and masks in storage: through copies, parts of a pack, bare tars and indexes."""

import shutil

import numpy as np
import pytest
import tifffile

from sslvit import InputError
from sslvit.data.packing.pack import pack
from sslvit.data.packing.writing import copy_samples
from sslvit.data.sources.folder import ImageFolder
from sslvit.data.sources.indexing import write_shareable
from sslvit.data.sources.opening import open_data
from sslvit.data.sources.source import Subset
from sslvit.data.targets import IGNORED, UNLABELLED
from support import contents, picture, write_images, write_tar


class Masked(ImageFolder):
    """Sample 0 has neither mask nor group, and the last class is never the commonest."""

    has_masks = True

    def __init__(self, root, classes=("2", "9", "10")):
        super().__init__(write_images(root, {root.name: 6}))
        self.classes, self._labels = list(classes), np.array([UNLABELLED, 1, 0, 1, 0, 1])

    def groups(self):
        return ["", "Zoë", "Zoë", "b", "b", "c"]

    def masks(self, samples):
        for sample in samples:
            mask = np.full((32, 32), sample % 2, np.uint8)
            mask[:sample], mask[-1] = 2, IGNORED
            yield mask


def everything(source):
    names = np.array([*source.classes, *["void"] * 256])
    found = contents(source)
    for sample, (key, group) in enumerate(zip(source.keys(), source.groups(), strict=True)):
        mask = found[key][1] and names[next(source.masks([sample]))].tolist()
        found[key] = (*found[key], group, mask)
    return found


def test_a_copy_keeps_everything_however_it_is_opened(tmp_path, capsys):
    source = Masked(tmp_path / "a")
    copy_samples(source, np.arange(6), tmp_path / "copy")
    shutil.copy(tmp_path / "copy" / "shard-000000.tar", tmp_path / "bare.tar")
    write_shareable(open_data(tmp_path / "bare.tar"), tmp_path / "indexed")
    for data in ("copy", "copy/shard-*.tar", "bare.tar", "indexed"):
        copy = open_data(tmp_path / data)
        assert (copy.has_masks, copy.classes) == (True, source.classes)
        assert everything(copy) == everything(source)
    part = Subset(copy, np.array([1, 4]))
    assert everything(part) == {key: everything(source)[key] for key in part.keys()}
    assert capsys.readouterr().err == ""


def test_masks_of_two_packs_are_matched_by_name(tmp_path):
    a, b = Masked(tmp_path / "a"), Masked(tmp_path / "b", ("0", "2", "3"))
    copy_samples(a, range(6), tmp_path / "A")
    copy_samples(b, range(6), tmp_path / "B")
    both = open_data(f"{tmp_path}/A/*.tar::{tmp_path}/B/*.tar")
    assert everything(both) == everything(a) | everything(b)
    with pytest.raises(InputError, match="different classes"):
        write_shareable(both, tmp_path / "indexed")


def test_a_copy_has_all_classes_and_a_scale_of_its_own(tmp_path):
    for name, top in {"a/0": 1000, "b/1": 50_000}.items():
        (tmp_path / "in" / name).parent.mkdir(parents=True)
        values = np.linspace(0, top, 1024).astype(np.uint16).reshape(32, 32)
        tifffile.imwrite(tmp_path / "in" / f"{name}.tif", values)
    pack(str(tmp_path / "in"), str(tmp_path / "all"), bands=[1])
    whole = open_data(tmp_path / "all")
    copy_samples(whole, [whole.keys().index("a/0.tif")], tmp_path / "copy")
    copy = open_data(tmp_path / "copy")
    assert (copy.classes, copy.bands, copy.groups()) == (["a", "b"], (1,), None)
    assert contents(copy) == {"a/0.tif": contents(whole)["a/0.tif"]}
    assert copy.survey().ranges[0][1] == pytest.approx(1000, abs=5)


@pytest.mark.parametrize("tile", [None, 8])
def test_tiles_and_frames_have_their_file_as_their_group(tmp_path, tile):
    (tmp_path / "in").mkdir()
    for seed in (0, 1):
        stack = np.random.default_rng(seed).integers(0, 9999, (5, 16, 16), np.uint16)
        options = {"imagej": True, "metadata": {"axes": "ZYX"}}
        tifffile.imwrite(tmp_path / "in" / f"{seed}.tif", stack, **options)
    pack(tmp_path / "in", tmp_path / "two", tile=tile)
    two = open_data(tmp_path / "two")
    assert two.groups() == [key.partition("#")[0] for key in two.keys()]


def test_an_index_keeps_the_labels_from_a_tars_folders(tmp_path):
    members = {f"{name}/{i}.png": picture(i) for name in ("cat", "dog") for i in (0, 1)}
    source = open_data(write_tar(tmp_path / "0.tar", members))
    write_shareable(source, tmp_path / "indexed")
    assert source.classes == ["cat", "dog"]
    assert contents(open_data(tmp_path / "indexed")) == contents(source)
