"""Draws thin scratches and small spots on real textures, as a set for segmentation.

    pip install scikit-image    # for its photos of brick, grass and gravel
    python benchmarks/defects.py OUT [SEED]

Training images show the upper half of a photo, and test images the lower.
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from skimage import data

SIDE = 256
COUNTS = {"train": 60, "test": 60}
SCRATCH, SPOT = 1, 2
CONTRAST = 40, 90  # grey levels by which a defect is lighter or darker than what it covers
FINE = 4  # defects are drawn this much larger and shrunk, so their edges are soft as a camera's


def texture(split: str, rng: np.random.Generator) -> np.ndarray:
    """Return a random square [H, W] of one of the photos, turned, and lit in its own way."""
    photo = (data.brick, data.grass, data.gravel)[rng.integers(3)]()
    top, left = SIDE * (split == "test"), rng.integers(photo.shape[1] - SIDE + 1)
    square = np.rot90(photo[top : top + SIDE, left : left + SIDE], rng.integers(4))
    return square * rng.uniform(0.8, 1.2) + rng.normal(0, 2, square.shape)


def cover(kind: int, rng: np.random.Generator) -> np.ndarray:
    """Return the share of each pixel [H, W] that a new defect covers."""
    canvas = Image.new("L", (FINE * SIDE, FINE * SIDE))
    start = rng.uniform(16, SIDE - 16, 2)
    if kind == SCRATCH:
        angles = rng.uniform(0, 2 * np.pi) + np.cumsum(rng.normal(0, 0.15, rng.integers(5, 17)))
        path = start + 5 * np.cumsum(np.stack([np.cos(angles), np.sin(angles)], axis=1), axis=0)
        width = FINE * int(rng.integers(1, 4))
        ImageDraw.Draw(canvas).line((FINE * path).ravel().tolist(), 255, width, joint="curve")
    else:
        radii = rng.uniform(2, 5, 2)
        box = FINE * np.concatenate([start - radii, start + radii])
        ImageDraw.Draw(canvas).ellipse(box.tolist(), 255)
    return np.asarray(canvas.reduce(FINE)) / 255


def damage(clean: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return the image with up to three defects, and its mask."""
    image, mask = clean.astype(np.float32), np.zeros((SIDE, SIDE), np.uint8)
    for kind in rng.choice([SCRATCH, SPOT], rng.integers(0, 4)):
        share = cover(kind, rng)
        beneath = image[share > 0].mean()
        sign = 1 if beneath < 60 else -1 if beneath > 195 else rng.choice([-1, 1])
        defect = beneath + sign * rng.uniform(*CONTRAST)
        image += (defect - image) * share
        mask[share > 0.3] = kind  # so a line of one pixel stays in one piece
    return image.round().clip(0, 255).astype(np.uint8), mask


def main(out: Path, seed: int = 0) -> None:
    rng = np.random.default_rng(seed)
    for split, count in COUNTS.items():
        for number in range(count):
            pair = damage(texture(split, rng), rng)
            for part, pixels in zip(("images", "masks"), pair, strict=True):
                (out / split / part).mkdir(parents=True, exist_ok=True)
                Image.fromarray(pixels).save(out / split / part / f"{split}{number:03}.png")


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
