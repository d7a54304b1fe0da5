"""Time and memory of `search`, `select` and `audit` on very many images whose features are cached.

    python benchmarks/curation_scale.py CIFAR10_TRAIN FOLDER [--images 1000000]

The images are blends of two from CIFAR-10, in ten classes. The model has one random block of width
384, so that filling the cache takes minutes. FOLDER keeps both, and the reports, for the next run.
"""

import argparse
import io
import multiprocessing
import resource
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import timm
import torch
import webdataset
from PIL import Image
from timm.models._hub import save_for_hf

import sslvit
from sslvit.api.opening import start_ranks
from sslvit.data.sources.opening import open_data
from sslvit.features import duplicates, neighbours
from sslvit.runtime.console import quiet

VIT = {"img_size": 32, "patch_size": 16, "depth": 1, "mlp_ratio": 1, "num_classes": 0}
WIDTH, EACH_SHARD = 384, 10_000


def write_inputs(cifar: Path, folder: Path, images: int) -> None:
    files, rng = sorted(cifar.glob("*/*.jpg")), np.random.default_rng(0)
    originals = [Image.open(file).convert("RGB") for file in files]
    (folder / "tars").mkdir(parents=True)
    with webdataset.ShardWriter(str(folder / "tars/%03d.tar"), EACH_SHARD, verbose=0) as tars:
        for i, (one, other) in enumerate(rng.integers(len(files), size=(images, 2)).tolist()):
            stream = io.BytesIO()
            Image.blend(originals[one], originals[other], 0.4).save(stream, "jpeg", quality=90)
            tars.write({"__key__": f"{files[one].parent.name}/{i}", "jpg": stream.getvalue()})
    originals[0].save(folder / "query.png")
    torch.manual_seed(0)
    model = timm.create_model("vit_small_patch16_224", **VIT)
    save_for_hf(model, folder / "model", model_args=VIT, safe_serialization=True)


def filling_the_cache(folder: Path) -> None:
    search(folder)
    with start_ranks("auto", None) as extractor:
        duplicates.thumbnails(open_data(folder / "tars"), extractor)


def search(folder: Path) -> None:
    sslvit.search(folder / "tars", folder / "query.png", model=folder / "model")


def select(folder: Path) -> None:
    sslvit.select(folder / "tars", 1000, model=folder / "model", out=folder / "select")


def audit(folder: Path) -> None:
    sslvit.audit(folder / "tars", model=folder / "model", out=folder / "audit")


def one_query(images: int) -> float:
    """Return the seconds of a search among features that are in memory."""
    bank, started = torch.randn(images, WIDTH), time.perf_counter()
    neighbours.nearest(bank[:1], bank, 10, bank.device, quiet=True)
    return time.perf_counter() - started


def measure(work: Callable[[Path], None], folder: Path) -> str:
    started = time.perf_counter()
    with quiet():
        work(folder)
    gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    return f"{work.__name__:18} {time.perf_counter() - started:7.1f} s {gigabytes:5.1f} GB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cifar", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--images", type=int, default=1_000_000)
    args = parser.parse_args()
    if not (args.folder / "model").exists():
        write_inputs(args.cifar, args.folder, args.images)
    for work in (filling_the_cache, search, select, audit):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            print(process.submit(measure, work, args.folder).result(), flush=True)
    print(f"{'one query':18} {one_query(args.images):7.2f} s")


if __name__ == "__main__":
    main()
