"""Input past a stated limit is refused at once, by a process that could not hold it."""

import tarfile

import pytest

from ranks import Ranks
from support import png

CAP = (
    "import psutil, resource; room = psutil.Process().memory_info().vms + (1 << 30)\n"
    "resource.setrlimit(resource.RLIMIT_AS, (room, room))\n"
    "import joblib; joblib.cpu_count = lambda **_: 1"
)


@pytest.mark.slow
def test_images(tmp_path):
    (src := tmp_path / "src").mkdir()
    for side in (12_000, 60_000):
        (src / f"{side}.png").write_bytes(png(side, 8, 2, bytes(999)))
    with (src / "long.jpg").open("wb") as stream:
        stream.truncate(8 << 30)
    said = Ranks(1, "pack", src, tmp_path / "out", prelude=CAP).end(2)
    assert said.count("more than 128 million pixels") == 2
    assert "long.jpg (larger than 256 MB)" in said


@pytest.mark.parametrize("kind", [tarfile.REGTYPE, tarfile.GNUTYPE_LONGNAME, tarfile.XHDTYPE])
def test_tar_members(tmp_path, kind):
    member = tarfile.TarInfo("huge.jpg")
    member.size, member.type = 4 << 30, kind
    with (tmp_path / "0.tar").open("wb") as stream:
        stream.write(member.tobuf(tarfile.GNU_FORMAT))
        stream.truncate(5 << 30)
    said = Ranks(1, "index", tmp_path / "0.tar", tmp_path / "out", prelude=CAP).end(2)
    assert "huge.jpg is larger than" in said


@pytest.mark.parametrize("doubling", ["&k{i} [*k{j}, *k{j}]", "'${{k{j}}}${{k{j}}}'"])
def test_a_config_that_expands_without_end(tmp_path, doubling):
    lines = [f"k{i}: {doubling.format(i=i, j=i - 1)}" for i in range(1, 60)]
    (tmp_path / "big.yaml").write_text("\n".join(["k0: &k0 x", *lines]))
    said = Ranks(1, "pretrain", "--config", tmp_path / "big.yaml", prelude=CAP).end(2)
    assert "big.yaml" in said
