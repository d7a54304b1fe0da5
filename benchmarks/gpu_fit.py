"""Runs `sslvit fit` on labels that are made from any photos, to see that it works and how fast.

    python benchmarks/gpu_fit.py PHOTOS OUT classes|masks [MINUTES [DEPTH]]

It needs no network: the model is a ViT-S with random weights, so its scores mean little.
"""

import sys
from pathlib import Path

import timm
from PIL import Image, ImageOps
from timm.models._hub import save_for_hf

import sslvit
from sslvit.data.sources.opening import open_data

SIZE = 256, 256


def write_labelled(photos: Path, folder: Path, with_masks: bool) -> None:
    """The classes are whether a photo has colour, and a mask shows its bright parts."""
    for name in ("images/colour", "images/grey", "masks"):
        (folder / name).mkdir(parents=True)
    for i, key in enumerate(open_data(photos).keys()):
        image = ImageOps.fit(Image.open(photos / key).convert("RGB"), SIZE)
        if with_masks:
            image.save(folder / f"images/{i}.jpg")
            image.convert("L").point(lambda level: level > 160).save(folder / f"masks/{i}.png")
        elif i % 2:
            image.save(folder / f"images/colour/{i}.jpg")
        else:
            image.convert("L").save(folder / f"images/grey/{i}.jpg")


def main(photos: str, out: str, labels: str, minutes: str = "3", depth: str = "12") -> None:
    folder, shape = Path(out), {"depth": int(depth), "num_classes": 0}
    write_labelled(Path(photos), folder, labels == "masks")
    model = timm.create_model("vit_small_patch16_224", **shape)
    save_for_hf(model, folder / "start", model_args=shape, safe_serialization=True)
    result = sslvit.fit(
        folder / "images",
        start=folder / "start",
        masks=folder / "masks" if labels == "masks" else None,
        minutes=float(minutes),
        out=folder / "fit",
    )
    print("{views:,} views on {device} in {precision}, in {minutes:.1f} min.".format(**result))


if __name__ == "__main__":
    main(*sys.argv[1:])
