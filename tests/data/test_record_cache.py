import os
from pathlib import Path

import numpy as np
import pytest

from ranks import FORKS
from sslvit.data.sources import cache, record_cache
from sslvit.data.sources.record_cache import KEY, RecordCache

SQUARES = RecordCache("squares", 8, ".features")


def squares(numbers, cached=SQUARES, stop=None):
    """Return how many had to be computed, after checking the cached ones."""
    numbers = np.array(numbers)
    keys, values = numbers.astype(KEY), (numbers**2)[:, None].view(np.uint8)
    records, known = cached.find(
        keys, lambda rows, found: np.testing.assert_equal(found, values[rows])
    )
    cached.reserve(keys, records)
    missing = np.flatnonzero(~known)
    records.try_write(missing[:stop], values[missing[:stop]])
    records.close()
    return len(missing)


def files():
    return sorted(cache.folder().glob("*.features"))


def test_only_new_keys_are_computed_and_stored():
    assert squares([1, 2, 3, 2]) == 4
    assert squares([3, 4, 1]) == 1
    assert squares([4, 3, 2, 1]) == 0
    assert sum(path.stat().st_size for path in files()) == 4 * (16 + 8 + 4)
    assert squares([1], RecordCache("cubes", 8, ".features")) == 1


def test_the_next_command_completes_the_file_of_a_killed_one():
    squares(range(10), stop=4)
    assert [squares(range(10)), squares(range(10)), len(files())] == [6, 0, 1]


def test_no_damage_to_any_byte_is_believed():
    squares(range(3))
    (path,) = files()
    whole = path.read_bytes()
    for i in range(len(whole)):
        for damaged in (whole[:i], whole[:i] + bytes([whole[i] ^ 1]) + whole[i + 1 :]):
            for each in files():
                each.unlink()
            path.write_bytes(damaged)
            assert squares(range(3)) > 0
            assert squares(range(3)) == 0


def test_the_records_of_another_kind_are_not_believed():
    squares(range(3), RecordCache("other", 8, ".features"))
    (other,) = files()
    squares(range(3))
    next(path for path in files() if path != other).write_bytes(other.read_bytes())
    assert squares(range(3)) == 3


def test_many_small_additions_make_few_files(monkeypatch):
    monkeypatch.setattr(record_cache, "_MOST_FILES", 3)
    assert [squares(range(count)) for count in range(1, 21)] == [1] * 20
    assert squares(range(20)) == 0
    assert len(files()) == 3


def test_the_least_recently_used_go_first(monkeypatch):
    monkeypatch.setenv("SSLVIT_CACHE_GB", str(25 * 28 / 1e9))
    for start in (0, 10):
        squares(range(start, start + 10))
        for path in files():
            os.utime(path, (0, path.stat().st_mtime - 100))
    assert squares([0]) == 0
    squares(range(20, 30))
    assert [squares(range(10)), squares(range(20, 30)), len(files())] == [0, 0, 2]
    assert [squares(range(100, 113)), squares(range(100, 113))] == [13, 13]  # over half


def test_a_read_only_cache_is_read(monkeypatch):
    squares(range(5), stop=3)
    whole = Path.open

    def read_only(path, mode="r", **options):
        if mode != "rb":
            raise PermissionError
        return whole(path, mode, **options)

    monkeypatch.setattr(Path, "open", read_only)
    assert [squares(range(6)), squares(range(6))] == [3, 3]


@pytest.mark.parametrize("same", [True, False])
def test_processes_fill_one_cache_at_once(same):
    script = (
        "import os, runpy\n"
        f"os.environ['SSLVIT_CACHE'] = {str(cache.home())!r}\n"
        f"squares = runpy.run_path({__file__!r})['squares']\n"
        "for count in range(1, 9): squares(range(start, start + 50 * count))"
    )
    starts = [0, 0, 0] if same else [0, 200, 400]
    processes = [FORKS.Process(target=exec, args=(script, {"start": each})) for each in starts]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0, 0, 0]
    assert squares(range(starts[-1] + 400)) == 0
