"""Times one MAE ViT-B training step, ours beside transformers', on this machine.

Forward, backward and AdamW on a batch that is already on the device. Each contender lives in a
process of its own, so none inherits another's allocator settings, and they take turns step by
step, so that a slow spell of the machine falls on all of them.
"""

import argparse
import itertools
import multiprocessing
import resource
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial

import torch

from sslvit import distributed, hardware, run
from sslvit.run_config import load_config
from sslvit.schedules import Step
from sslvit.training.trainer import Trainer

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
PEER = "transformers"
WARM_UP = 2
_step: Callable[[], object]  # in a contender's process


def ours(batch_size: int, precision: str, compiled: bool) -> Callable[[], object]:
    config = load_config(
        "mae_vit_b",
        [
            f"train.batch_size={batch_size}",
            f"train.micro_batch_size={batch_size}",
            f"train.precision={precision}",
            f"train.compile={compiled}",
        ],
    )
    objective = run.build_objective(config)
    trainer = Trainer(objective, distributed.start(), config.train, config.optim, 1000, config.seed)
    batch = {
        "images": torch.randint(256, (batch_size, 3, 224, 224), dtype=torch.uint8),
        "shuffle": torch.rand(batch_size, 196).argsort(dim=1),
        "labels": torch.zeros(batch_size),
        "unreadable": torch.zeros(batch_size, dtype=torch.bool),
    }
    batches = itertools.repeat({name: tensor.to(DEVICE) for name, tensor in batch.items()})
    return lambda: trainer.step(batches, Step(100, 1000))


def peer(batch_size: int, precision: str, compiled: bool) -> Callable[[], object]:
    from transformers import ViTMAEConfig, ViTMAEForPreTraining

    config = ViTMAEConfig(norm_pix_loss=True, attn_implementation="sdpa")
    model = ViTMAEForPreTraining(config).to(DEVICE).train()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    adamw = torch.optim.AdamW(trained, lr=2e-5, betas=(0.9, 0.95), weight_decay=0.05, fused=True)
    images = torch.randn(batch_size, 3, 224, 224, device=DEVICE)
    forward = torch.compile(model) if compiled else model

    def step() -> None:
        with hardware.autocast(DEVICE, precision):
            loss = forward(pixel_values=images).loss
        loss.backward()
        adamw.step()
        adamw.zero_grad()

    return step


CONTENDERS = {
    PEER: partial(peer, compiled=False),
    f"{PEER}-compiled": partial(peer, compiled=True),
    "sslvit": partial(ours, compiled=False),
    "sslvit-compiled": partial(ours, compiled=True),
}


def set_up(name: str, batch_size: int, precision: str) -> None:
    global _step
    _step = CONTENDERS[name](batch_size, precision)
    time_steps(WARM_UP)


def time_steps(steps: int) -> float:
    started = time.perf_counter()
    for _ in range(steps):
        _step()
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - started


def peak_gigabytes() -> float:
    if DEVICE.type == "cuda":
        return torch.cuda.max_memory_allocated() / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def main() -> None:
    on_gpu = DEVICE.type == "cuda"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch-size", type=int, default=128 if on_gpu else 32)
    parser.add_argument("--precision", choices=["auto", "fp32", "bf16"], default="auto")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument(
        "--beside-peer",
        nargs="+",
        choices=[name for name in CONTENDERS if name != PEER],
        default=["sslvit", "sslvit-compiled"],
    )
    args = parser.parse_args()
    precision = hardware.choose_precision(args.precision, DEVICE)
    steps = 20 if on_gpu else 1

    rates: dict[str, list[float]] = {name: [] for name in (PEER, *args.beside_peer)}
    with ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        process = {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in rates}
        for name in rates:
            process[name].submit(set_up, name, args.batch_size, precision).result()
        for _, name in itertools.product(range(args.rounds), rates):
            seconds = process[name].submit(time_steps, steps).result()
            rates[name].append(steps * args.batch_size / seconds)
        peaks = {name: process[name].submit(peak_gigabytes).result() for name in rates}

    machine = torch.cuda.get_device_name() if on_gpu else f"{torch.get_num_threads()} CPU threads"
    print(f"MAE ViT-B, batch {args.batch_size}, {precision}, {machine}, torch {torch.__version__}")
    print(f"{'':22} {'images/s (range)':>28} {'ratio (range)':>20} {'peak GB':>8}")
    for name, rate in rates.items():
        ratio = [mine / theirs for mine, theirs in zip(rate, rates[PEER], strict=True)]
        print(f"{name:22} {spread(rate):>28} {spread(ratio):>20} {peaks[name]:8.1f}")


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f}-{max(values):.2f})"


if __name__ == "__main__":
    main()
