"""The ids of images, and the identity of a dataset."""

import hashlib
import json
import os
import shutil
import zlib

import numpy as np
import pytest
from PIL import Image

from sslvit.data.packing.pack import pack
from sslvit.data.sources import cache, folder
from sslvit.data.sources import shards as shards_module
from sslvit.data.sources.opening import open_data
from sslvit.data.sources.source import Subset
from support import picture, write_images, write_tar


@pytest.fixture
def reads(monkeypatch):
    """Called, it gives the number of a folder's files that were read since the last time."""
    paths, read = [], folder.read_file
    monkeypatch.setattr(folder, "read_file", lambda path: paths.append(path) or read(path))
    return lambda: len([paths.pop() for _ in range(len(paths))])


def ids_by_key(source):
    return {
        key: id.tobytes()
        for key, id in zip(source.keys(), source.sample_ids().view("V16"), strict=True)
    }


def test_an_id_is_the_hash_of_the_file_in_a_folder_a_pack_or_a_list(images, shards):
    files = {path.relative_to(images).as_posix(): path for path in images.rglob("*.png")}
    expected = {key: hashlib.sha256(path.read_bytes()).digest()[:16] for key, path in files.items()}
    for data in (images, shards, shards / "*.tar", list(files.values())):
        source = open_data(data)
        assert ids_by_key(source) == expected
        some = Subset(source, np.array([3, 20, 41])).sample_ids([2, 0, 2])
        assert some.tolist() == source.sample_ids()[[41, 3, 41]].tolist()
        assert source.sample_ids([]).shape == (0,)


def test_images_of_one_size_and_crc_have_different_ids(tmp_path):
    # Any bytes that end in their own CRC-32 have the same CRC-32.
    bodies = [picture(seed).ljust(9000, b"\0") for seed in (0, 1)]
    a, b = (body + zlib.crc32(body).to_bytes(4, "little") for body in bodies)
    assert zlib.crc32(a) == zlib.crc32(b)
    ids = open_data(write_tar(tmp_path / "0.tar", {"a.png": a, "b.png": b})).sample_ids()
    assert ids[0] != ids[1]


def test_a_pack_is_read_at_most_once_for_its_ids_and_never_for_its_identity(shards, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(shards_module, "_read_while_intact", None)
        source = open_data(shards)
        assert source.identity() != Subset(source, np.arange(5)).identity()
    expected = source.sample_ids().tolist()
    monkeypatch.setattr(shards_module, "_read_while_intact", None)
    assert open_data(shards).sample_ids().tolist() == expected


def test_a_file_is_read_once_until_it_changes(images, tmp_path, reads):
    data = shutil.copytree(images, tmp_path / "data")
    source, file = open_data(data), data / "ant/0.png"
    before = source.sample_ids()
    assert reads() == 53
    open_data(data).identity()
    open_data(data).checksum()
    assert reads() == 0

    old = file.stat()
    file.write_bytes(file.read_bytes()[::-1])
    os.utime(file, ns=(old.st_atime_ns, old.st_mtime_ns))
    for each in (open_data(data), source):
        assert np.flatnonzero(each.sample_ids() != before).tolist() == [0]
    assert reads() == 1


def test_a_few_ids_touch_no_other_file(images, monkeypatch, reads):
    source, seen, stat = open_data(images), set(), os.stat
    monkeypatch.setattr(os, "stat", lambda path, **more: seen.add(str(path)) or stat(path, **more))
    Subset(source, np.array([1, 30])).identity()
    assert reads() == 2
    assert len([path for path in seen if path.endswith(".png")]) == 2


@pytest.mark.parametrize("variable", ["SSLVIT_CACHE", "SSLVIT_CACHE_GB"])
def test_ids_need_no_cache(images, monkeypatch, reads, variable):
    expected = open_data(images).sample_ids().tolist()
    shutil.rmtree(cache.home())
    monkeypatch.setenv(variable, "0" if variable.endswith("GB") else os.devnull)
    source, _ = open_data(images), reads()
    assert source.sample_ids().tolist() == source.sample_ids().tolist() == expected
    assert reads() == 53


def test_the_digests_that_runs_have_stored_keep_their_values_whatever_the_cache_holds(images):
    names = open_data(images).keys()
    files = [(images / name).read_bytes() for name in names]
    listing = json.dumps(list(zip(names, map(len, files), strict=True))).encode()
    crcs = b"".join(zlib.crc32(file).to_bytes(4, "little") for file in files)
    assert open_data(images).fingerprint() == hashlib.sha256(listing).hexdigest()
    for damage in (bytes.lower, lambda data: data[:900], lambda data: b"\xff" * len(data), bytes):
        assert open_data(images).checksum() == hashlib.sha256(crcs).hexdigest()
        for path in cache.folder().glob("*.hashes"):
            path.write_bytes(damage(path.read_bytes()))


def test_a_folders_identity_follows_its_content_and_not_its_place(images, tmp_path):
    def identities(data):
        source = open_data(data)
        return source.identity(), Subset(source, np.arange(20)).identity()

    data = shutil.copytree(images, tmp_path / "data")
    whole, ants = identities(images)
    assert identities(data) == (whole, ants)
    seen, file = {whole}, data / "cat/0.png"
    changes = [
        lambda: file.write_bytes(file.read_bytes()[::-1]),
        lambda: file.rename(data / "cat/00.png"),
        lambda: (data / "cat/00.png").rename(data / "bee/zz.png"),
    ]
    for change in changes:
        change()
        now, part = identities(data)
        assert now not in seen
        assert part == ants
        seen.add(now)


def test_a_packs_identity_covers_its_labels_groups_and_masks(tmp_path):
    data = write_images(tmp_path / "images", {"a": 2})

    def identities(name, **options):
        pack(data, tmp_path / name, **options)
        source = open_data(tmp_path / name)
        moved = open_data(shutil.copytree(tmp_path / name, tmp_path / f"{name} moved"))
        assert moved.identity() == source.identity()
        return source.identity(), Subset(source, np.arange(2)).identity()

    found = []
    for labels, groups in (("xy", "pq"), ("yx", "pq"), ("xy", "pp")):
        lines = [f"a/{i}.png,{labels[i]},{groups[i]}" for i in (0, 1)]
        (table := tmp_path / "labels.csv").write_text("\n".join(["file,label,patient", *lines]))
        found += identities(labels + groups, labels=table, group_column="patient")
    (tmp_path / "masks/a").mkdir(parents=True)
    for corner in (0, -1):
        for file in data.glob("a/*"):
            mask = np.zeros(Image.open(file).size[::-1], np.uint8)
            mask[corner, corner] = 1
            Image.fromarray(mask).save(tmp_path / "masks/a" / file.name)
        found += identities(f"corner {corner}", masks=tmp_path / "masks")
    assert len(set(found)) == 10
