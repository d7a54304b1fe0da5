"""Measures the small recipes on CIFAR-10. A finished run is not trained again."""

import argparse
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

import sslvit
from sslvit.data.images.decoder import Decoder
from sslvit.data.sources.opening import open_data
from sslvit.evaluation import labels, linear_probe, predictions, weighted_knn
from sslvit.evaluation.examples import Examples, examples_of
from sslvit.features.embedding import thumbnails
from sslvit.features.extraction import Extractor
from sslvit.interchange.load import load_backbone
from sslvit.run.assembly import build_objective
from sslvit.run.config import load_config
from sslvit.runtime import distributed, hardware
from sslvit.runtime.run_folder import RunFolder, read_log

RECIPES = ["infonce_vit", "lejepa_vit", "dinov2_vit", "dino_vit", "dino_swin", "mae_vit"]
RECIPES += ["simmim_vit", "simmim_swin"]
FINE_TUNED = ["mae_vit", "simmim_vit", "dino_swin", "simmim_swin"]
FEW_LABELS = ["data.label_fraction=0.1", "train.epochs=12"]
RATES = 1e-3, 3e-3, 1e-2, 3e-2


@dataclass
class Study:
    train: str
    test: str
    out: Path
    overrides: list[str]
    rates: Sequence[float] = RATES

    def __post_init__(self) -> None:
        world = distributed.start()
        precision = hardware.choose_precision("auto", world.device)
        self.extractor = Extractor(world, precision)
        self.known, self.unseen = labels.match(open_data(self.train), open_data(self.test))

    def frozen(self, recipe: str) -> Iterator[str]:
        run = self.run(recipe, recipe)
        untrained = build_objective(load_config(RunFolder(run).config)).encoder()
        for title, backbone in (("trained", load_backbone(run)), ("untrained", untrained)):
            train, test = (
                examples_of(backbone, part, self.extractor, with_mean=True)
                for part in (self.known, self.unseen)
            )
            yield f"{title} {self.scores(train, test, linear_probe.poolings_of(backbone, train))}"
        yield f"{minutes(run):.1f} minutes"

    def pixels(self) -> Iterator[str]:
        moments = torch.tensor([IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD])
        mean, std = 255 * moments.repeat_interleave(32 * 32, dim=1)
        train, test = (
            Examples(part, (thumbnails(part.source, Decoder(), 32, self.extractor)[0] - mean) / std)
            for part in (self.known, self.unseen)
        )
        yield self.scores(train, test, {"pixels": slice(None)})

    def scores(self, train: Examples, test: Examples, heads: linear_probe.Poolings) -> str:
        """Those of `sslvit knn` and `sslvit probe`, from one pass over the images."""
        first = next(iter(heads.values()))
        voted = self.knn(train.features[:, first], test.features[:, first])
        (fitted,) = linear_probe.fit(train, heads, self.extractor.world.device).predict(test)
        return f"k-NN {voted:.1f}, probe {self.unseen.score(fitted).figures['top1']:.1f}"

    def knn(self, train: torch.Tensor, test: torch.Tensor) -> float:
        known, k = self.known, weighted_knn.DEFAULT_KS[:1]
        world = self.extractor.world
        (voted,) = weighted_knn.vote(train, known.labels, test, k, known.task, world)
        return self.unseen.score(voted).figures["top1"]

    def few_labels(self, recipe: str, pretrained: bool) -> Iterator[str]:
        """The rate is chosen on the tenth of train whose labels would be used last."""
        others = np.setdiff1d(
            np.arange(len(self.known.labels)),
            self.known.stratified_samples(labels.LabelBudget(0.9)),
        )
        held_out, tried = self.known.subset(others), []
        for rate in self.rates:
            run = self.fine_tune(
                recipe, pretrained, f"few_{rate:g}", *FEW_LABELS, f"optim.lr={rate}"
            )
            tried.append((self.top1(run, held_out), run))
            yield f"held out {tried[-1][0]:.1f} at a rate of {rate:g}"
        _, best = max(tried)
        yield f"test {self.top1(best, self.unseen):.1f}, {minutes(best):.1f} minutes"

    def all_labels(self, recipe: str, pretrained: bool) -> Iterator[str]:
        run = self.fine_tune(recipe, pretrained, "all")
        yield f"test {self.top1(run, self.unseen):.1f}, {minutes(run):.1f} minutes"

    def fine_tune(self, recipe: str, pretrained: bool, name: str, *more: str) -> Path:
        """The recipe's weights, or from scratch a network of their shape."""
        tuning = f"finetune_{recipe.partition('_')[2]}"
        if pretrained:
            weights = f"backbone.weights={self.run(recipe, recipe)}"
            return self.run(f"{recipe}_{name}", tuning, weights, *more)
        shape = load_config(f"cifar/{recipe}").backbone
        keys = [f"backbone.{key}={getattr(shape, key)}" for key in ("width", "depth", "heads")]
        return self.run(f"scratch_{recipe}_{name}", tuning, *keys, *more)

    def run(self, name: str, recipe: str, *more: str) -> Path:
        places = [f"data.train={self.train}", f"output_dir={self.out / name}"]
        return sslvit.train(f"cifar/{recipe}", [*places, *more, *self.overrides])

    def top1(self, run: Path, data: labels.Labelled) -> float:
        backbone = load_backbone(run)
        return predictions.score(backbone, backbone.logits, data, self.extractor).figures["top1"]


def minutes(run: Path) -> float:
    """Spent in training steps, without the checks and checkpoints between them."""
    folder = RunFolder(run)
    lines, batch_size = read_log(folder.metrics), load_config(folder.config).train.batch_size
    images = batch_size * np.diff([0, *(line["step"] for line in lines)])
    return (images / [line["images_per_second"] for line in lines]).sum() / 60


def main() -> None:
    rows = {recipe: partial(Study.frozen, recipe=recipe) for recipe in RECIPES}
    rows["pixels"] = partial(Study.pixels)
    for start, pretrained in (("pretrained", True), ("scratch", False)):
        rows[f"all_{start}"] = partial(Study.all_labels, recipe="mae_vit", pretrained=pretrained)
        for recipe in FINE_TUNED:
            measure = partial(Study.few_labels, recipe=recipe, pretrained=pretrained)
            rows[f"few_{recipe}_{start}"] = measure

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train")
    parser.add_argument("test")
    parser.add_argument("--only", nargs="+", choices=list(rows), default=list(rows))
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="for every run")
    parser.add_argument("--rates", nargs="+", type=float, default=RATES, help="of fine-tuning")
    parser.add_argument("--out", type=Path, default=Path("runs/results"))
    args = parser.parse_args()

    study = Study(args.train, args.test, args.out, args.set, args.rates)
    results = [f"{name}: {'; '.join(rows[name](study))}" for name in args.only]
    print("", *results, sep="\n")


if __name__ == "__main__":
    main()
