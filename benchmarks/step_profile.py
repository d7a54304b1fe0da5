"""Where the time of a training step goes, by kernel."""

import argparse
from pathlib import Path

import contest
import ours
from torch.profiler import profile
from work import DEVICE, Task

from sslvit.runtime import hardware

ON_GPU = DEVICE.type == "cuda"
_STEPS, _ROWS = 5 if ON_GPU else 1, 16


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("packed", type=Path, help="a packed set of photos")
    packed, precision = parser.parse_args().packed, hardware.choose_precision("auto", DEVICE)
    for recipe, batch_size in {"mae_vit_b": 256, "dino_vit_s": 128, "simmim_swin_b": 128}.items():
        size, workers = batch_size if ON_GPU else batch_size // 32, hardware.default_workers(DEVICE)
        work = ours.training(recipe, Task(packed, size, precision, workers, _STEPS), ON_GPU)
        work.in_one_thread()
        contest.timed(work.step, _STEPS)
        with profile() as profiled:
            seconds = contest.timed(work.step, _STEPS)
        times = {
            event.key: event.self_device_time_total if ON_GPU else event.self_cpu_time_total
            for event in profiled.key_averages()
            if event.device_type.name.lower() == DEVICE.type and not event.is_user_annotation
        }
        busy = sum(times.values())
        print(f"{recipe}: {1e3 * seconds / _STEPS:.0f} ms a step, {busy / 1e6 / seconds:.0%} busy")
        for name in sorted(times, key=lambda name: -times[name])[:_ROWS]:
            print(f"{times[name] / busy:7.1%}  {name[:90]}")
        del work, profiled  # to free the device


if __name__ == "__main__":
    main()
