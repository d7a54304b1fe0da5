"""The one way from bytes to a picture, for packing, training and scoring."""

import io
from pathlib import PurePath

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

# Pillow's other formats include some that call outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM")
EXTENSIONS = frozenset(
    {"jpg", "jpeg", "jfif", "png", "webp", "tif", "tiff", "bmp", "gif", "ppm", "pgm"}
)


class UnreadableImage(Exception):
    pass


def extension(name: str) -> str:
    return name.rpartition(".")[2].lower()


def is_image_name(name: str) -> bool:
    return extension(name) in EXTENSIONS and "." in name and not is_clutter(PurePath(name).name)


def is_clutter(name: str) -> bool:
    """Files and folders that systems leave among a user's own."""
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def decode(data: bytes) -> Image.Image:
    """The upright 8-bit RGB picture that a viewer would show."""
    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
        image.load()
        return upright_rgb(image)
    except UnidentifiedImageError:
        raise UnreadableImage("not an image" if data else "empty file") from None
    except Exception as error:  # Pillow's decoders share no narrower base class
        raise UnreadableImage(str(error)) from None


def upright_rgb(image: Image.Image) -> Image.Image:
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:  # transposing always copies
        image = ImageOps.exif_transpose(image)
    if image.mode == "F" or image.mode.startswith("I"):  # `convert` would clip these at 255
        white = 1.0 if image.mode == "F" else 65535.0
        levels = np.nan_to_num(np.asarray(image, dtype=np.float32)) * (255 / white)
        image = Image.fromarray(levels.round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        page = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(page, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
