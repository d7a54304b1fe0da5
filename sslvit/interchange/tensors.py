"""Files of tensors. We write safetensors, and read PyTorch's files without running their code."""

import re
from collections import OrderedDict
from contextlib import suppress
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from sslvit.errors import InputError, require
from sslvit.runtime import faults

WEIGHTS = "model.safetensors"
PYTORCH_WEIGHTS = "pytorch_model.bin"


class _Ignored:
    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


class _Settings:
    """A stand-in that becomes an `OrderedDict`, since torch fills in only its own kinds of dict."""

    def __new__(cls, *_: object) -> Any:
        return OrderedDict()


# Files from before torch 1.6 cannot be asked which classes they name.
_USUAL = ["argparse.Namespace", "yacs.config.CfgNode", "pathlib.PosixPath", "numpy.dtype"]
_USUAL += ["numpy.core.multiarray.scalar", "numpy._core.multiarray.scalar"]
# Nothing runs in any case, but a file that tries to should not pass unnoticed.
_DANGEROUS = re.compile(r"(_?io|subprocess)\.|builtins\.(eval|exec|open|__import__)$")


def write_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    try:
        save_file(plain, path, metadata={"format": "pt"})
    except SafetensorError as error:  # its name for a full disk
        raise OSError(str(error)) from None
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors may leave it owner-only


def read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        _check_readable(path)
        return load_file(path)
    except (OSError, SafetensorError) as error:
        raise InputError(f"Cannot read {path} ({error}). Restore it from a copy.") from None


def read_pytorch(path: Path) -> Any:
    _check_readable(path)
    try:
        with torch.serialization.safe_globals(_stand_ins(path)):
            return torch.load(path, map_location="cpu", weights_only=True)
    except UnpicklingError:
        raise InputError(
            f"{path} is no plain file of tensors, and sslvit never runs code from a file. If you "
            "trust it, load it yourself and save only its state_dict."
        ) from None
    except Exception as error:  # a damaged file fails in many ways
        raise InputError(f"Cannot read {path} as PyTorch weights ({error}).") from None


def read_weights(folder: Path) -> dict[str, Tensor]:
    """Return a model folder's tensors in fp32, from whichever of the usual files it has."""
    files = [*folder.glob(WEIGHTS)] or sorted(folder.glob("model-*-of-*.safetensors"))
    if files:
        return {name: t.float() for file in files for name, t in read_tensors(file).items()}
    require((folder / PYTORCH_WEIGHTS).is_file(), f"{folder} has no {WEIGHTS}. Copy it again.")
    stored = read_pytorch(folder / PYTORCH_WEIGHTS)
    require(
        isinstance(stored, dict)
        and all(isinstance(name, str) for name in stored)
        and all(isinstance(value, Tensor) for value in stored.values()),
        "Its weights are no state_dict.",
    )
    return {name: tensor.float() for name, tensor in stored.items()}


def _stand_ins(path: Path) -> list[Any]:
    """Return inert stand-ins for the classes that hold a checkpoint's settings."""
    names = _USUAL
    with suppress(ValueError):  # it lists the names without importing them
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    harmless = [name for name in names if not _DANGEROUS.match(name)]
    return [(_Ignored if name.startswith("numpy") else _Settings, name) for name in harmless]


@faults.explained_paths()
def _check_readable(path: Path) -> None:
    """Open the file first, since safetensors reports another user's private file as missing."""
    path.open("rb").close()
