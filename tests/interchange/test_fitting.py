"""Which bands a model reads, and on what scale, in every command."""

import json
from dataclasses import replace

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

import sslvit
from sslvit import InputError
from sslvit.backbones.base import Backbone
from sslvit.data.sources.opening import open_data
from sslvit.features import fitting
from sslvit.features.extraction import decoder_for
from sslvit.interchange.export import export
from sslvit.interchange.load import load_backbone
from support import timm_folder, tiny

SIX = ["coastal", "blue", "green", "red", "nir", "swir"]
VIT = {"img_size": 16, "patch_size": 4, "embed_dim": 8, "depth": 1, "num_heads": 2}


def write(root, bands=1, names=(), low=0, high=3000, dtype="u2", pick=slice(None)):
    """Two classes of eight TIFFs. `pick` takes some of the bands, which `names` describe."""
    items = (f'<Item name="DESCRIPTION" sample="{i}">{name}</Item>' for i, name in enumerate(names))
    tags = [(42112, "s", 0, f"<GDALMetadata>{''.join(items)}</GDALMetadata>")]
    for i, values in enumerate(np.random.default_rng(0).uniform(low, high, (16, 16, 16, bands))):
        (folder := root / "ab"[i % 2]).mkdir(parents=True, exist_ok=True)
        values = values[..., pick].astype(dtype).squeeze()
        layout = {"planarconfig": "contig"} if values.ndim == 3 else {}
        file = folder / f"{i:02}.tif"
        tifffile.imwrite(file, values, photometric="minisblack", extratags=tags, **layout)
    return root


@pytest.fixture(scope="module")
def public(tmp_path_factory):
    """An RGB classifier with no scale of its own."""
    folder = tmp_path_factory.mktemp("public")
    timm_folder(folder, "vit_tiny_patch16_224", num_classes=2, **VIT)
    return folder


def features(model, data, **options):
    found = sslvit.embed(model, data, precision="fp32", workers=0, **options)
    return found["features"][found["keys"].argsort()]


def train(data, out, *more):
    return sslvit.train("cifar/mae_vit", tiny(data, out, "train.steps=1", *more))


def without_band_colours(folder):
    """As earlier releases stored it."""
    config = json.loads((folder / "config.json").read_text())
    del config["sslvit"]["band_colours"]
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def test_an_rgb_model_reads_the_colours_that_the_files_name(public, tmp_path):
    named = write(tmp_path / "named", 6, SIX)
    expected = features(public, write(tmp_path / "rgb", 6, pick=[3, 2, 1]))
    bgr = write(tmp_path / "bgr", 6, SIX[1:4], pick=[1, 2, 3])
    for data in (named, bgr):
        np.testing.assert_allclose(features(public, data), expected, atol=1e-5)

    still = f"backbone.weights={public}", "optim.lr=1e-12"
    wide, narrow = (
        train(tmp_path / name, tmp_path / f"{name} run", *still) for name in ("named", "rgb")
    )
    assert load_backbone(wide).spec.bands == (4, 3, 2, 1, 5, 6)
    np.testing.assert_allclose(features(wide, named), features(narrow, tmp_path / "rgb"), atol=1e-4)


def test_without_named_colours_every_command_asks(public, tmp_path):
    data = write(tmp_path / "data", 6)
    teaching = tiny(
        data, tmp_path / "c", f"objective.teacher={public}", recipe="eurosat/distill_vit"
    )
    for command in (
        lambda: sslvit.score_knn(public, data),
        lambda: sslvit.embed(public, data),
        lambda: sslvit.predict(public, data),
        lambda: sslvit.load(public)[1](data / "a/00.tif"),
        lambda: train(data, tmp_path / "a", f"backbone.weights={public}"),
        lambda: train(data, tmp_path / "b", "backbone.channels=3"),
        lambda: sslvit.train("eurosat/distill_vit", teaching),
    ):
        with pytest.raises(InputError, match=r"which of their 6 bands.*--bands"):
            command()


@pytest.mark.parametrize(
    ("names", "given", "read"),
    [
        (SIX, None, (4, 3, 2)),
        (SIX, [2, 3, 4, 5], (4, 3, 2)),
        (SIX, [5, 4, 3], (5, 4, 3)),
        (SIX, [5, 4, 3, 6], (5, 4, 3)),
        ((), [2, 3, 4, 5], (2, 3, 4)),
        ((), [2, 3], (2, 3, 3)),
    ],
)
def test_the_colours_beside_a_model_of_more_bands(public, tmp_path, names, given, read):
    spec, source = load_backbone(public).spec, open_data(write(tmp_path, 6, names))
    assert fitting.colour_bands(spec, source, given) == read


def test_a_model_finds_its_bands_in_other_files_or_asks(public, tmp_path):
    probe, six = tmp_path / "probe", write(tmp_path / "six", 6, SIX)
    sslvit.score_probe(public, six, save=probe)
    four = write(tmp_path / "four", 6, SIX[1:5], pick=[1, 2, 3, 4])
    np.testing.assert_array_equal(features(probe, four), features(probe, six))
    unnamed = write(tmp_path / "unnamed", 6, pick=[1, 2, 3, 4])
    with pytest.raises(InputError, match="bands 4,3,2 of files with 6"):
        sslvit.predict(probe, unnamed)
    np.testing.assert_array_equal(features(probe, unnamed, bands=[3, 2, 1]), features(probe, six))


def test_what_earlier_releases_fitted_to_the_first_bands_keeps_them(public, tmp_path):
    three, six = write(tmp_path / "three", 6, pick=[0, 1, 2]), write(tmp_path / "six", 6, SIX)
    sslvit.score_probe(public, three, save=tmp_path / "probe")
    expected = features(tmp_path / "probe", three)
    assert not np.allclose(features(tmp_path / "probe", six), expected)
    np.testing.assert_array_equal(features(without_band_colours(tmp_path / "probe"), six), expected)

    export(train(six, tmp_path / "run"), tmp_path / "student")
    teacher, source = load_backbone(public).spec, open_data(six)
    student = load_backbone(tmp_path / "student").spec
    assert fitting.bands_of_teacher(teacher, source, None, student) == (4, 3, 2)
    student = load_backbone(without_band_colours(tmp_path / "student")).spec
    assert fitting.bands_of_teacher(teacher, source, None, student) == (1, 2, 3)


@pytest.mark.parametrize("stated", [None, (0, 4095)])
def test_every_command_gives_a_model_the_same_unrounded_pixels(
    public, tmp_path, monkeypatch, stated
):
    files, data = write(tmp_path / "files", high=4096), tmp_path / "data"
    sslvit.pack(files, data, value_range=stated)
    exact = {float(tifffile.imread(file)[8, 8]) for file in files.glob("*/*")}
    seen, normalize = set(), Backbone.normalize

    def record(backbone, images):
        seen.update((images[:, 0, 8, 8] * 4095 / 255).round().tolist())
        return normalize(backbone, images)

    monkeypatch.setattr(Backbone, "normalize", record)
    monkeypatch.setenv("SSLVIT_CACHE_GB", "0")
    config = json.loads((public / "config.json").read_text())
    config["pretrained_cfg"]["crop_pct"] = 1.0  # so that no pixel is interpolated
    (model := tmp_path / "model").mkdir()
    (model / "config.json").write_text(json.dumps(config))
    (model / "model.safetensors").symlink_to(public / "model.safetensors")
    for command in (sslvit.score_knn, sslvit.score_probe, sslvit.embed, sslvit.predict):
        seen.clear()
        command(model, data, precision="fp32")
        assert seen - {0} == exact, command
    net, transform = sslvit.load(model)
    images = torch.stack([transform(file) for file in sorted(files.glob("*/*"))])
    np.testing.assert_allclose(net(images).detach(), features(model, data), atol=1e-4)


def test_a_measured_scale_is_the_datasets_and_never_a_single_images(public, tmp_path):
    files = write(tmp_path / "files", low=29_000, high=31_000)
    file, probe = files / "a/00.tif", tmp_path / "probe"
    sslvit.score_probe(public, files, save=probe, pool="cls", crop=True)
    expected = features(public, files)
    np.testing.assert_allclose(features(probe, [file]), expected[:1], atol=1e-5)
    net, transform = sslvit.load(public, data=files)
    for given in (file, Image.open(file), tifffile.imread(file)):
        np.testing.assert_allclose(net(transform(given)[None]).detach(), expected[:1], atol=1e-4)

    with pytest.raises(InputError, match=r"sslvit.load\(model, data=DATA\)"):
        sslvit.load(public)[1](file)
    with pytest.raises(InputError, match="so few files"):
        sslvit.embed(public, [file])
    with pytest.raises(InputError, match=r"classifier has no scale.*--value-range"):
        sslvit.predict(public, files)


def test_the_sides_of_a_split_share_the_scale_of_train(tmp_path):
    sides = sslvit.split(write(tmp_path / "files"), tmp_path / "split")
    train, val = (open_data(side).survey().ranges for side in sides)
    assert train == val != open_data(tmp_path / "files").survey().ranges


def test_a_model_keeps_its_scale_unless_the_units_differ(public, tmp_path):
    probe = tmp_path / "probe"
    sslvit.score_probe(public, write(tmp_path / "files"), save=probe)
    spec = load_backbone(probe).spec
    sslvit.pack(tmp_path / "files", tmp_path / "stated", value_range=(0, 4095))
    for data in (tmp_path / "stated", write(tmp_path / "dark", high=9)):
        for rule in (fitting.for_scoring, fitting.for_embedding, fitting.for_predicting):
            assert rule(spec, open_data(data)) == spec
    for high, dtype in ((1, "f4"), (60_000, "u2")):
        other = write(tmp_path / dtype, high=high, dtype=dtype)
        with pytest.raises(InputError, match=r"in other units.*--value-range"):
            sslvit.predict(probe, other)
        sslvit.pack(other, tmp_path / f"{dtype} stated", value_range=(0, high))
        fitted = fitting.for_predicting(spec, open_data(tmp_path / f"{dtype} stated"))
        assert fitted.band_ranges == ((0, high),) * 3


def test_a_narrow_window_may_clip_most_pixels(public, tmp_path):
    scans = write(tmp_path / "ct", low=-1000, high=1000, dtype="i2")
    spec = replace(load_backbone(public).spec, value_range=(0, 80), band_ranges=((0, 80),) * 3)
    assert fitting.for_predicting(spec, open_data(scans)).band_ranges == spec.band_ranges


def test_a_mix_that_would_be_misread_is_refused(public, tmp_path):
    write(tmp_path / "a" / "integers")
    write(tmp_path / "a" / "floats", dtype="f4")
    assert len(features(public, tmp_path / "a")) == 32
    write(tmp_path / "a" / "floats", high=1, dtype="f4")
    with pytest.raises(InputError, match="mixes floats up to"):
        sslvit.embed(public, tmp_path / "a")
    for name, bands, dtype in (("x", 3, "u1"), ("y", 3, "u1"), ("z", 6, "u2")):
        write(tmp_path / "b" / name, bands, high=255, dtype=dtype)
    with pytest.raises(InputError, match="mixes images of 3 bands and of 6"):
        sslvit.embed(public, tmp_path / "b")


PHOTOS = {"bands": 3, "high": 255, "dtype": "u1"}


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        ({"bands": 6, "names": SIX}, PHOTOS, "have 6 bands, and those in .* 3"),
        (PHOTOS, {"bands": 6, "names": SIX}, "have 3 bands, and those in .* 6"),
        ({"bands": 4, "names": "RGBN"}, {"bands": 4, "names": "BGRN"}, "1,2,3 in .* and 3,2,1"),
        (PHOTOS, {}, "more than 8 bits"),
        ({}, {"high": 1, "dtype": "f4"}, "other units"),
        ({"bands": 6, "names": SIX}, {"bands": 6, "high": 99}, None),
        (PHOTOS, PHOTOS | {"bands": 1}, None),
        ({}, PHOTOS, None),
    ],
)
def test_a_second_dataset_must_be_of_the_same_kind(public, tmp_path, first, second, words):
    ours, theirs = (
        open_data(write(tmp_path / "a", **first)),
        open_data(write(tmp_path / "b", **second)),
    )
    spec = fitting.for_scoring(load_backbone(public).spec, ours)
    if words:
        with pytest.raises(InputError, match=words):
            fitting.check_second_dataset(spec, ours, theirs)
    else:
        fitting.check_second_dataset(spec, ours, theirs)
        assert fitting.for_scoring(spec, theirs).decoding() == spec.decoding()


def test_a_second_packs_stated_range_is_read_unrounded_or_refused(public, images, tmp_path):
    for top in (3000, 4095):
        sslvit.pack(write(tmp_path / "files"), tmp_path / str(top), value_range=(0, top))
    backbone, first, second = load_backbone(public), *map(open_data, sorted(tmp_path.glob("*0*")))
    with pytest.raises(InputError, match="another --value-range than the one in use, 0 to 3000"):
        fitting.check_second_dataset(fitting.for_scoring(backbone.spec, first), first, second)
    fitting.check_second_dataset(backbone.spec, open_data(images), second)
    assert decoder_for(backbone, second).band_ranges == ((0, 4095),) * 3
