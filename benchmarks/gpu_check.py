"""What `launch/gpu.sh` runs: the most important answers first, each part on its own.

Flags that it does not know go to the speed parts: see `speed.py --help`.
"""

import argparse
import json
import os
import platform
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

import psutil

from sslvit.runtime import cards

ROOT = Path(__file__).resolve().parent.parent
SECONDS = 460  # for a part; with stopping it, under eight minutes
_GRACE = 15  # seconds between asking a part to stop and killing it
_LOG_EVERY, _ENOUGH_LINES = 10, 8
_SHOWN_LINES = 40
_PACKAGES = ("torch", "torchvision", "triton", "accelerate", "timm", "transformers", "lightly")
_SPEED = {
    "speed-mae": ["mae"],
    "speed-dino": ["dino"],
    "speed-simmim": ["simmim"],
    "speed-crossmae": ["crossmae"],
    "speed-rest": ["mae-32px", "mae-loader", "mae-loader-12mp", "dino-loader", "knn"],
}


@dataclass(frozen=True)
class Part:
    command: list[object]  # Python's arguments
    enough: Callable[[], bool] = lambda: False  # for one that would go on for days
    finding: Callable[[], str] = str


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder of a few hundred JPEG photos")
    parser.add_argument("--parts", nargs="+", choices=list(parts(ROOT, ROOT, [])))
    parser.add_argument("--only", nargs="+", default=[], help="contests, as one speed part")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-check"), help="for the logs")
    args, speed_flags = parser.parse_known_args()
    if not args.photos.is_dir():
        parser.error(f"{args.photos} is not a folder.")

    photos = args.photos.resolve()
    with tempfile.TemporaryDirectory() as scratch:
        private = {scratch: "SCRATCH", photos: "PHOTOS", sys.prefix: "PYTHON", ROOT: "."}
        summary = Summary(args.out, private | {Path.home(): "~"})
        summary.add(machine())
        chosen = parts(photos, Path(scratch), speed_flags, args.only)
        chosen = {name: chosen[name] for name in args.parts or chosen}
        ready = ["-c", _READY, photos, Path(scratch, "photos")]
        passed = run_all({"card": Part(ready)}, summary) and run_all(chosen, summary)
    print(f"\nThe summary is {summary.path}, with each part's whole output beside it.")
    sys.exit(0 if passed else 1)


_READY = """
import pathlib, sys, torch
from sslvit import InputError
from sslvit.data.packing.pack import pack
from sslvit.runtime import hardware
try:
    hardware.check_cards()
    if not torch.cuda.is_available():
        sys.exit("PyTorch sees no CUDA GPU.")
    print(f"Packed {pack(*map(pathlib.Path, sys.argv[1:])).samples} photos.")
except InputError as error:
    sys.exit(error)
"""


def parts(
    photos: Path, scratch: Path, speed_flags: list[str], only: list[str] | None = None
) -> dict[str, Part]:
    data = f"data.train={scratch / 'photos'}"
    contests = {"speed": only} if only else _SPEED
    speed = {
        name: Part(["benchmarks/speed.py", photos, "--rounds", 3, *speed_flags, "--only", *names])
        for name, names in contests.items()
    }
    first_speed = dict(list(speed.items())[:2])
    dry_run = ["--config", "mae_vit_b", "--dry-run", data, f"output_dir={scratch / 'dry'}"]
    return {
        "main": _training("mae_vit_b", data, scratch, target=6000),
        "main-dino": _training("dino_vit_s", data, scratch, target=1800),
        "tests": Part(["-m", "pytest", "tests/test_cuda.py", "-q", "--tb=line", *_side_by_side()]),
        **first_speed,
        "profile": Part(["benchmarks/step_profile.py", scratch / "photos"]),
        "fit": Part(["benchmarks/gpu_fit.py", photos, scratch / "fit", "classes"]),
        "segment": Part(["benchmarks/gpu_fit.py", photos, scratch / "segment", "masks"]),
        "dry-run": Part(["-m", "sslvit", "pretrain", *dry_run]),
        **speed,
    }


def _side_by_side() -> list[object]:
    return ["-n", min(max((os.cpu_count() or 1) // 2, 1), 6)] if find_spec("xdist") else []


def _training(recipe: str, data: str, scratch: Path, target: int) -> Part:
    """The README's command on one GPU, as long as the paper's run, stopped once it is steady."""
    log = scratch / recipe / "metrics.jsonl"

    def lines() -> list[dict]:
        whole = log.read_text().split("\n")[:-1] if log.exists() else []
        return [json.loads(line) for line in whole]

    def finding() -> str:
        steady = lines()[1:_ENOUGH_LINES]  # the first includes compiling
        if not steady:
            return "Too few steps were logged to tell its speed."
        speed, waiting = (
            statistics.median(line[key] for line in steady)
            for key in ("images_per_second", "data_wait")
        )
        return (
            f"{speed:,.0f} images/s, waiting for data {waiting:.1%} of the time. "
            f"The targets on an H100 are {target:,} and under 5%."
        )

    launcher = ["-m", "accelerate.commands.launch", "--num_processes", 1, "-m", "sslvit.pretrain"]
    settings = [f"output_dir={log.parent}", "train.steps=250000", f"train.log_every={_LOG_EVERY}"]
    command = [*launcher, "--config", f"configs/{recipe}.yaml", data, *settings]
    return Part(command, lambda: len(lines()) >= _ENOUGH_LINES, finding)


class Summary:
    """Written again after each part, so that a machine that goes away leaves what it found."""

    def __init__(self, folder: Path, private: dict) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.path, self.private, self.text = folder / "summary.md", private, "# sslvit on a GPU\n"

    def add(self, section: str) -> None:
        for path in sorted(self.private, key=lambda path: -len(str(path))):
            if len(Path(path).parts) > 1:
                section = section.replace(str(path), self.private[path])
        self.text += f"\n{section}\n"
        self.path.write_text(self.text, encoding="utf-8")
        print(f"\n{section}", flush=True)


def machine() -> str:
    versions = [f"Python {platform.python_version()}"]
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions.append(f"{name} {metadata.version(name)}")
    found = [f"{card.name}, driver {card.driver}" for card in cards.installed()]
    memory = f"{psutil.virtual_memory().total / 2**30:.0f} GiB"
    if Path("/dev/shm").is_dir():
        memory += f", of which /dev/shm may take {shutil.disk_usage('/dev/shm').total / 2**30:.1f}"
    host = f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores, {memory}"
    return "\n".join(f"- {line}" for line in (*found, host, ", ".join(versions)))


def run_all(chosen: dict[str, Part], summary: Summary, seconds: float = SECONDS) -> bool:
    outcomes = []
    for name, part in chosen.items():
        print(f"\nRunning {name} ...", flush=True)
        log, began = summary.path.with_name(f"{name}.log"), time.monotonic()
        outcomes.append(_run(part, log, began + seconds))
        tail = "\n".join(log.read_text(errors="replace").strip().splitlines()[-_SHOWN_LINES:])
        title = f"## {name}: {outcomes[-1]} after {time.monotonic() - began:.0f} s"
        summary.add("\n\n".join(filter(None, [title, part.finding(), f"```\n{tail}\n```"])))
    return set(outcomes) == {"passed"}


def _run(part: Part, log: Path, deadline: float) -> str:
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    with log.open("wb") as output:
        command = [sys.executable, *map(str, part.command)]
        process = psutil.Popen(command, cwd=ROOT, env=environment, stdout=output, stderr=output)
    try:
        while process.poll() is None:
            if part.enough():
                return "passed"
            if time.monotonic() > deadline:
                return "RAN OUT OF TIME"
            time.sleep(0.2)
        return "FAILED" if process.returncode else "passed"
    finally:
        _stop(process)


def _stop(process: psutil.Popen) -> None:
    """With all that it started, so that the next part finds the card empty."""
    with suppress(psutil.NoSuchProcess):
        family = [process, *process.children(recursive=True)]
        process.terminate()
        for survivor in psutil.wait_procs(family, _GRACE)[1]:
            with suppress(psutil.NoSuchProcess):
                survivor.kill()


if __name__ == "__main__":
    main()
