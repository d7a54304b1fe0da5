import ast
import inspect
import json
import os
import pickle
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import typer

import sslvit
from sslvit import cli
from sslvit.data.labels.options import LabelKeywords
from sslvit.interchange.export import export
from sslvit.run.config import load_config
from sslvit.runtime import yaml_config
from support import ROOT, execute, hub, tiny, write_images

DOCS = ROOT / "docs"


def test_the_reference_is_what_the_code_writes():
    for path, text in runpy.run_path(ROOT / "tools/write_reference.py")["pages"]().items():
        assert path.read_text() == text, "Run launch/docs.sh."


def test_the_config_reference_has_every_key_of_the_recipes():
    page = (DOCS / "reference/config.md").read_text()
    keys = {key for each in yaml_config.recipes() for key in yaml_config.flatten(load_config(each))}
    assert [key for key in keys if not re.search(f"`{key}[=`]", page)] == []


def test_troubleshooting_quotes_real_messages():
    trees = (ast.parse(path.read_text()) for path in (ROOT / "sslvit").rglob("*.py"))
    nodes = (node for tree in trees for node in ast.walk(tree))
    texts = "\n".join(str(node.value) for node in nodes if isinstance(node, ast.Constant))
    quotes = re.findall(r'"(.+?)"', (DOCS / "guides/troubleshooting.md").read_text())
    assert quotes
    assert [quote for quote in quotes if quote not in texts] == []


def follow(tutorial):
    """Runs a page's blocks as a reader would, and returns the names that its Python defines."""
    names, page = {}, (DOCS / "getting-started" / tutorial).read_text()
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    for language, code in re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL):
        if language == "python":
            exec(code, names)
        else:
            subprocess.run(["bash", "-ec", code], check=True, env=os.environ | {"PATH": path})
    return names


@pytest.mark.slow
def test_the_tutorial_from_few_labels_to_onnx(tmp_path, monkeypatch):
    hub("facebook/dinov2-small")
    monkeypatch.chdir(tmp_path)
    follow("few-labels.md")
    score = json.loads((tmp_path / "score.json").read_text())
    assert score["samples"] == 100
    assert score["top1"] > 60  # chance is 10


@pytest.mark.slow
def test_the_tutorial_from_shards_to_a_backbone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = follow("pretraining.md")
    assert names["logits"].argmax() == 0
    assert names["model"].patch_embed.img_size == (24, 24)
    assert json.loads((tmp_path / "runs/few_labels/val.json").read_text())["top1"] > 80


@pytest.mark.parametrize("name", [name for name in sslvit.__all__ if name.islower()])
def test_a_public_function_documents_every_argument_and_can_be_pickled(name):
    function = getattr(sslvit, name)
    documented = re.findall(r"^    (\w+): \S", inspect.getdoc(function), re.MULTILINE)
    taken = list(inspect.signature(function).parameters)
    if taken[-1] == "label_options":
        taken[-1:] = LabelKeywords.__annotations__
    assert sorted(documented) == sorted(taken)
    assert pickle.loads(pickle.dumps(function)) is function


@pytest.mark.slow
def test_the_python_example_runs_as_a_script_with_spawned_workers(tmp_path):
    page = (DOCS / "guides/python.md").read_text()
    assert set(re.findall(r"sslvit\.(\w+)", page)) == set(sslvit.__all__)

    write_images(tmp_path / "images", {"a": 4, "b": 4})
    (tmp_path / "photo.jpg").write_bytes((tmp_path / "images/a/0.png").read_bytes())
    example = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    script = f"""
import multiprocessing
multiprocessing.set_start_method("spawn")
print("began", flush=True)
a = {tiny("data/train", "a", "data.workers=1")}
b = {tiny("data/train", "b", "data.workers=1", recipe="cifar/finetune_vit")}
{example.replace('"train.epochs=1"', "*a").replace('"train.epochs=5"', "*b")}
assert features.shape == (1, 32)
"""
    (tmp_path / "example.py").write_text(script)
    assert execute("example.py", cwd=tmp_path).stdout.count("began\n") == 1


@pytest.mark.parametrize("library", ["timm", "transformers"])
def test_an_export_is_fine_tuned_without_sslvit(trained, images, tmp_path, monkeypatch, library):
    monkeypatch.chdir(tmp_path)
    export(trained, tmp_path / "my-backbone", library)
    (tmp_path / "labelled").symlink_to(images)
    examples = re.findall(
        r"```python\n(.*?)```", (DOCS / "guides/export.md").read_text(), re.DOTALL
    )
    (setup,) = (
        each for each in examples if f"import {library}" in each or f"from {library}" in each
    )
    assert "sslvit" not in setup + examples[-1]
    names = {}
    exec(setup, names)
    before = [parameter.clone() for parameter in names["model"].parameters()]
    exec(examples[-1], names)
    assert not any(map(torch.equal, before, names["model"].parameters()))
    assert names["loss"].isfinite()


def test_documented_commands_name_real_flags_recipes_and_keys():
    commands = typer.main.get_command(cli.app).commands
    seen = set()
    for page in (ROOT / "README.md", *DOCS.rglob("*.md"), *yaml_config.recipes().values()):
        text = re.sub(r"\\\n#?", " ", page.read_text())
        for name, rest in re.findall(
            r"(?:^(?:#   )?sslvit |-m sslvit[. ])(\w+) ?([^`\n]*)", text, re.M
        ):
            if name not in commands:
                assert f"sslvit.{name}" not in text, page  # prose that starts with the name
                continue
            words = shlex.split(rest, comments=True)
            flags = {flag for parameter in commands[name].params for flag in parameter.opts}
            assert {word for word in words if word.startswith("--")} <= flags, (page, rest)
            if "--config" in words and "rotation" not in rest:
                load_config(words[words.index("--config") + 1], [w for w in words if "=" in w])
            seen.add(name)
    assert seen == set(commands)


def test_the_links_into_the_manual_lead_somewhere():
    """Building the site checks the manual's own."""
    for page in (ROOT / "README.md", ROOT / "CHANGELOG.md"):
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / (file or page.name)
            assert target.is_file(), (page, file)
            titles = re.findall(r"^#+ (.*)", target.read_text() if anchor else "", re.MULTILINE)
            anchors = {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}
            assert not anchor or anchor in anchors, (page, file, anchor)
