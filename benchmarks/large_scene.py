"""Peak memory of `sslvit pack --tile` on a scene of 20,000 x 20,000 pixels."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import tifffile

SIDE, BANDS, SEGMENT = 20_000, 4, 512


def segments() -> Iterator[np.ndarray]:
    """Smooth enough to compress, so that the scene fits a small disk."""
    ramp = np.arange(SEGMENT, dtype=np.uint16)[:, None, None] * np.arange(
        1, BANDS + 1, dtype=np.uint16
    )
    for number in range((-(-SIDE // SEGMENT)) ** 2):
        yield np.broadcast_to(ramp + number, (SEGMENT, SEGMENT, BANDS))


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        scene = Path(scratch, "scene.tif")
        layout = {"photometric": "minisblack", "planarconfig": "contig", "compression": "zlib"}
        shape = {"shape": (SIDE, SIDE, BANDS), "dtype": np.uint16, "tile": (SEGMENT, SEGMENT)}
        tifffile.imwrite(scene, segments(), **shape, **layout)

        command = [sys.executable, "-m", "sslvit", "pack", scene, f"{scratch}/out", "--tile", "256"]
        began, peak, packing = (
            time.perf_counter(),
            0,
            psutil.Popen(command, stderr=subprocess.DEVNULL),
        )
        while packing.poll() is None:
            with suppress(psutil.Error):
                family = [packing, *packing.children(recursive=True)]
                peak = max(peak, sum(process.memory_full_info().pss for process in family))
            time.sleep(0.2)
    print(
        f"{SIDE**2 * BANDS * 2 / 1e9:.1f} GB of pixels took {time.perf_counter() - began:.0f} s, "
        f"and at most {peak / 1e9:.2f} GB of memory over all processes."
    )
    sys.exit(packing.returncode)


if __name__ == "__main__":
    main()
