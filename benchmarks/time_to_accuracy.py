"""Plots linear probe accuracy against minutes of pretraining, for transformers' MAE and for ours.

Both train the backbone of recipes/mae.yaml on CIFAR-10, and `sslvit probe` scores both. The peer is
first tuned on training images, and that time is not counted. Each point is a whole run, with its
own schedule. A point that was measured is not measured again.
"""

import argparse
import json
import math
import multiprocessing
import os
import shutil
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import astuple, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import peers
import torch
from matplotlib.figure import Figure
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch.utils.data import DataLoader, RandomSampler
from work import DEVICE, Task, allocator_of, warm_cosine

import sslvit
from sslvit.backbones.layers.positions import sincos_table
from sslvit.objectives.mae import init_linears
from sslvit.runtime import hardware

FAST = "cifar/fast_mae_vit"
PEER, OURS = "transformers' MAE, tuned", f"sslvit, {FAST}"
Point = dict[str, float]  # minutes and probe


@dataclass(frozen=True)
class Settings:
    """The peer's. They start from what our own recipe's ten trials found."""

    batch_size: int = 128
    lr: float = 1.5e-3  # at a batch of 256, and by the root of any other
    least_area: float = 0.5
    mask_ratio: float = 0.75
    decoder_width: int = 64
    decoder_depth: int = 2


# Each is tried on top of those that gained.
CHANGES = [{"batch_size": 64}, {"lr": 7.5e-4}, {"decoder_width": 128}, {"batch_size": 32}]


def peer(settings: Settings, train: Path, minutes: float, out: Path) -> None:
    import transformers

    precision, workers = hardware.choose_precision("auto", DEVICE), hardware.default_workers(DEVICE)
    torch.manual_seed(0)
    attention = "eager" if (DEVICE.type, precision) == ("cpu", "bf16") else "sdpa"  # its faster one
    shape = peers.MAE_SMALL | {
        "mask_ratio": settings.mask_ratio,
        "decoder_hidden_size": settings.decoder_width,
        "decoder_intermediate_size": 4 * settings.decoder_width,
        "decoder_num_attention_heads": settings.decoder_width // 32,
        "decoder_num_hidden_layers": settings.decoder_depth,
    }
    model, size = peers.mae_model(attention, **shape), settings.batch_size
    start_as_published(model)
    view = peers.mae_view(32, settings.least_area)
    photos = peers.Photos(Task(train, size, precision, workers, 0), view)
    sampler = RandomSampler(photos, num_samples=10**9)
    batches = iter(DataLoader(photos, size, sampler=sampler, num_workers=workers))

    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [p for p in trained if p.ndim > 1], "weight_decay": 0.05},
        {"params": [p for p in trained if p.ndim == 1], "weight_decay": 0.0},
    ]
    adamw = torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)
    for share in warm_cosine(60 * minutes):
        for group in adamw.param_groups:
            group["lr"] = share * settings.lr * math.sqrt(size / 256)
        with hardware.autocast(DEVICE, precision):
            loss = model(pixel_values=next(batches).to(DEVICE)).loss
        loss.backward()
        adamw.step()
        adamw.zero_grad()

    model.save_pretrained(out)
    moments = {"image_mean": IMAGENET_DEFAULT_MEAN, "image_std": IMAGENET_DEFAULT_STD}
    transformers.ViTImageProcessor(size=32, **moments).save_pretrained(out)


@torch.no_grad()
def start_as_published(model: Any) -> None:
    """transformers 5.27 leaves a new MAE's frozen position embeddings at zero. It cannot learn."""
    embeddings, decoder = model.vit.embeddings, model.decoder
    for table in (embeddings.position_embeddings, decoder.decoder_pos_embed):
        table[0, 1:] = sincos_table((8, 8), table.shape[2])
    for token in (embeddings.cls_token, decoder.mask_token):
        token.normal_(std=0.02)
    torch.nn.init.xavier_uniform_(embeddings.patch_embeddings.projection.weight.flatten(1))
    init_linears(model)


def ours(train: Path, minutes: float, out: Path) -> None:
    """With its checks and its report, as a user would run it."""
    sslvit.train(FAST, [f"data.train={train}", f"train.minutes={minutes}", f"output_dir={out}"])


def measure(
    name: str, side: Callable[..., None], minutes: float, scored: Path, args: argparse.Namespace
) -> Point:
    """Train in a process of its own, whose start counts too, and probe on the `scored` images."""
    model = args.out / f"{name}_{minutes:g}"
    record = args.out / f"{model.name}.json"
    if not record.exists():
        shutil.rmtree(model, ignore_errors=True)  # a resumed run would seem faster
        os.environ.update(allocator_of(name))
        began = time.perf_counter()
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            process.submit(side, args.train, minutes, model).result()
        record.write_text(json.dumps({"minutes": (time.perf_counter() - began) / 60}))
    point = json.loads(record.read_text())
    if "probe" not in point:
        point["probe"] = sslvit.score_probe(model, args.labelled, scored, keep_leaks=True)["score"]
        record.write_text(json.dumps(point))
    print(name, "{probe:.1f}% in {minutes:.1f} minutes".format(**point), flush=True)
    return point


def tune(args: argparse.Namespace) -> Settings:
    def probe(settings: Settings) -> float:
        name = "-".join(["peer", *map(str, astuple(settings))])
        return measure(name, partial(peer, settings), args.trial, args.tuning, args)["probe"]

    best = Settings()
    for change in CHANGES:
        best = max(best, replace(best, **change), key=probe)
    return best


def plot(curves: dict[str, list[Point]], path: Path) -> None:
    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.subplots()
    for name, points in curves.items():
        minutes, scores = ([point[key] for point in points] for key in ("minutes", "probe"))
        axes.plot(minutes, scores, marker="o", label=name)
    axes.axhline(max(point["probe"] for point in curves[PEER]), color="grey", linestyle=":")
    axes.set(xlabel="Minutes of pretraining", ylabel="Linear probe on CIFAR-10, %", xlim=0)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path, help="all training images, packed")
    parser.add_argument("labelled", type=Path, help="those of them that a probe learns from")
    parser.add_argument("tuning", type=Path, help="others of them, which score the peer's trials")
    parser.add_argument("test", type=Path)
    parser.add_argument("--trial", type=float, default=5, help="minutes")
    parser.add_argument("--peer-minutes", nargs="+", type=float, default=[18])
    parser.add_argument("--minutes", nargs="*", type=float, default=[6])
    parser.add_argument("--out", type=Path, default=Path("runs/time_to_accuracy"))
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)

    print(best := tune(args))
    sides = {
        PEER: ("peer", partial(peer, best), args.peer_minutes),
        OURS: ("ours", ours, args.minutes),
    }
    curves = {
        label: [measure(name, side, minutes, args.test, args) for minutes in sorted(budgets)]
        for label, (name, side, budgets) in sides.items()
    }
    plot(curves, args.out / "time-to-accuracy.png")


if __name__ == "__main__":
    main()
