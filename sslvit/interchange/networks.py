"""Finds the networks in someone else's checkpoint, under whatever keys and prefixes."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from sslvit.backbones.base import Weights
from sslvit.errors import require
from sslvit.interchange import tensors

STEM = "patch_embed.proj.weight"
_WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod|_\w+_wrapped_module)\.")
_CHUNK = re.compile(r"^blocks\.\d+(?=\.\d+\.)")  # DINOv2 numbers its blocks across chunks
# Which of several is a method's result. The first of these that fits exactly one decides.
_RESULTS = (
    r"(?!.*gram_teacher).*teacher",
    r"(?!.*student)",  # lightly calls its teacher just the backbone
    r"model(\.|$)",  # beside an average of it
    r"state_dict(\.|$)",
)


def read(path: Path) -> Weights:
    """Return every tensor in the file, named by its nested keys joined with dots."""
    read = tensors.read_tensors if path.suffix == ".safetensors" else tensors.read_pytorch
    return {_WRAPPERS.sub("", name): tensor for name, tensor in _leaves(read(path), "", ())}


def choose(stored: Weights, asked: str | None) -> tuple[str, Weights, list[str]]:
    """Return the `asked` or likeliest network's name, its fp32 tensors, and the others' names."""
    networks = _prefixes(stored)
    require(
        stored,
        "It holds no state_dict, and sslvit never runs code from a file. If you trust it, load it "
        "yourself and save only its state_dict.",
    )
    require(
        networks,
        f"It holds no ViT or Swin: no tensor's name ends in {STEM}. Give other models as a timm "
        "or transformers folder, or by their hub name.",
    )
    names = list(networks)
    if asked is not None:
        part = _WRAPPERS.sub("", f"{asked.strip('.')}.")
        matches = [asked] if asked in names else [n for n in names if f".{part}" in f".{n}."]
    elif len({stored[prefix + STEM].shape for prefix in networks.values()}) == 1:
        ranks = ([name for name in names if re.match(rule, name)] for rule in _RESULTS)
        matches = next((rank for rank in ranks if len(rank) == 1), names)
    else:  # a teacher of another size is no result
        matches = names
    require(
        len(matches) == 1,
        f"Say which of its networks to take: {', '.join(names)}. "
        f"Add it to the file's name, as in #network={names[0]}.",
    )
    prefix = networks.pop(matches[0])
    inside = tuple(other for other in networks.values() if other.startswith(prefix))
    weights = {
        _CHUNK.sub("blocks", name.removeprefix(prefix)): tensor.float()
        for name, tensor in stored.items()
        if name.startswith(prefix) and not name.startswith(inside)
    }
    return matches[0], weights, list(networks)


def layers_around(stored: Weights, network: str) -> list[str]:
    """Return the names of the weights that lie beside a network, in the module that holds it."""
    prefixes = _prefixes(stored)
    holder = re.sub(r"[^.]*\.?$", "", prefixes[network], count=1)
    return [
        name.removeprefix(holder)
        for name in stored
        if name.startswith(holder)
        and name.endswith(".weight")
        and not name.startswith(tuple(prefixes.values()))
    ]


def _leaves(item: Any, name: str, parents: tuple[int, ...]) -> Iterator[tuple[str, Tensor]]:
    if isinstance(item, Tensor):
        yield name[1:], item
    elif isinstance(item, dict | list | tuple) and id(item) not in parents:
        for key, value in item.items() if isinstance(item, dict) else enumerate(item):
            yield from _leaves(value, f"{name}.{key}", (*parents, id(item)))


def _prefixes(stored: Weights) -> dict[str, str]:
    prefixes = [name.removesuffix(STEM) for name in stored if name.endswith(STEM)]
    return {prefix.rstrip("._") or "top": prefix for prefix in prefixes}
