"""The report's panels of images: what a model is shown, and the features that it computes."""

from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from matplotlib import colormaps
from PIL import Image
from torch import Tensor
from torchvision.transforms.functional import to_pil_image

from sslvit.backbones.base import Backbone
from sslvit.backbones.preprocessing import evaluation_view
from sslvit.data.images.decoder import Pixels
from sslvit.data.images.raster import Raster
from sslvit.data.loading.loader import collate
from sslvit.objectives.base import Objective
from sslvit.report import as_uri
from sslvit.run.report.gallery import Item, encode
from sslvit.runtime import hardware, seeds

_COLUMNS, _QUERIES = 8, 6  # images in a row, and rows of nearest neighbours


class Tile(NamedTuple):
    uri: str
    key: str
    caption: str = ""
    agrees: bool | None = None  # whether its class is that of the first in its row


class Panel(NamedTuple):
    title: str
    about: str
    rows: list[tuple[str, list[Tile]]]


@torch.no_grad()
def views(objective: Objective, items: list[Item]) -> Panel:
    items, transform, backbone = items[:_COLUMNS], objective.transform(), objective.backbone
    seeds.seed_all("report")
    decoder = replace(objective.image_decoder(), bands=None, value_range=None)
    images = [decoder.convert(_as_stored(item.image)) for item in items]
    batch = collate([{**transform(image), "labels": 0, "unreadable": False} for image in images])
    rows = objective.pictures({key: t.to(backbone.scale.device) for key, t in batch.items()})
    return Panel(
        "What it trains on",
        "The recipe's own augmentations. If you could not solve the task from these, or an "
        "augmentation destroys what matters in your images, weaken it." + _bands_shown(backbone),
        [(title, _tiles(backbone.denormalize(row), items)) for title, row in rows.items()],
    )


@torch.no_grad()
def features(backbone: Backbone, items: list[Item]) -> list[Panel]:
    view, device = evaluation_view(backbone.spec), backbone.scale.device
    pixels = torch.stack([view(item.image) for item in items])
    with hardware.autocast(device, hardware.choose_precision("auto", device)):
        parts = (backbone.normalize(part.to(device)) for part in pixels.split(16))
        pooled = torch.cat([backbone.pooled(part).float().cpu() for part in parts])

    shown = backbone.normalize(pixels[:_COLUMNS].to(device))
    rows = [
        ("Image", _tiles(pixels[:_COLUMNS], items)),
        ("Patch features, by PCA as colours", _tiles(_pca(backbone, shown), items)),
    ]
    if (attention := backbone.attention(shown)) is not None:
        maps = attention.mean(dim=1).cpu()  # [B, h, w]
        scaled = (maps / maps.amax(dim=(1, 2), keepdim=True)).numpy()
        heat = torch.from_numpy(colormaps["inferno"](scaled, bytes=True)[..., :3]).movedim(-1, 1)
        rows.append(("Attention of the last block, over all heads", _tiles(heat, items)))
    about = (
        "Similar colours mean similar features. In a good backbone they follow objects and parts."
    )
    return [Panel("What it sees", about, rows), _neighbours(pooled, pixels, items)]


def _as_stored(image: Pixels) -> Image.Image | Raster:
    if isinstance(image, Image.Image):
        return image
    return Raster(image.movedim(0, -1).numpy(), window=(0, 255))


def _pca(backbone: Backbone, images: Tensor) -> Tensor:  # [B, 3, h, w]
    x = backbone.fine_patches(images).float().cpu().nan_to_num(0, 0, 0)  # [B, h, w, D]
    # Without each image's own mean, the colours would tell images apart rather than their parts.
    flat = (x - x.mean(dim=(1, 2), keepdim=True)).flatten(0, 2)
    parts = flat @ torch.linalg.svd(flat, full_matrices=False).Vh[:3].T
    levels = (0.5 + parts / (4 * parts.std(dim=0, correction=0) + 1e-12)).clamp(0, 1)
    levels = F.pad(levels, (0, 3 - levels.shape[1]))
    return (255 * levels).byte().view(*x.shape[:3], 3).movedim(-1, 1)


def _bands_shown(backbone: Backbone) -> str:
    spec = backbone.spec
    if spec.channels in (1, 3) and not spec.bands:
        return ""
    shown = (spec.bands or range(1, spec.channels + 1))[:3]
    return f" Red, green and blue show bands {', '.join(map(str, shown))}."


def _neighbours(pooled: Tensor, pixels: Tensor, items: list[Item]) -> Panel:
    x, rows = F.normalize(pooled), []
    for query, similarity in enumerate(x[:_QUERIES] @ x.T):
        similarity[query] = 2
        label, tiles = items[query].label, []
        for i in similarity.argsort(descending=True)[:_COLUMNS].tolist():
            agrees = items[i].label == label if label and i != query else None
            tiles.append(Tile(_uri(pixels[i]), items[i].key, items[i].label, agrees))
        rows.append((items[query].key, tiles))
    about = (
        f"The first of each row, then those with the most similar features among {len(x):,} images."
    )
    return Panel("Nearest neighbours", about, rows)


def _tiles(images: Tensor, items: list[Item]) -> list[Tile]:
    return [Tile(_uri(image), item.key) for image, item in zip(images, items, strict=False)]


def _uri(image: Tensor) -> str:
    """Return the first three channels of an image [C, H, W] as a data URI."""
    shown = image[[0, 1, 1] if len(image) == 2 else slice(3)].float().clamp(0, 255).round().byte()
    return as_uri(encode(to_pil_image(shown.cpu())), "webp")
