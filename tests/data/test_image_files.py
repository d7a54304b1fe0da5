"""One image, or a list of them, as DATA."""

import io
import logging

import numpy as np
import pytest
import tifffile
from PIL import Image, UnidentifiedImageError

from sslvit import InputError
from sslvit.data.sources.opening import open_data
from support import contents, picture, write_images, write_tar


def test_one_file_a_pattern_and_a_list_in_its_order(tmp_path, monkeypatch):
    monkeypatch.chdir(write_images(tmp_path, {"a": 2, "b": 1}))
    assert contents(open_data("a/1.png")) == {"1.png": ((tmp_path / "a/1.png").read_bytes(), None)}
    assert open_data("*/0.png").keys() == ["a/0.png", "b/0.png"]
    files = ["b/0.png", tmp_path / "a/1.png", "a/0.png", "b/../b/0.png"]
    source = open_data(files)
    assert source.keys() == ["b/0.png", "a/1.png", "a/0.png", "b/0.png#2"]
    assert list(source.iterate(range(4))) == [(tmp_path / file).read_bytes() for file in files]
    assert not source.targets().known.any()
    assert source.fingerprint() != open_data(files[::-1][1:]).fingerprint()


def test_a_list_of_tars(tmp_path):
    tars = [write_tar(tmp_path / f"{key}.tar", {f"{key}.png": picture(0)}) for key in "ba"]
    assert open_data(tars).keys() == ["b", "a"]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "empty list"),
        (["a/0.png", "gone.png"], "No file at gone.png"),
        (["a/0.png", "x.npz"], "images beside x.npz"),
        (["a", "a/0.png"], "a: no file"),
        ([Image.new("L", (2, 2))], "must list paths, not Image"),
        ("x.npz", r"^x\.npz is not a tar\. Give"),
    ],
)
def test_what_is_no_data_gets_a_true_message(tmp_path, monkeypatch, data, message):
    monkeypatch.chdir(write_images(tmp_path, {"a": 1}))
    np.savez("x.npz", x=np.zeros(999))
    with pytest.raises(InputError, match=message):
        open_data(data)


def test_pillow_logs_nothing_for_13_bands(caplog):
    stream = io.BytesIO()
    bands = np.zeros((8, 8, 13), np.uint16)
    tifffile.imwrite(stream, bands, photometric="minisblack", planarconfig="contig")
    with pytest.raises(UnidentifiedImageError):
        Image.open(stream)
    assert [record for record in caplog.records if record.levelno >= logging.WARNING] == []
