"""The peer of `sslvit fit`: DINOv2-S fine-tuned by transformers and a plain loop, for a set time.

    python benchmarks/plain_finetune.py ROOT OUT eurosat-20 SEED MINUTES HxW LR [LR]...

With several learning rates, runs of a quarter of the time choose one on other training images,
and their time is not counted. `label_draws.py` describes ROOT and the draws.
"""

import sys
from collections.abc import Callable
from pathlib import Path

import pandas as pd
import torch
import torch.nn.functional as F
from label_draws import Draw, draw
from PIL import Image
from sklearn.metrics import accuracy_score, balanced_accuracy_score, root_mean_squared_error
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torchvision import transforms
from transformers import AutoModelForImageClassification
from work import warm_cosine

from sslvit.runtime import hardware

BATCH, HEAD_LR_SCALE = 32, 10
CPU = torch.device("cpu")
PRECISION = hardware.choose_precision("auto", CPU)
WITHOUT_AN_UP = ("eurosat", "ucmerced", "tags")  # which are turned too


class Images:
    def __init__(self, folder: Path, classes: list | None, view: list[Callable]) -> None:
        table = pd.read_csv(folder.with_suffix(".csv"))
        self.files = [folder / file for file in table["file"]]
        values = table["label"].map(classes.index) if classes else table["label"].astype("float32")
        self.labels = torch.tensor(values.to_numpy())
        normalize = transforms.Normalize(IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD)
        self.view = transforms.Compose([*view, transforms.ToTensor(), normalize])

    def batch(self, samples: torch.Tensor) -> torch.Tensor:
        return torch.stack([self.view(Image.open(self.files[i]).convert("RGB")) for i in samples])


def fine_tune(train: Images, outputs: int, lr: float, seconds: float) -> torch.nn.Module:
    name = "facebook/dinov2-small"
    model = AutoModelForImageClassification.from_pretrained(name, num_labels=outputs).train()
    rates = {model.dinov2: lr, model.classifier: HEAD_LR_SCALE * lr}
    groups = [{"params": part.parameters(), "peak": rate} for part, rate in rates.items()]
    optimizer = torch.optim.AdamW(groups, weight_decay=0.05, fused=True)
    weights = torch.ones(len(train.labels))
    if outputs == 1:
        torch.nn.init.constant_(model.classifier.bias, train.labels.mean())
    else:  # classes are drawn evenly, as balanced accuracy asks
        weights /= train.labels.bincount()[train.labels]
    for share in warm_cosine(seconds):
        for group in optimizer.param_groups:
            group["lr"] = group["peak"] * share
        samples = weights.multinomial(BATCH)
        with hardware.autocast(CPU, PRECISION):
            logits = model(train.batch(samples)).logits.float()
        criterion = F.mse_loss if outputs == 1 else F.cross_entropy
        criterion(logits.squeeze(1), train.labels[samples]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return model.eval()


@torch.no_grad()
def merit(model: torch.nn.Module, images: Images, labels: Draw) -> float:
    """Return the accuracy in percent, or minus the RMSE."""
    with hardware.autocast(CPU, PRECISION):
        batches = torch.arange(len(images.labels)).split(BATCH)
        logits = torch.cat([model(images.batch(each)).logits.float() for each in batches])
    if labels.task == "regression":
        return -root_mean_squared_error(images.labels, logits[:, 0])
    accuracy = balanced_accuracy_score if labels.metric == "balanced" else accuracy_score
    return 100 * accuracy(images.labels, logits.argmax(dim=1))


def main(root: str, out: str, name: str, seed: str, minutes: str, size: str, *rates: str) -> None:
    torch.manual_seed(int(seed))
    labels = draw(Path(root), name, int(seed), Path(out))
    known = pd.read_csv(labels.labelled.with_suffix(".csv"))["label"]
    classes = sorted(set(known)) if labels.task == "class" else None
    height, width = map(int, size.split("x"))
    bicubic, aspect = transforms.InterpolationMode.BICUBIC, width / height
    ratios = 3 / 4 * aspect, 4 / 3 * aspect
    crop = transforms.RandomResizedCrop((height, width), (0.6, 1), ratios, bicubic)
    view = [crop, transforms.RandomHorizontalFlip()]
    if name.startswith(WITHOUT_AN_UP):
        view.append(lambda image: image.rotate(90 * int(torch.randint(4, ()))))
    train = Images(labels.labelled, classes, view)
    whole = [transforms.Resize((height, width), bicubic)]

    def trial(lr: str, seconds: float, scored: Path) -> float:
        model = fine_tune(train, len(classes or [0]), float(lr), seconds)
        return merit(model, Images(scored, classes, whole), labels)

    seconds, tried = 60 * float(minutes), {}
    if len(rates) > 1:
        tried = {lr: round(trial(lr, seconds / 4, labels.tuning), 2) for lr in rates}
    best = max(rates, key=lambda lr: tried.get(lr, 0))
    found = abs(trial(best, seconds, labels.test))
    print(f"| {name} | {seed} | {minutes} min | {size} | lr {best} {tried or ''} | {found:.4g} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
