"""Time and memory of `pack` and of the stream as the data grows, and of planning a huge epoch.

Each measurement is a process of its own. Memory is its peak above what the imports took.
"""

import argparse
import io
import multiprocessing
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

from sslvit.data.loading.batches import Split, TrainingBatches
from sslvit.data.loading.order import Order
from sslvit.data.packing.pack import pack
from sslvit.data.sources.opening import open_data


def write_images(folder: Path, count: int) -> None:
    """Tiny, so that what is timed is the bookkeeping; and all different."""
    stream = io.BytesIO()
    Image.linear_gradient("L").resize((8, 8)).save(stream, "bmp")
    for name in range(100):
        (folder / str(name)).mkdir(parents=True)
    for i in range(count):
        (folder / str(i % 100) / f"{i}.bmp").write_bytes(stream.getvalue()[:-4] + i.to_bytes(4))


def packing(scratch: Path) -> None:
    pack(scratch / "images", scratch / "packed")


def streaming(scratch: Path) -> None:
    source = open_data(scratch / "packed")
    order = Order(source.shard_sizes, seed=0, lanes=128)
    batches = TrainingBatches(source, lambda _: {}, order, Split(1000))
    for step in range(len(source) // 1000):
        batches[step]


def planning(_: Path) -> None:
    """What a resumed run does before its first read: here, midway through its 300th epoch."""
    order = Order(np.full(20_000, 5000).tolist(), seed=0, lanes=128)
    order.samples_at(order.batch(299_500 * 10**5 // 4096, 4096))


def measure(work: Callable[[Path], None], scratch: Path) -> str:
    before, started = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    work(scratch)
    megabytes = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024
    return f"{work.__name__:10} {time.perf_counter() - started:8.2f} s {megabytes:6.0f} MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, nargs="+", default=[60_000, 600_000])
    lines = []

    def alone(work: Callable[[Path], None], scratch: Path, count: int) -> None:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            lines.append(f"{count:>11,} images  {process.submit(measure, work, scratch).result()}")

    for count in parser.parse_args().images:
        with tempfile.TemporaryDirectory() as scratch:
            write_images(Path(scratch) / "images", count)
            for work in (packing, streaming):
                alone(work, Path(scratch), count)
    alone(planning, Path(), 10**8)
    print(*lines, sep="\n")


if __name__ == "__main__":
    main()
