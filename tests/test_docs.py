import re

import sslvit
from sslvit import config, run
from support import ROOT, tiny, write_images

DOCS = ROOT / "docs"


def test_the_config_reference_has_every_key_and_marks_the_free_ones():
    keys, free = {"objective.name"}, set()
    for row in re.findall(r"^\| `.*", (DOCS / "config.md").read_text(), re.MULTILINE):
        names = re.findall(r"`(.+?)`", row.split("|")[1])
        keys.update(names)
        free.update(names if "*Free*" in row else ())
    assert keys == set(config.flatten(run.load_config("mae_vit_b")))
    assert free == run.FREE_KEYS


def test_the_python_example_runs_and_covers_the_public_names(tmp_path, monkeypatch):
    page = (DOCS / "evaluation.md").read_text()
    assert set(re.findall(r"(?<!-m )sslvit\.(\w+)", page)) == set(sslvit.__all__)

    monkeypatch.chdir(tmp_path)
    for split in ("train", "val"):
        write_images(tmp_path / "data" / split, {"a": 3, "b": 3})
    (tmp_path / "photo.jpg").write_bytes((tmp_path / "data/val/a/0.png").read_bytes())
    example = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    names = {"shrunk": tiny("data/train", "run")}
    exec(example.replace('"train.epochs=1"', "*shrunk"), names)
    assert names["features"].shape == (1, 32)
