"""Plots linear probe accuracy against minutes of pretraining, for transformers' MAE and for ours.

Both train the backbone of recipes/mae.yaml on CIFAR-10, and `sslvit probe` scores both. Each point
is a whole run, with its own schedule. A point that was measured is not measured again.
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
from pathlib import Path
from typing import Any

import peers
import torch
from matplotlib.figure import Figure
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch.utils.data import DataLoader
from work import DEVICE, Task, allocator_of

import sslvit
from sslvit.backbones.layers.positions import sincos_table
from sslvit.objectives.mae import init_linears
from sslvit.run.config import load_config
from sslvit.runtime import hardware

PLAIN, FAST = Path(__file__).parent / "recipes" / "mae.yaml", "cifar/fast_mae_vit"
PEER, OURS = "transformers, plain MAE", f"sslvit, {FAST}"
Point = dict[str, float]  # epochs, minutes and probe


def peer(train: Path, epochs: float, out: Path) -> None:
    import transformers

    recipe, precision = load_config(PLAIN), hardware.choose_precision("auto", DEVICE)
    optim, size, workers = recipe.optim, recipe.train.batch_size, hardware.default_workers(DEVICE)
    torch.manual_seed(0)
    attention = "eager" if (DEVICE.type, precision) == ("cpu", "bf16") else "sdpa"  # its faster one
    model = peers.mae_model(attention, **peers.MAE_SMALL)
    start_as_published(model)
    photos = peers.Photos(Task(train, size, precision, workers, 0), peers.mae_view(32))
    steps = math.ceil(epochs * len(photos) / size)
    sampler = torch.utils.data.RandomSampler(photos, num_samples=steps * size)

    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [p for p in trained if p.ndim > 1], "weight_decay": optim.weight_decay},
        {"params": [p for p in trained if p.ndim == 1], "weight_decay": 0.0},
    ]
    adamw = torch.optim.AdamW(groups, optim.lr, tuple(optim.betas), fused=True)
    schedule = transformers.get_cosine_schedule_with_warmup(adamw, optim.warmup * steps, steps)
    for step, images in enumerate(DataLoader(photos, size, sampler=sampler, num_workers=workers)):
        with hardware.autocast(DEVICE, precision):
            loss = model(pixel_values=images.to(DEVICE)).loss
        loss.backward()
        adamw.step()
        adamw.zero_grad()
        schedule.step()
        if (steps - 1 - step) % 100 == 0:
            print(f"The peer's step {step + 1:,}/{steps:,}: loss {loss.item():.3f}", flush=True)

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


def ours(train: Path, epochs: float, out: Path) -> None:
    """With its checks and its report, as a user would run it."""
    sslvit.train(FAST, [f"data.train={train}", f"train.epochs={epochs}", f"output_dir={out}"])


def minutes_of(side: Callable[..., None], *arguments: object) -> float:
    """In a process of its own, whose start counts too."""
    os.environ.update(allocator_of(side.__name__))
    began = time.perf_counter()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        process.submit(side, *arguments).result()
    return (time.perf_counter() - began) / 60


def measure(side: Callable[..., None], epochs: float, args: argparse.Namespace) -> Point:
    model = args.out / f"{side.__name__}_{epochs:g}"
    record = args.out / f"{model.name}.json"
    if not record.exists():
        shutil.rmtree(model, ignore_errors=True)  # a resumed run would seem faster
        minutes = minutes_of(side, args.train, epochs, model)
        record.write_text(json.dumps({"epochs": epochs, "minutes": minutes}))
    point = json.loads(record.read_text())
    if "probe" not in point:
        point["probe"] = sslvit.score_probe(model, args.train, args.test)["score"]
        record.write_text(json.dumps(point))
    return point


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
    parser.add_argument("train", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("--peer-epochs", nargs="+", type=float, default=[2, 10])
    parser.add_argument("--epochs", nargs="*", type=float, default=[1.5, 4])
    parser.add_argument("--out", type=Path, default=Path("runs/time_to_accuracy"))
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)

    curves = {
        PEER: [measure(peer, epochs, args) for epochs in sorted(args.peer_epochs)],
        OURS: [measure(ours, epochs, args) for epochs in sorted(args.epochs)],
    }
    plot(curves, args.out / "time-to-accuracy.png")
    for name, points in curves.items():
        for point in points:
            print(name, "{epochs:g} epochs: {probe:.1f}% in {minutes:.1f} minutes".format(**point))


if __name__ == "__main__":
    main()
