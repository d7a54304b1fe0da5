"""Learns masks by `sslvit fit`, a probe or a U-Net, and scores all alike on the test images.

    python benchmarks/masks.py fit DATA OUT [--masks 20] [--pool] [--minutes 20]
    python benchmarks/masks.py probe DATA OUT --size 336
    python benchmarks/masks.py unet DATA OUT --size 160 --lr 1e-3 [--min-region 8] [--tuning]

DATA has `train` and `test`, each with `images` and `masks`, as CamVid and `defects.py` do.
`--tuning` learns from three quarters of the training images, and scores the others.
`--pool` gives `fit` the training images without a mask too.
"""

import argparse
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from sslvit.data.targets import IGNORED
from sslvit.evaluation.specks import without_specks
from sslvit.tasks.score import Score
from sslvit.tasks.segmentation import Segmentation, compare_masks

VOID = 11  # in CamVid's masks


def sslvit(*arguments: object) -> None:
    command = [sys.executable, "-m", "sslvit", *map(str, arguments)]
    subprocess.run(command, check=True, stdout=sys.stderr)


def mask_of(image: Path) -> Path:
    return image.parent.with_name("masks") / f"{image.stem}.png"


def read_mask(image: Path) -> np.ndarray:
    mask = np.array(Image.open(mask_of(image)))
    return np.where(mask == VOID, IGNORED, mask).astype(np.uint8)


def copied(images: list[Path], folder: Path) -> Path:
    for part, files in {"images": images, "masks": map(mask_of, images)}.items():
        (folder / part).mkdir(parents=True, exist_ok=True)
        for file in files:
            shutil.copyfile(file, folder / part / file.name)
    return folder / "images"


def ours(args: argparse.Namespace, train: list[Path], test: list[Path]) -> list[np.ndarray]:
    images, model = copied(train, args.out / "train"), args.out / "job/model"
    labels = ["--masks", images.with_name("masks")]
    labels += ["--ignore-label", VOID] * any((read_mask(each) == IGNORED).any() for each in train)
    if args.method == "fit":
        images = args.data / "train/images" if args.pool else images
        sslvit("fit", images, *labels, "--minutes", args.minutes, "--out", model.parent)
    else:
        own = "--train", images, "--val", images, "--keep-leaks", "--image-size", args.size
        sslvit("probe", "facebook/dinov2-small", *own, *labels, "--save", model)
    sslvit("predict", model, copied(test, args.out / "test"), args.out / "answers")
    return [np.array(Image.open(args.out / f"answers/{image.stem}.png")) for image in test]


def score(answers: list[np.ndarray], truths: list[np.ndarray], classes: int) -> Score:
    pairs = zip(answers, truths, strict=True)
    counts = torch.stack([compare_masks(answer, truth, classes) for answer, truth in pairs])
    task = Segmentation([str(label) for label in range(classes)])
    return task.measure(counts, torch.empty(0), np.arange(len(counts)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("method", choices=["fit", "probe", "unet"])
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    for name, default in {
        "masks": 0,
        "minutes": 20.0,
        "size": 224,
        "lr": 1e-3,
        "min-region": 1,
    }.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    for name in ("--tuning", "--pool"):
        parser.add_argument(name, action="store_true")
    args = parser.parse_args()

    train, test = (sorted((args.data / f"{part}/images").iterdir()) for part in ("train", "test"))
    if args.tuning:  # in runs of eight, since neighbouring frames of a video are alike
        test = [image for i, image in enumerate(train) if i // 8 % 4 == 1]
        train = [image for image in train if image not in test]
    if args.masks:
        train = [train[i * len(train) // args.masks] for i in range(args.masks)]
    masks = list(map(read_mask, train))
    classes = 1 + max(int(mask[mask != IGNORED].max()) for mask in masks)
    if args.method == "unet":
        import unet

        model = unet.train(train, masks, classes, args.size, args.lr, 60 * args.minutes)
        answers = [unet.predict(model, image) for image in test]
        print(score(answers, list(map(read_mask, test)), classes).describe(), file=sys.stderr)
        answers = [np.vstack([*without_specks([each], args.min_region)]) for each in answers]
    else:
        answers = ours(args, train, test)
    print(score(answers, list(map(read_mask, test)), classes).describe())


if __name__ == "__main__":
    main()
