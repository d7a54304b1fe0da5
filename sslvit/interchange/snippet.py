"""The program on an ONNX export's card: from an image file to a prediction, without PyTorch."""

import math

from sslvit.backbones.spec import BackboneSpec
from sslvit.features.windows import STEP

_START = """\
import json

import numpy as np
import onnxruntime
from PIL import Image, ImageOps{scipy}

session = onnxruntime.InferenceSession({file!r})
classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
mean, std = np.float32({mean}), np.float32({std})
height, width = {height}, {width}


{read}


{resize}


"""

_BY_RESIZING = """\
def prepare(array):
{scale}
    h, w = x.shape[:2]
    h, w = {size}
    x = resize(x, h, w)
{crop}
    return (x.astype(np.float32) * (1 / (255 * std)) - mean / std).transpose(2, 0, 1)


def answer(path):
    array = read(path)
    (output,) = session.run([{output!r}], {{"images": prepare(array)[None]}})[0]
{answer}"""

# This repeats `features.windows`, but holds the logits of the whole image.
_BY_WINDOWS = """\
def prepare(array):
{scale}
    return x.astype(np.float32)


def windows(length, model_side, zoom={zoom!r}):
    \"""Each window along one axis: its span, its weights, and the pixels that the model gets.\"""
    full = max(round(model_side / zoom), 1)
    side = min(full, length)
    seen = model_side if side == full else min(int(np.ceil(side * zoom)), model_side)
    count = int(np.ceil((length - side) / ({step} * side))) + 1
    weights = np.sin(np.pi * (np.arange(side, dtype=np.float32) + 0.5) / side) ** 2
    starts = np.unique(np.linspace(0, length - side, count).round().astype(int))
    return [(slice(start, start + side), weights, seen) for start in starts]


def answer(path):
    x = prepare(read(path))
    total = np.zeros((*x.shape[:2], len(classes)), np.float32)
    for rows, down, h in windows(x.shape[0], height):
        for columns, across, w in windows(x.shape[1], width):
            window = np.zeros((height, width, len(mean)), np.float32)
            window[:h, :w] = (resize(x[rows, columns], h, w) / 255 - mean) / std
            (logits,) = session.run(["logits"], {{"images": window.transpose(2, 0, 1)[None]}})[0]
            logits = resize(logits[:h, :w], len(down), len(across))
            total[rows, columns] += logits * np.outer(down, across)[..., None]
    mask = total.argmax(axis=2)  # a number in `classes` for each pixel
{specks}    return mask"""

_DROP_SPECKS = """\
    regions = ndimage.label(mask, np.ones((3, 3)))[0]
    mask[np.bincount(regions.ravel())[regions] < {}] = 0  # far smaller than any labelled region
"""

_READ_PHOTO = """\
def read(path):
    image = ImageOps.exif_transpose(Image.open(path))
    assert image.mode[0] not in "IF", "this model has no scale for more than 8 bits"
{on_white}"""

_READ_RASTER = """\
def read(path):
    \"""The file's own values. Where Pillow cannot give them, use tifffile.imread or the like.\"""
    image = Image.open(path)
    assert not (image.mode[:3] == "RGB" and ";16" in str(image.tile)), "Pillow would drop 8 bits"
    image = ImageOps.exif_transpose(image)
    if image.mode[0] in "IF"{or_fourth_band}:
        return np.asarray(image)
{on_white}"""

_RESIZE_BY_PILLOW = """\
def resize(x, h, w):
    planes = [Image.fromarray(plane) for plane in x.transpose(2, 0, 1)]
    return np.dstack([plane.resize((w, h), Image.Resampling.{}) for plane in planes])"""

_RESIZE_IN_FIXED_POINT = """\
def resize(x, h, w):
    \"""In the model's own fixed-point arithmetic. Pillow's would be a grey level off.\"""
    for new in (w, h):
        x = x.swapaxes(0, 1).copy()
        step = len(x) / new
        d = abs(np.arange(len(x)) + 0.5 - step * (np.arange(new)[:, None] + 0.5)) / max(step, 1)
        taps = {}
        taps /= taps.sum(axis=1, keepdims=True)
        unit = max(2**bits for bits in range(23) if taps.max() * 2**bits + 0.5 < 2**15)
        taps = np.trunc(taps * unit + np.sign(taps) / 2)
        x = np.stack([np.tensordot(row[row != 0], x[row != 0], 1) for row in taps])
        x = np.floor(x / unit + 0.5).clip(0, 255).astype(np.uint8)
    return x"""

_FILTERS = {  # of the distance d
    "bilinear": "(1 - d).clip(0)",
    "bicubic": "np.where(d < 1, (1.5 * d - 2.5) * d * d + 1, (d < 2) * (1 - d) * (d - 2) ** 2 / 2)",
    "lanczos": "(d < 3) * np.sinc(d) * np.sinc(d / 3)",
}

_RESIZE_BY_NEAREST = """\
def resize(x, h, w):
    for new in (w, h):
        step = np.float32(x.shape[1] / new)
        x = x.swapaxes(0, 1)[(np.arange(new, dtype=np.float32) * step).astype(int)]
    return x"""

_ON_WHITE = """\
    page = Image.new("RGBA", image.size, "white")
    return np.asarray(Image.alpha_composite(page, image.convert("RGBA")).convert({!r}))"""

_CROP = """\
    top, left = {}
    x = x[top : top + height, left : left + width]"""

_BORDER = """\
    page = np.tile((255 * mean).round(), (max(h, height), max(w, width), 1))
    top, left = (len(page) - h) // 2, (page.shape[1] - w) // 2
    page[top : top + h, left : left + w] = x
    x, (h, w) = page, page.shape[:2]
"""

_RAW_OUTPUT = "    return output"  # features, or the head's outputs for any task not listed below
_DECODE = {
    "classification": """\
    odds = np.exp(output - output.max())
    return classes[odds.argmax()], float(1 / odds.sum())  # the class and its probability""",
    "tags": """\
    chances = (1 + np.tanh(output / 2)) / 2  # the sigmoid
    return {name: float(p) for name, p in zip(classes, chances) if p >= 0.5}""",
    "regression": "    return dict(zip(classes, output.tolist()))  # each target in its own unit",
    "masks": """\
    planes = [Image.fromarray(plane) for plane in output.transpose(2, 0, 1)]
    size = array.shape[1], array.shape[0]
    logits = np.dstack([plane.resize(size, Image.Resampling.BILINEAR) for plane in planes])
    return logits.argmax(axis=2)  # a number in `classes` for each pixel""",
}


def program(spec: BackboneSpec, file: str) -> str:
    """Return a program that runs `file`, and repeats `Decoder` and `evaluation_view` for `spec`."""
    if spec.classes and spec.predicts_masks:
        spec = spec.seen_whole()  # a mask is of the whole image
    scaled = is_scaled(spec)
    halves = "(h - height) // 2, (w - width) // 2"
    if spec.view_by == "timm":
        halves = "round((h - height) / 2), round((w - width) / 2)"
    unrounded = ".astype(np.float32)" if spec.view_by == "dinov3" else ""
    template = _START + (_BY_WINDOWS if spec.decoder else _BY_RESIZING)
    return template.format(
        zoom=spec.zoom,
        step=STEP,
        scipy="\nfrom scipy import ndimage" * (spec.min_region > 1),
        specks=_DROP_SPECKS.format(spec.min_region) * (spec.min_region > 1),
        file=file,
        mean=list(spec.mean),
        std=list(spec.std),
        height=spec.image_size[0],
        width=spec.image_size[1],
        read=read_code(spec),
        scale=_scale_code(spec) if scaled else f"    x = np.atleast_3d(array){unrounded}",
        size=_size_code(spec),
        resize=_resize_code(spec),
        crop=(_BORDER if spec.crop_mode == "border" else "") + _CROP.format(halves),
        output="logits" if spec.classes else "features",
        answer=_DECODE.get(spec.task, _RAW_OUTPUT) if spec.classes else _RAW_OUTPUT,
    )


def read_code(spec: BackboneSpec) -> str:
    """Return the function `read`, from a path to an array. It needs NumPy and Pillow."""
    fourth = max(spec.bands or [spec.channels]) > 3
    grey = spec.channels == 1 and not (spec.bands or spec.band_ranges)
    return (_READ_RASTER if is_scaled(spec) else _READ_PHOTO).format(
        on_white=_ON_WHITE.format("L" if grey else "RGB"),
        or_fourth_band=' or image.mode == "RGBA"' if fourth else "",
    )


def is_scaled(spec: BackboneSpec) -> bool:
    """Return whether a file's values need more than conversion to an 8-bit photo."""
    return bool(spec.band_ranges or spec.value_range or spec.bands) or spec.channels not in (1, 3)


def is_exact(spec: BackboneSpec) -> bool:
    """Return whether the program's pixels are ours to the last bit, as only 8-bit ones can be."""
    return not (_is_unrounded(spec) or spec.view_by == "dinov3")


def scaling(spec: BackboneSpec) -> list[str]:
    """Return the lines that scale a file's `array` to `x`, black 0 and white 1. They use `mean`."""
    bands = [band - 1 for band in spec.bands or range(1, spec.channels + 1)]
    bands *= spec.channels // len(bands)
    ranges = list(spec.band_ranges or [spec.value_range or (0, 255)])
    lines = [f"black, white = (0, 255) if array.dtype == np.uint8 else np.array({ranges}, float).T"]
    if spec.channels == 1 and not spec.bands:
        lines += ["array = array @ [0.299, 0.587, 0.114] if array.shape[2:] == (3,) else array"]
    return [
        *lines,
        f'x = np.atleast_3d(array).take({bands}, axis=2, mode="clip")  # grey serves for all',
        f"x = ((x - black) / (white - black)).clip({'0, 1' if spec.value_range else '-16, 16'})",
        f"x = np.where(np.isnan(x), {'mean' if spec.band_ranges else 0}, x)",
    ]


def _is_unrounded(spec: BackboneSpec) -> bool:
    return bool(spec.band_ranges) or spec.channels not in (1, 3)


def _resize_code(spec: BackboneSpec) -> str:
    """Return the function that resizes `x` [H, W, C] as torchvision does a tensor or an image."""
    if spec.decoder:
        return _RESIZE_BY_PILLOW.format("BILINEAR")
    by_pillow = spec.view_by == "timm" and not _is_unrounded(spec)
    if not by_pillow and spec.interpolation == "nearest":
        return _RESIZE_BY_NEAREST
    if not by_pillow and is_exact(spec) and spec.interpolation in _FILTERS:
        return _RESIZE_IN_FIXED_POINT.format(_FILTERS[spec.interpolation])
    return _RESIZE_BY_PILLOW.format(spec.interpolation.upper())


def _scale_code(spec: BackboneSpec) -> str:
    lines = [
        '"""Takes [height, width, bands] of the file\'s own values, with NaN for nodata."""',
        *scaling(spec),
        "x = (255 * x).astype(np.float32)"
        if _is_unrounded(spec)
        else "x = (255 * x).clip(0, 255).round().astype(np.uint8)",
    ]
    return "\n".join(f"    {line}" for line in lines)


def _size_code(spec: BackboneSpec) -> str:
    """Return the expression for the size before the crop, from the image's `h` and `w`."""
    rows, columns = (math.floor(side / spec.crop_pct) for side in spec.image_size)
    if spec.crop_mode == "center" and rows == columns:
        return f"{rows} * h // min(h, w), {rows} * w // min(h, w)"
    if spec.crop_mode == "squash" or spec.view_by != "timm":
        return f"{rows}, {columns}"
    pick = "max" if spec.crop_mode == "border" else "min"
    return f"[round(side / {pick}(h / {rows}, w / {columns})) for side in (h, w)]"
