"""Peak memory on a large scene: of `sslvit pack --tile`, or of `sslvit predict` with a segmenter.

python benchmarks/large_scene.py [MODEL]
"""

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

MODEL, SEGMENT = sys.argv[1:], 512
SIDE, BANDS, DTYPE = (10_000, 3, np.uint8) if MODEL else (20_000, 4, np.uint16)


def segments() -> Iterator[np.ndarray]:
    """Smooth enough to compress, so that the scene fits a small disk."""
    ramp = np.arange(SEGMENT, dtype=np.uint16)[:, None, None] * np.arange(
        1, BANDS + 1, dtype=np.uint16
    )
    for number in range((-(-SIDE // SEGMENT)) ** 2):
        yield np.broadcast_to((ramp + number).astype(DTYPE), (SEGMENT, SEGMENT, BANDS))


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        scene = Path(scratch, "scene.tif")
        layout = {
            "photometric": "rgb" if MODEL else "minisblack",
            "planarconfig": "contig",
            "compression": "zlib",
        }
        shape = {"shape": (SIDE, SIDE, BANDS), "dtype": DTYPE, "tile": (SEGMENT, SEGMENT)}
        tifffile.imwrite(scene, segments(), **shape, **layout)

        verb, flags = (["predict", *MODEL], []) if MODEL else (["pack"], ["--tile", "256"])
        command = [sys.executable, "-m", "sslvit", *verb, scene, f"{scratch}/out", *flags]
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
        f"{SIDE**2 * BANDS * DTYPE().nbytes / 1e9:.1f} GB of pixels took "
        f"{time.perf_counter() - began:.0f} s, "
        f"and at most {peak / 1e9:.2f} GB of memory over all processes."
    )
    sys.exit(packing.returncode)


if __name__ == "__main__":
    main()
