"""Draws a dataset as one picture, in which images that are alike lie together."""

import math

import numpy as np
from PIL import Image, ImageOps
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist
from sklearn.manifold import TSNE
from torch import Tensor

MOST_IMAGES, LEAST_IMAGES = 800, 8
_WIDTH, _ASPECT = 2000, 1.5  # pixels, and width over height
_ROOM = 1.7  # cells for each image, so that gaps part the clusters
_LARGEST_CELL = 160  # pixels


def cell_side(images: int) -> int:
    return min(_WIDTH // _grid(images)[1], _LARGEST_CELL)


def render(points: Tensor, images: list[Image.Image], frames: list[str | None]) -> Image.Image:
    """Place `images` by the t-SNE of their `points` [N, D], each in a frame of any given colour."""
    rows, columns = _grid(len(images))
    side, jitter = cell_side(len(images)), np.random.default_rng(0).normal(0, 1e-4, points.shape)
    layout = TSNE(perplexity=min(30, len(images) / 4), max_iter=500, random_state=0)
    places = layout.fit_transform(points.numpy() + jitter)  # which equal points would break
    places = (places - places.min(axis=0)) / np.ptp(places, axis=0) * [columns - 1, rows - 1]
    cells = np.indices((columns, rows)).reshape(2, -1).T
    taken = cells[linear_sum_assignment(cdist(places, cells, "sqeuclidean"))[1]]
    canvas, rim = Image.new("RGB", (columns * side, rows * side), "white"), max(side // 16, 2)
    for image, frame, (x, y) in zip(images, frames, taken.tolist(), strict=True):
        tile = ImageOps.fit(image, (side - 2 * rim,) * 2)
        canvas.paste(ImageOps.expand(tile, rim, frame or "white"), (x * side, y * side))
    return canvas


def _grid(images: int) -> tuple[int, int]:
    rows = math.ceil(math.sqrt(_ROOM * images / _ASPECT))
    return rows, math.ceil(_ASPECT * rows)
