"""Times a long job of embedding photos, start-up included, beside transformers.

Each side is a new process with no cached features. They run in turns of seconds, so that a
slow spell of the machine falls on both.
"""

import argparse
import itertools
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
from work import allocator_of

MODEL = "facebook/dinov2-small"
_TURN = 5  # seconds
_PEER = """
import pathlib, sys, numpy, peers
numpy.savez(sys.argv[3], features=peers.features(sys.argv[1], pathlib.Path(sys.argv[2])))
"""


def repeat(photos: Path, count: int, out: Path) -> None:
    files = sorted(shutil.copytree(photos, out.with_name("originals")).iterdir())
    out.mkdir()
    for i, file in zip(range(count), itertools.cycle(files)):
        (out / f"{i:08}{file.suffix}").hardlink_to(file)


def seconds_in_turns(commands: dict[str, list], scratch: Path) -> dict[str, float]:
    env = os.environ | {"SSLVIT_CACHE": str(scratch), "PYTHONPATH": str(Path(__file__).parent)}
    seconds, running = dict.fromkeys(commands, 0.0), dict[str, psutil.Popen]()
    turns = list(commands)
    while turns:
        who, began = turns.pop(0), time.perf_counter()
        if who not in running:
            running[who] = psutil.Popen(commands[who], env=env | allocator_of(who))
        _tell(running[who], "resume")
        try:
            if status := running[who].wait(_TURN):
                raise subprocess.CalledProcessError(status, commands[who])
        except psutil.TimeoutExpired:
            _tell(running[who], "suspend")
            turns.append(who)
        seconds[who] += time.perf_counter() - began
    return seconds


def _tell(process: psutil.Process, order: str) -> None:
    for each in (process, *process.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            getattr(each, order)()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder of a few hundred JPEG photos")
    parser.add_argument("count", type=int, help="how many images the job has: they are repeated")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        repeat(args.photos, args.count, scratch / "job")
        starts = {"peer": ["-c", _PEER], "sslvit": ["-m", "sslvit", "embed"]}
        commands = {
            who: [sys.executable, *start, MODEL, scratch / "job", scratch / f"{who}.npz"]
            for who, start in starts.items()
        }
        seconds = seconds_in_turns(commands, scratch)
        theirs, ours = (np.load(scratch / f"{who}.npz")["features"] for who in starts)
    for who, its in seconds.items():
        print(f"{who}: {its:.0f} s, {args.count / its:.1f} images/s, {seconds['peer'] / its:.2f}")
    cosines = (theirs * ours).sum(1) / np.linalg.norm(theirs, axis=1) / np.linalg.norm(ours, axis=1)
    print(f"The least cosine between their features is {cosines.min():.4f}.")


if __name__ == "__main__":
    main()
