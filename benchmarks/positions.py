"""Do resized positions give fine-tuning at a larger size a better start than fresh ones?

Scores and fine-tunes each MODEL twice at that size, the same but for its position or bias tables.
"""

import argparse
import json
import tempfile
from pathlib import Path

import torch

import sslvit
from sslvit.interchange import timm_folder
from sslvit.interchange.load import load_backbone


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", metavar="MODEL")
    parser.add_argument("--train", required=True)
    parser.add_argument("--val", required=True)
    parser.add_argument("--image-size", type=int, default=48)
    parser.add_argument("--steps", type=int, default=100)
    args = parser.parse_args()

    lines = []
    for model in args.models:
        backbone = load_backbone(model, image_size=(args.image_size,) * 2)
        for positions in ("resized", "fresh"):
            if positions == "fresh":
                torch.manual_seed(0)
                for name, table in backbone.named_parameters():
                    if name.endswith(("pos_embed", "bias_table")):
                        torch.nn.init.normal_(table, std=0.02)
            with tempfile.TemporaryDirectory() as scratch:
                timm_folder.write(backbone, Path(scratch) / "start")
                start = sslvit.score_knn(f"{scratch}/start", args.train, args.val)["top1"]
                settings = {
                    "backbone.weights": f"{scratch}/start",
                    "backbone.image_size": args.image_size,
                    "data.train": args.train,
                    "data.val": args.val,
                    "output_dir": f"{scratch}/run",
                    "optim.name": "adamw",
                    "optim.lr": 2e-3,
                    "optim.lr_batch_size": 128,
                    "train.batch_size": 32,
                    "train.steps": args.steps,
                    "train.validate_every": args.steps,
                }
                recipe = f"cifar/finetune_{backbone.family.lower()}"
                run = sslvit.train(recipe, [f"{key}={value}" for key, value in settings.items()])
                score = json.loads((run / "val.json").read_text())
                logged = (run / "metrics.jsonl").read_text().splitlines()
            loss = sum(json.loads(line)["loss"] for line in logged) / len(logged)
            tuned = f"mean loss {loss:.3f}, top-1 {score['top1']:.1f}%"
            lines.append(f"{model}, {positions}: k-NN {start:.1f}% at the start, then {tuned}")
    print(*lines, sep="\n")


if __name__ == "__main__":
    main()
