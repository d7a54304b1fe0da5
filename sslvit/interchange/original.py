"""Reads the `.pth` files of MAE, DINO, SimMIM and their like, by their tensors' shapes."""

import math
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from sslvit.backbones.base import Backbone, Weights
from sslvit.backbones.build import create
from sslvit.backbones.families.swin import with_current_names
from sslvit.backbones.spec import BackboneSpec, Size
from sslvit.errors import require, some_of
from sslvit.interchange import networks
from sslvit.interchange.hints import STATS, Hints
from sslvit.interchange.networks import STEM
from sslvit.interchange.timm_folder import mlp_ratio, per_channel
from sslvit.runtime.console import say

_UNUSED = re.compile(r"^decoder|(mask_token|relative_position_index|attn_mask)$")
# These must fit the architecture.
_TRUNK = re.compile(
    r"blocks|layers|norm|fc_norm|cls_norm|ln_|rope|attn_pool\.|[^.]*(token|pos|embed)"
)
# What only training uses, and what reads the features. Any other layer may change them.
_OF_TRAINING = re.compile(r"criterion|loss|metric|optim|sched|scaler|queue|cent(er|re)$|local_cls")
_HEADS = re.compile(r"head|project|predict|proto|classif|^(fc|linear|mlp)\d*$")


def read(path: Path, hints: Hints) -> tuple[Backbone, Size]:
    """Return the backbone at the size of its positions, and the size its authors score it at."""
    everything = networks.read(path)
    network, chosen, others = networks.choose(everything, hints.network)
    stored = {name: tensor for name, tensor in chosen.items() if not _is_skipped(name, hints)}
    width, channels = stored[STEM].shape[:2]
    classifier = _classifier(stored)
    trunk = {name: t for name, t in stored.items() if _TRUNK.match(name)}
    weights = {name: t for name, t in (trunk | classifier).items() if not _UNUSED.search(name)}
    unused = [name for name in chosen.keys() - weights.keys() if not _UNUSED.search(name)]
    around = networks.layers_around(everything, network) if classifier else []
    _check_unused([n for n in unused + around if not _is_skipped(n, hints)], bool(classifier))
    if hints.width not in (None, width):
        hints = replace(hints, heads=None)
    file = _BareFile(weights, network, hints)
    if others and hints.network is None:
        file.assume("network", network, f"it also holds {', '.join(others)}")

    if "layers.0.blocks.0.attn.qkv.weight" in weights:
        spec = file.swin(stored.get("layers.0.blocks.1.attn_mask"))
    else:
        spec = file.rotary() if "rope_embed.periods" in weights else file.vit()
    stats = "sat493m" if "sat493m" in path.name else "imagenet"
    mean, std = STATS[hints.stats or file.assume("stats", stats, "the images' mean and deviation")]
    mean, std = (tuple(round(x, 3) for x in per_channel(each, channels)) for each in (mean, std))
    classes = len(file.weights.get("head.bias", file.weights.get("head.fc.bias", ())))
    spec = replace(spec, mean=mean, std=std, classes=tuple(map(str, range(classes))))
    backbone = create(replace(spec, task="tags") if classes == 1 else spec, file.weights)

    heads = set(map(_module, unused))
    lines = [f"{path} holds only tensors. Taken as a {backbone.family}, pooling: {spec.pool}."]
    lines += [f"Left out: {some_of(sorted(heads))}."] if heads else []
    if file.assumed:
        lines += ["Assumed, unless you correct it after the name, as in file.pth#key=value:"]
        lines += [f"  {line}" for line in file.assumed]
    say("\n".join(lines))
    return backbone, (224, 224) if backbone.image_size == (518, 518) else backbone.image_size


def _classifier(stored: Weights) -> Weights:
    """Return the linear layers under timm's names for a head that fit the features."""
    layers: Weights = {}
    for head in ("head", "head.fc", "head_dist"):
        weight = stored.get(f"{head}.weight")
        if weight is not None and weight.ndim == 2 and weight.shape[1:] == _feature_shape(stored):
            bias = stored.get(f"{head}.bias", torch.zeros(len(weight)))
            layers |= {f"{head}.weight": weight, f"{head}.bias": bias}
    return layers


def _check_unused(names: list[str], classifies: bool) -> None:
    """Refuse tensors that may lie between the pixels and the features or a classifier's logits."""
    modules = {_module(name, within_head=classifies) for name in names if not _UNUSED.search(name)}
    odd = sorted(
        module
        for module in modules
        if not _OF_TRAINING.search(module) and (classifies or not _HEADS.search(module))
    )
    skip = f"#skip={'+'.join(odd)}"
    cure = (
        f"For the backbone alone, add {skip}+head to the file's name. If the classifier's answers "
        f"do not pass through that, add {skip}."
        if classifies
        else f"For the features without that, add to the file's name {skip}."
    )
    require(
        not odd,
        f"sslvit cannot run {some_of(odd)}, which may lie between the pixels and the "
        f"{'answer' if classifies else 'features'}. {cure}",
    )


def _module(name: str, within_head: bool = False) -> str:
    return ".".join(name.split(".")[: 2 if within_head and name.startswith("head.") else 1])


def _is_skipped(name: str, hints: Hints) -> bool:
    return name != STEM and f"{name}.".startswith(tuple(f"{module}." for module in hints.skip))


def _feature_shape(stored: Weights) -> tuple[int, ...]:
    """Return the shape of the features, which is that of the last norm."""
    return stored.get("fc_norm.weight", stored.get("norm.weight", torch.empty(0))).shape


@dataclass
class _BareFile:
    """One network's tensors. Each family's method returns a spec, and renames them for timm."""

    weights: Weights
    network: str
    hints: Hints
    assumed: list[str] = field(default_factory=list)

    def assume(self, key: str, value: Any, why: str) -> Any:
        self.assumed.append(f"{key}={_format_size(value) if key == 'size' else value} ({why})")
        return value

    def vit(self) -> BackboneSpec:
        require(
            "pos_embed" in self.weights,
            "It has no pos_embed. Relative biases, as in SimMIM's ViT, are not supported, and "
            "rotary positions only as DINOv3 stores them.",
        )
        self._rename({r"gamma_(\d)": r"ls\1.gamma", "mlp.w12": "mlp.fc1", "mlp.w3": "mlp.fc2"})
        weights, args = self.weights, self._shape("fc1")
        width, has_class_token = args["embed_dim"], "cls_token" in weights
        fc1, fc2 = weights["blocks.0.mlp.fc1.weight"], weights["blocks.0.mlp.fc2.weight"]
        gated = len(fc1) > fc2.shape[1]
        args["num_heads"] = self._heads(width)
        if scaled := "blocks.0.ls1.gamma" in weights:
            args["init_values"] = 1.0
        if "blocks.0.attn.qkv.bias" not in weights:
            args["qkv_bias"] = False
        if not has_class_token:
            args["class_token"] = False

        rows = weights["pos_embed"].shape[1]
        if "dist_token" in weights:  # a distilled DeiT, which is timm's own class
            size = self._size(args["patch_size"], [rows - 2])
            return BackboneSpec("deit_base_distilled_patch16_224", args, size, "own")
        # The class token has no row in DeiT-III, nor beside registers under timm's names.
        rowless = not has_class_token or "reg_token" in weights or (scaled and _is_square(rows))
        size = self._size(args["patch_size"], [rows, rows - 1] if rowless else [rows - 1])
        registers = weights.pop("register_tokens", weights.get("reg_token"))
        if registers is not None:
            args["reg_tokens"], weights["reg_token"] = registers.shape[1], registers
        if math.prod(size) == rows * args["patch_size"] ** 2:
            args["no_embed_class"] = True
        elif registers is not None:
            args["no_embed_class"], table = True, weights["pos_embed"]
            weights |= {"cls_token": weights["cls_token"] + table[:, :1], "pos_embed": table[:, 1:]}

        # DINOv2's released files with registers are antialiased, unlike what its code trains.
        if registers is not None and self.network == "top":
            rule = "antialias"
        elif re.match(r"model(?!.*(teacher|student))", self.network):
            rule = "bicubic"
        else:
            rule = "offset"
        architecture = "vit_giant_patch14_dinov2" if gated else "vit_base_patch16_224"
        if any(name.startswith("attn_pool.") for name in weights):  # timm's own class runs it
            args |= {"global_pool": "map", "fc_norm": "fc_norm.weight" in weights}
            return BackboneSpec(architecture, args, size, "own")
        pool = self._pool(has_class_token)
        return BackboneSpec(architecture, args, size, pool, position_resize=self._resize(rule))

    def _pool(self, has_class_token: bool) -> Any:
        norm_last = "fc_norm.weight" in self.weights
        usual = "cls" if has_class_token and not norm_last else "mean"
        pool = self.hints.pool or usual
        if has_class_token and "head.weight" in self.weights and not self.hints.pool:
            self.assume("pool", usual, "what its classifier reads")
        if pool == "cls" and "norm.weight" not in self.weights:
            self._rename({"^fc_norm": "norm"})  # for one token, the norm is the same after pooling
        return "mean_norm" if pool == "mean" and norm_last else pool

    def rotary(self) -> BackboneSpec:
        """Infer DINOv3's spec. The periods show the width of a head, and their powers' base."""
        periods = self.weights.pop("rope_embed.periods")
        usual = 100 ** (torch.arange(len(periods)) / len(periods))
        require(
            torch.allclose(periods, usual, rtol=0.01),  # they are stored in bf16
            "Its rotary positions have other periods than DINOv3's, which are powers of 100.",
        )
        names = {r"ls(\d).gamma": r"gamma_\1", "storage_tokens": "reg_token", "mlp.w3": "mlp.fc2"}
        self._rename(names | {r"mlp.w1\b": "mlp.fc1_g", "mlp.w2": "mlp.fc1_x"})
        weights, gated = self.weights, "blocks.0.mlp.fc1_g.weight" in self.weights
        for name in [name for name in weights if name.endswith("qkv.bias")]:
            q, k, v = (weights.pop(name) * weights.pop(f"{name}_mask", 1)).chunk(3)
            require(not k.any(), "Its keys have a bias. With rotary positions, timm has none.")
            weights |= {name.replace("qkv.", "q_"): q, name.replace("qkv.", "v_"): v}
        args = self._shape("fc1_g" if gated else "fc1")
        args |= {
            "num_heads": args["embed_dim"] // (4 * len(periods)),
            "qkv_bias": "blocks.0.attn.q_bias" in weights,
            "num_reg_tokens": weights["reg_token"].shape[1] if "reg_token" in weights else 0,
        }
        if gated:
            args |= {"swiglu_mlp": True, "swiglu_align_to": 1}
        if "blocks.0.gamma_1" not in weights:
            args["init_values"] = None
        side = 16 * args["patch_size"]
        size = self.hints.size or self.assume("size", (side, side), "unless you ask for another")
        view: Any = {"crop_pct": 1.0, "crop_mode": "squash", "interpolation": "bilinear"}
        return BackboneSpec("vit_base_patch16_dinov3_qkvb", args, size, self._pool(True), **view)

    def swin(self, shift_mask: torch.Tensor | None) -> BackboneSpec:
        weights, table = self.weights, "layers.{}.blocks.0.attn.relative_position_bias_table"
        require(table.format(0) in weights, "Give a SwinV2 as a timm folder, or by its hub name.")
        width, _, patch, _ = weights[STEM].shape
        stages = range(self._count(r"layers\.(\d+)\.blocks"))
        tables = [weights[table.format(i)] for i in stages]
        window = (math.isqrt(len(tables[0])) + 1) // 2
        args = {
            "patch_size": patch,
            "embed_dim": width,
            "depths": [self._count(rf"layers\.{i}\.blocks\.(\d+)\.") for i in stages],
            "num_heads": [table.shape[1] for table in tables],
            "window_size": window,
        }
        # The shift mask has an entry for each window of the first stage.
        windows = 2 ** (len(stages) - 1) if shift_mask is None else math.isqrt(len(shift_mask))
        square = (patch * window * windows,) * 2
        size = self.hints.size or self.assume("size", square, "by its windows")
        self.weights = with_current_names(weights)
        architecture, rule = "swin_tiny_patch4_window7_224", self._resize("geometric")
        return BackboneSpec(architecture, args, size, "mean", position_resize=rule)

    def _shape(self, first_of_mlp: str) -> dict[str, Any]:
        width, _, patch, _ = self.weights[STEM].shape
        hidden = len(self.weights[f"blocks.0.mlp.{first_of_mlp}.weight"])
        return {
            "patch_size": patch,
            "embed_dim": width,
            "depth": self._count(r"blocks\.(\d+)\."),
            "mlp_ratio": mlp_ratio(hidden, width),
        }

    def _heads(self, width: int) -> int:
        heads = self.hints.heads
        require(
            width % (heads or 64) == 0,
            f"A width of {width} does not divide into {heads or 'the usual'} heads. Add their "
            "number to the file's name, as in #heads=12.",
        )
        usual = 16 if width == 1280 else width // 64  # only ViT-H has wider heads
        return heads or self.assume("heads", usual, f"usual for a width of {width}")

    def _size(self, patch: int, counts: list[int]) -> Size:
        """Infer the image size in pixels from the possible patch `counts` of the position table."""

        def fits(size: Size) -> bool:
            rows, columns = (side / patch for side in size)
            return rows.is_integer() and columns.is_integer() and rows * columns in counts

        said, wanted, count = self.hints.size, self.hints.wanted_size, counts[0]
        if said and fits(said):
            return said
        if wanted and not said and fits(wanted):
            return self.assume("size", wanted, "the size that you gave fits its positions")
        grids = [(n, count // n) for n in range(1, count + 1) if count % n == 0]
        grids.sort(key=lambda grid: max(grid) / min(grid))
        sizes = [(rows * patch, columns * patch) for rows, columns in grids]
        given = said or wanted
        why = f"which {_format_size(given)} pixels do not give" if given else "which is no square"
        require(
            _is_square(count) and not said,
            f"It has positions for {count} patches of {patch} pixels, {why}. Add the size that it "
            f"was trained at to the file's name, as in #size={_format_size(sizes[0])}. These fit: "
            f"{some_of(list(map(_format_size, sizes)), 6)}.",
        )
        return self.assume("size", sizes[0], f"its {count} positions are taken for a square")

    def _resize(self, usual: str) -> Any:
        return self.hints.resize or self.assume("resize", usual, "for positions at other sizes")

    def _rename(self, names: dict[str, str]) -> None:
        for old, new in names.items():
            self.weights = {re.sub(old, new, name): t for name, t in self.weights.items()}

    def _count(self, pattern: str) -> int:
        return len({match[1] for name in self.weights if (match := re.match(pattern, name))})


def _is_square(count: int) -> bool:
    return math.isqrt(count) ** 2 == count


def _format_size(size: Size) -> str:
    return "{}x{}".format(*size)
