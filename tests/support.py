"""Tiny data, tiny runs and real processes for the tests."""

import atexit
import functools
import io
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import threading
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from torch.utils.data import default_collate

from sslvit.data.images.decoder import Decoder
from sslvit.data.targets import Targets
from sslvit.evaluation.labels import Labelled
from sslvit.jobs.adapt import AdaptJob
from sslvit.jobs.distill import DistillJob
from sslvit.jobs.fit.job import FitJob, SmallFitJob
from sslvit.jobs.result import JobResult
from sslvit.jobs.summary import Summary
from sslvit.run.assembly import build_objective
from sslvit.run.config import load_config
from sslvit.runtime.run_folder import RunFolder, read_log
from sslvit.tasks.classification import Classification

ROOT = Path(__file__).parent.parent
ON_CPU = {"CUDA_VISIBLE_DEVICES": "", "ACCELERATE_USE_CPU": "true"}
on_cpu_only = pytest.mark.skipif(
    torch.accelerator.is_available(), reason="only CPU kernels repeat bit for bit"
)
CLASSES = ["ant", "bee", "cat"]
_TIMES = {"images_per_second": 0, "data_wait": 0, "seconds": 0}
_VIT = {"image_size": 16, "patch_size": 4, "width": 32, "depth": 2, "heads": 2}
_SWIN = {"image_size": 16, "patch_size": 2, "width": 16, "depth": [2, 2], "heads": [1, 2]}
_OBJECTIVE = {
    "decoder_width": 16,
    "decoder_depth": 1,
    "decoder_heads": 2,
    "mask_size": 4,
    "prototypes": 24,
    "head_width": 32,
    "bottleneck": 8,
    "directions": 16,
    "local_size": 8,
    "local_crops": 2,
    "last_blocks": 1,
}


def shrunk(recipe):
    """Overrides that make any recipe tiny."""
    return list(_shrunk(recipe))


@functools.cache
def _shrunk(recipe):
    settings = load_config(recipe)
    shape = _SWIN if "swin" in settings.backbone.name else _VIT
    shape = shape | {"weights": "null", "trained_blocks": "null"}
    smaller = _OBJECTIVE
    if settings.objective.name == "distill":
        smaller = {"teacher": tiny_teacher(), "teacher_size": 24}
    overrides = ["train.resolutions=[8,16]"] if settings.train.resolutions else []
    overrides += [f"backbone.{key}={value}" for key, value in shape.items()]
    used = {key: value for key, value in smaller.items() if getattr(settings.objective, key, None)}
    return overrides + [f"objective.{key}={value}" for key, value in used.items()]


@functools.cache
def tiny_teacher():
    """A ViT with a grid of 6 x 6."""
    folder = Path(tempfile.mkdtemp(prefix="sslvit-teacher-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    shape = {"img_size": 24, "patch_size": 4, "embed_dim": 24, "depth": 1, "num_heads": 2}
    with torch.device("cpu"), torch.random.fork_rng(devices=[]):
        timm_folder(folder, "vit_tiny_patch16_224", num_classes=0, **shape)
    return folder


def build(recipe, *overrides, shrink=True):
    settings = load_config(recipe, [*(shrunk(recipe) if shrink else ()), *overrides])
    return build_objective(settings, Classification(CLASSES))


def batch_of(objective, count):
    transform = objective.transform()
    return default_collate(
        [
            {**transform(Decoder()(picture(i))), "labels": 0, "unreadable": False}
            for i in range(count)
        ]
    )


def tiny(data, out, *more, recipe="cifar/mae_vit"):
    return [
        *shrunk(recipe),
        f"data.train={data}",
        f"output_dir={out}",
        "data.workers=0",
        *(["optim.name=adamw"] if recipe == "cifar/mae_vit" else []),  # which FSDP can shard
        "optim.lr=3e-3",
        "optim.lr_batch_size=null",
        "train.steps=12",
        "train.batch_size=10",
        "train.precision=fp32",
        "train.log_every=1",
        "train.checkpoint_every=4",
        "train.trackers=[]",
        "train.report=false",
        *more,
    ]


def unavailable(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def shared(name):
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        unavailable(f"needs the sample data in {path}")
    return path


def unpacked(name, folder, every=1):
    """A shared dataset, or of its files only those with every so-manyth name."""
    with tarfile.open(shared(f"{name}.tar.xz")) as archive:
        files = [member for member in archive if not member.isdir()]
        stems = {
            *sorted({member.name.rpartition("/")[2][:-4] for member in files})[::every],
            "tags",
        }
        kept = [member for member in files if member.name.rpartition("/")[2][:-4] in stems]
        archive.extractall(folder, kept, filter="data")
    return folder / name


def timm_folder(folder, name, **args):
    """Saves a timm model with every tensor random, and returns it."""
    import timm
    from timm.models._hub import save_for_hf

    torch.manual_seed(0)
    model = randomised(timm.create_model(name, **args))
    save_for_hf(model, folder, model_args=args, safe_serialization=True)
    return model


@torch.no_grad()
def randomised(model):
    """Norms, LayerScale and biases too, whose first values would hide a mistake."""
    for name, tensor in model.state_dict().items():
        if name.endswith("running_var"):
            tensor.uniform_(0.5, 1.5)
        elif tensor.is_floating_point():
            tensor += torch.randn_like(tensor) * (
                tensor[0].numel() ** -0.5 / 2 if tensor.ndim > 1 and tensor.numel() else 0.2
            )
    return model.eval()


def assert_same_features(ours, theirs):
    error = (ours - theirs).abs().max() / theirs.abs().max().clamp_min(1)
    assert ours.shape == theirs.shape
    assert error < 1e-4


def hub(name):
    from huggingface_hub import hf_hub_download

    try:
        processor = [] if name.startswith("timm/") else ["preprocessor_config.json"]
        for file in ("config.json", *processor, "model.safetensors"):
            path = hf_hub_download(name, file)
        return Path(path).parent
    except Exception as error:
        unavailable(f"needs {name} from the Hugging Face hub: {error}")


def picture(seed, tint=0):
    """PNG bytes of smooth noise, with a colour cast that tells classes apart, but not always."""
    rng = np.random.default_rng(seed)
    pixels = rng.integers(0, 200, (4, 4, 3))
    pixels[..., tint % 3] += 20
    size = tuple(rng.integers(18, 30, 2).tolist())
    stream = io.BytesIO()
    Image.fromarray(pixels.astype(np.uint8)).resize(size).save(stream, "png")
    return stream.getvalue()


def png(side, bits, kind, rows):
    """One that Pillow could not write."""

    def chunk(name, data):
        return len(data).to_bytes(4) + name + data + zlib.crc32(name + data).to_bytes(4)

    header = chunk(b"IHDR", side.to_bytes(4) * 2 + bytes([bits, kind, 0, 0, 0]))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


def cracked(root, count, seed=0, bands=3):
    """Grainy `images` with a bright line of one pixel each, and their `masks`."""
    rng = np.random.default_rng(seed)
    for folder in ("images", "masks"):
        (root / folder).mkdir(parents=True)
    for i in range(count):
        mask, start = np.zeros((40, 48), np.uint8), rng.integers(2, 18)
        (mask.T if i % 2 else mask)[rng.integers(2, 38), start : start + 20] = 1
        pixels = (rng.integers(70, 110, (40, 48, bands)) + 110 * mask[..., None]).astype(np.uint8)
        Image.fromarray(mask).save(root / f"masks/{seed}-{i}.png")
        if bands == 3:
            Image.fromarray(pixels).save(root / f"images/{seed}-{i}.png")
        else:
            np.save(root / f"images/{seed}-{i}.npy", 16 * pixels.astype(np.uint16))
    return root


def write_images(root, counts, seed=0):
    for name, count in counts.items():
        (root / name).mkdir(parents=True, exist_ok=True)
        tint = sum(name.encode()[:1])
        for i in range(count):
            (root / name / f"{i}.png").write_bytes(picture([seed, tint, i], tint))
    return root


def write_tar(path, members):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w", format=tarfile.GNU_FORMAT) as tar:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return path


def as_the_card_loads_it(folder):
    names, card = {}, (folder / "README.md").read_text()
    exec(re.search(r"```python\n(.*?)```", card, re.S)[1].replace("FOLDER", str(folder)), names)
    return names


def contents(source):
    rows = zip(source.keys(), source.iterate(range(len(source))), source.labels(), strict=True)
    return {key: (data, source.classes[label] if label >= 0 else None) for key, data, label in rows}


def metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def checks(run):
    return read_log(run / "checks.jsonl")


def notes(packed, kind):
    lines = map(json.loads, (packed / "notes.jsonl").read_text().splitlines())
    return [line for line in lines if line["kind"] == kind]


def losses(run):
    return [line["loss"] for line in metrics(run)]


def saved_tensors(checkpoint):
    return {path.name: load_file(path) for path in checkpoint.rglob("*.safetensors")}


def assert_bit_identical(run, other):
    ours, theirs = (saved_tensors(RunFolder(each).latest_checkpoint()) for each in (run, other))
    has_decoder = (RunFolder(run).latest_checkpoint() / "backbone/decoder.safetensors").exists()
    assert len(ours) == 3 + has_decoder
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    untimed = [[line | _TIMES for line in metrics(each) + checks(each)] for each in (run, other)]
    assert untimed[0] == untimed[1]


def execute(*command, env=None, status=0, **options):
    merged = {key: value for key, value in (os.environ | (env or {})).items() if value is not None}
    done = subprocess.run(
        [sys.executable, *map(str, command)],
        env=merged,
        capture_output=True,
        text=True,
        timeout=600,
        **options,
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done


def launch(ranks, module, *arguments, env=ON_CPU, **options):
    """`accelerate launch -m module`, with real processes that talk over gloo."""
    several = ["--multi_gpu", "--main_process_port", 0] if ranks > 1 else []
    launcher = ["-m", "accelerate.commands.launch", "--num_processes", ranks, *several]
    return execute(*launcher, "-m", module, *arguments, env=env, **options)


class Killed(BaseException):
    pass


def train_until(step, recipe, overrides):
    """Trains, and breaks off just before taking optimizer step number `step` + 1."""
    import sslvit
    from sslvit.training.trainer import Trainer

    whole = Trainer.step

    def broken(self, batches, at, *rest):
        if at.index == step:
            raise Killed
        return whole(self, batches, at, *rest)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Trainer, "step", broken)
        sslvit.train(recipe, overrides)
    for thread in threading.enumerate():  # a real kill ends them, and the folder is then still
        if thread.name == "prefetch":
            thread.join(timeout=30)


class Numbered:
    """As much of a source as scores need, where a test brings the features."""

    def __init__(self, count):
        self.shard_sizes, self.name = [count], "numbered"

    def unique_keys(self):
        return [str(i) for i in range(self.shard_sizes[0])]

    def __getattr__(self, _):
        return None


def labelled(truth, groups=None, task=None):
    task = task or Classification([f"c{i}" for i in range(int(max(truth)) + 1)])
    draws = np.random.default_rng(0).permutation(len(truth))
    groups = draws if groups is None else np.asarray(groups)
    values = np.asarray(truth)
    kind = "classes" if values.ndim == 1 else "tags" if values.dtype == bool else "numbers"
    targets = Targets("numbered", kind, task.outputs, values, np.ones(len(truth), bool))
    return Labelled(Numbered(len(truth)), targets, task, groups, draws.astype("u8"))


def answering(val, classes):
    """The answers of a model that is sure of those classes."""
    return val.task.predict(torch.eye(len(val.task.outputs))[classes])


def with_value(score, value):
    return replace(score, figures=score.figures | {score.metric.name: value})


def text_of(result):
    """What the command prints of a job's result.json."""
    fit = SmallFitJob() if result["winner"] == "student" else FitJob()
    job = {"adapt": AdaptJob(), "distill": DistillJob("vit"), "fit": fit}[result["command"]]
    return Summary(job, JobResult.from_json(result)).text()
