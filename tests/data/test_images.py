import io

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

import sslvit
from sslvit.data.images.decoder import Decoder
from sslvit.data.images.files import is_image_name
from sslvit.data.images.formats.base import Resolution
from sslvit.data.images.reading import UnreadableImage
from sslvit.data.packing.pack import pack
from sslvit.data.transforms.crops import as_tensor
from sslvit.interchange.export import export
from support import png, shared, tiny


@pytest.mark.parametrize("kind", ["colour", "grey"])
def test_files_as_people_save_them_give_the_same_picture(kind):
    folder = shared("odd-images") / kind
    reference = np.asarray(Image.open(folder / "reference.png").convert("RGB"), dtype=float)
    for path in folder.iterdir():
        assert is_image_name(path.name)
        assert np.abs(np.asarray(Decoder()(path.read_bytes())) - reference).mean() < 3, path.name


def test_broken_files_are_unreadable_and_clutter_is_no_image():
    for path in (shared("odd-images") / "broken").iterdir():
        with pytest.raises(UnreadableImage):
            Decoder()(path.read_bytes())
    assert not any(is_image_name(p.name) for p in (shared("odd-images") / "clutter").iterdir())


def jpeg(mode="RGB", size=(53, 37), turn=None, **options):
    pixels = np.random.default_rng(0).integers(0, 256, (9, 9, 3), dtype=np.uint8)
    stream, exif = io.BytesIO(), Image.Exif()
    exif.update({ExifTags.Base.Orientation: turn} if turn else {})
    Image.fromarray(pixels).resize(size).convert(mode).save(stream, "jpeg", exif=exif, **options)
    return stream.getvalue()


JPEGS = {  # and whether it goes past Pillow
    "4:2:0": (jpeg(), True),
    "4:2:2": (jpeg(subsampling=1), True),
    "4:4:4": (jpeg(subsampling=0), True),
    "progressive": (jpeg(progressive=True), True),
    "stored as RGB": (jpeg(keep_rgb=True), True),
    "upright": (jpeg(turn=1), True),
    "turned": (jpeg(turn=6), False),
    "grey": (jpeg("L"), False),
    "CMYK": (jpeg("CMYK"), False),
    "large": (jpeg(size=(400, 300)), False),
    "with a trailer": (jpeg() + b"more", False),
}


@pytest.mark.parametrize("kind", JPEGS)
@pytest.mark.parametrize("asked", [{}, {"channels": 1}, {"bands": (1, 1, 1)}, {"aspect": 2.0}])
def test_a_jpeg_has_pillows_very_pixels_as_a_tensor(kind, asked):
    data, direct = JPEGS[kind]
    found, expected = (
        Decoder(resolution=Resolution(0, 30), as_uint8=fast, **asked)(data)
        for fast in (True, False)
    )
    assert isinstance(found, torch.Tensor) == (direct and not asked)
    torch.testing.assert_close(as_tensor(found), as_tensor(expected), rtol=0, atol=0)


def test_a_truncated_jpeg_is_not_filled_up():
    with pytest.raises(UnreadableImage, match="truncated"):
        Decoder(as_uint8=True)(jpeg()[:-200])


def test_colour_hidden_by_transparency_stays_hidden():
    stream = io.BytesIO()
    Image.new("RGBA", (2, 2), (255, 0, 0, 0)).save(stream, "png")
    assert Decoder()(stream.getvalue()).getpixel((0, 0)) == (255, 255, 255)


RAMP = np.linspace(0, 1, 256).reshape(16, 16)


def saved(values, kind):
    stream = io.BytesIO()
    Image.fromarray(values).save(stream, kind)
    return stream.getvalue()


@pytest.mark.parametrize(
    ("values", "value_range"),
    [
        ((4095 * RAMP).astype(np.uint16), (0, 4095)),
        ((255 * RAMP).astype(np.float32), None),
        ((3000 * RAMP - 1000).astype(np.int32), None),  # Hounsfield units
        ((3000 * RAMP - 1000).astype(np.float32), (-1000, 2000)),
        ((1e6 * RAMP).astype(np.int32), None),
    ],
)
def test_files_past_eight_bits_are_neither_white_nor_black(values, value_range):
    found = Decoder(1, value_range)(saved(values, "tiff"))
    assert np.abs(np.asarray(found) - 255 * RAMP).max() < 1


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["mae_vit_b", "dino_swin_t", "finetune/vit_b"])
def test_twelve_bit_grey_trains_a_one_channel_model_that_remembers_both(tmp_path, capsys, recipe):
    for i in range(12):
        (path := tmp_path / "scans" / "ab"[i % 2] / f"{i}.png").parent.mkdir(
            parents=True, exist_ok=True
        )
        path.write_bytes(saved(np.roll(4095 * RAMP, 9 * i).astype(np.uint16), "png"))
    pack(tmp_path / "scans", tmp_path / "measured")
    assert "almost flat" not in capsys.readouterr().err  # since the scale is measured
    pack(tmp_path / "scans", tmp_path / "wide", value_range=(0, 65535))
    assert "almost flat" in capsys.readouterr().err
    pack(tmp_path / "scans", tmp_path / "data", value_range=(0, 4095))
    more = ["backbone.channels=1", "train.steps=2"]
    run = sslvit.train(recipe, tiny(tmp_path / "data", tmp_path / "run", *more, recipe=recipe))
    packed, plain = (
        sslvit.embed(run, tmp_path / name, precision="fp32") for name in ("data", "scans")
    )
    assert "almost flat" not in capsys.readouterr().err
    np.testing.assert_allclose(
        packed["features"][packed["keys"].argsort()], plain["features"], atol=1e-4
    )

    export(run, tmp_path / "out", "transformers" if "finetune" not in recipe else "timm")
    model, transform = sslvit.load(tmp_path / "out")
    pixels = transform(Image.open(tmp_path / "scans" / plain["keys"][0]))
    assert pixels.shape == (1, 16, 16)
    np.testing.assert_allclose(model(pixels[None])[0].detach(), plain["features"][0], atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "bands"), [(2, 3), (4, 1), (6, 3)]
)  # RGB, grey and RGB with alpha
def test_twelve_bits_in_a_colour_png(kind, bands):
    pixel = (4095).to_bytes(2) * bands + b"\xff\xff" * (kind != 2)
    data = png(1, 16, kind, b"\0" + pixel)
    assert min(Decoder(3, (0, 4095))(data).getpixel((0, 0))) == 255
