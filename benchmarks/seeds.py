"""How far the seed, and the precision of attention, move the plain MAE's k-NN on CIFAR-10."""

import argparse
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import torch
from results import Study
from torch import Tensor

import sslvit
from sslvit.backbones.layers import block
from sslvit.evaluation.examples import examples_of
from sslvit.interchange.load import load_backbone

RECIPE = Path(__file__).parent / "recipes" / "mae.yaml"


def weights_in_fp32(q: Tensor, k: Tensor) -> Tensor:
    with torch.autocast(q.device.type, enabled=False):
        return (q.float() * q.shape[-1] ** -0.5 @ k.float().contiguous().mT).softmax(dim=-1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train")
    parser.add_argument("test")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--attention", choices=["bf16", "fp32"], default="bf16")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="for every run")
    parser.add_argument("--out", type=Path, default=Path("runs/seeds"))
    args = parser.parse_args()

    study = Study(args.train, args.test, args.out, args.set)
    for seed in args.seeds:
        places = [f"data.train={args.train}", f"output_dir={args.out}/{args.attention}_{seed}"]
        exact = mock.patch.object(block, "_weights", weights_in_fp32)
        with exact if args.attention == "fp32" else nullcontext():
            run = sslvit.train(RECIPE, [*places, f"seed={seed}", "train.precision=bf16", *args.set])
        backbone = load_backbone(run)
        train, test = (
            examples_of(backbone, part, study.extractor, with_mean=True).features.chunk(2, dim=1)
            for part in (study.known, study.unseen)
        )
        class_token, mean_patch = map(study.knn, train, test)
        print(f"{run.name}: class token {class_token:.1f}, mean patch {mean_patch:.1f}", flush=True)


if __name__ == "__main__":
    main()
