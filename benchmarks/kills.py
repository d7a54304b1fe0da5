"""Kills a command at random moments, and checks that it leaves nothing and that a repeat finishes.

    python benchmarks/kills.py pack IMAGES
    python benchmarks/kills.py --kills 10 adapt IMAGES --labelled LABELLED --from TINY --minutes 1

The script names the output itself. SIGKILL, SIGTERM and SIGINT go in turn to the main process
alone. A file is stray if an undisturbed run leaves none like it in the output, the cache or TMPDIR,
or if it is new in /dev/shm. With PYTHONPATH=tests/spawning, workers are spawned.
"""

import argparse
import hashlib
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT)
SHARED_MEMORY = Path("/dev/shm")
ORPHAN_SECONDS = 5  # that other processes may outlive the main one
PATIENCE = 5  # times as long as the undisturbed run, before a command counts as hung


@dataclass(frozen=True)
class Reference:
    """What an undisturbed run takes and leaves."""

    seconds: float
    names: set[str]
    shards: str


class Trial:
    """A command with an output, a cache and a temporary folder of its own."""

    def __init__(self, words: list[str], folder: Path) -> None:
        self.folder, self.out, self.log = folder, folder / "outputs" / "out", folder / "log"
        self.is_pack = words[0] == "pack"
        self.words = [*words, *([] if self.is_pack else ["--out"]), str(self.out)]
        for name in ("outputs", "cache", "tmp"):
            (folder / name).mkdir()

    def start(self) -> subprocess.Popen[bytes]:
        places = {"SSLVIT_CACHE": str(self.folder / "cache"), "TMPDIR": str(self.folder / "tmp")}
        with self.log.open("ab") as log:
            return subprocess.Popen(
                [sys.executable, "-m", "sslvit", *self.words],
                env=os.environ | places,
                stdout=log,
                stderr=log,
                start_new_session=True,  # by which its orphans are known
            )

    def names(self) -> set[str]:
        """Returns the paths that it left, without the step numbers and hashes in them."""
        paths = (str(path.relative_to(self.folder)) for path in self.folder.rglob("*"))
        return {re.sub(r"[0-9a-f]{8,}|\d+", "#", path) for path in paths}

    def shards(self) -> str:
        """Returns a digest of any packed shards."""
        digest = hashlib.sha256()
        for tar in sorted(self.out.glob("*.tar")):
            digest.update(tar.read_bytes())
        return digest.hexdigest()


def members(session: int) -> list[psutil.Process]:
    found = []
    for process in psutil.process_iter():
        with suppress(OSError, psutil.Error):
            if os.getsid(process.pid) == session and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def ending(process: subprocess.Popen[bytes], seconds: float, statuses: set[int]) -> list[str]:
    """Waits for the command and all that it started, and returns what went wrong."""
    faults = []
    try:
        if process.wait(seconds) not in statuses:
            faults.append(f"status {process.returncode}")
    except subprocess.TimeoutExpired:
        faults.append("hung")
        process.kill()
        process.wait()
    deadline = time.monotonic() + ORPHAN_SECONDS
    while (orphans := members(process.pid)) and time.monotonic() < deadline:
        time.sleep(0.05)
    for orphan in orphans:
        with suppress(psutil.Error):
            orphan.kill()
    return faults + ([f"{len(orphans)} orphans"] if orphans else [])


def undisturbed(trial: Trial) -> Reference:
    began = time.monotonic()
    if trial.start().wait():
        sys.exit(f"The command fails even without a kill:\n{trial.log.read_text()}")
    return Reference(time.monotonic() - began, trial.names(), trial.shards())


def kill_and_repeat(
    trial: Trial, number: signal.Signals, moment: float, reference: Reference
) -> list[str] | None:
    """Returns what went wrong, or None if the command ended before that moment."""
    shared_before, patience = set(SHARED_MEMORY.glob("*")), PATIENCE * reference.seconds + 60
    process = trial.start()
    with suppress(subprocess.TimeoutExpired):
        return [f"status {status} before the signal"] if (status := process.wait(moment)) else None
    process.send_signal(number)
    faults = ending(process, patience, {0, -number, 128 + number})
    if not (trial.is_pack and trial.out.exists()):  # a pack that is whole is not replaced
        faults += [f"{fault} in the repeat" for fault in ending(trial.start(), patience, {0})]
    if trial.shards() != reference.shards:
        faults.append("other shards")
    if re.search("Traceback|Fatal Python error|leaked", trial.log.read_text(errors="replace")):
        faults.append("a traceback or a warning of leaks")
    stray = [*(trial.names() - reference.names), *(set(SHARED_MEMORY.glob("*")) - shared_before)]
    return faults + sorted(f"stray {name}" for name in stray)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("command", choices=["pack", "adapt", "distill"])
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="its own, without the output")
    args = parser.parse_args()
    words, draws = [args.command, *args.arguments], random.Random(args.seed)

    with tempfile.TemporaryDirectory() as folder:
        reference = undisturbed(Trial(words, Path(folder)))
    print(f"Undisturbed, it takes {reference.seconds:.1f} s.", flush=True)
    done = failed = 0
    while done < args.kills:
        number, moment = SIGNALS[done % len(SIGNALS)], draws.random() * reference.seconds
        with tempfile.TemporaryDirectory() as folder:
            trial = Trial(words, Path(folder))
            if (faults := kill_and_repeat(trial, number, moment, reference)) is None:
                continue
            done, failed = done + 1, failed + bool(faults)
            print(f"{number.name} at {moment:.1f} s: {', '.join(faults) or 'clean'}", flush=True)
            if faults:
                print(trial.log.read_text(errors="replace")[-3000:], flush=True)
    print(f"{done - failed} of {done} kills of {args.command} were clean.")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
