"""Any timm model that no other family takes, through timm's own interface alone."""

from dataclasses import replace
from typing import Any, Self

import timm
import torch
import torch.nn.functional as F
from timm.models import group_parameters
from torch import Tensor, nn

from sslvit.backbones.base import BUILD_ERRORS, Backbone, Features, Weights
from sslvit.backbones.fit import load_strictly
from sslvit.backbones.layers import last_map
from sslvit.backbones.spec import BackboneSpec, Pool
from sslvit.errors import InputError, require
from sslvit.runtime.console import say

# For the few models that have no `group_matcher`.
_USUAL_GROUPS = {
    "stem": "stem|patch_embed|pos_embed|cls_token",
    "blocks": [(r"\w+\.(\d+)\.blocks\.(\d+)", None), (r"(?!head)\w+\.(\d+)\.", (0,))],
}


class AnyTimm(Backbone):
    family = "timm model"
    timm_class, timm_modules = nn.Module, ()
    pools = ("own",)
    pretrains = False

    def measure(self) -> None:
        net, spec = self.net, self.spec
        self.dim, self._map = self._trace(spec)
        self._grid, _, self.patch_dim = self._map or ((1, 1), 0, self.dim)
        self.stride = max(1, round(spec.image_size[0] / self._grid[0]))
        first = net.feature_info[0]
        self.patch_size, self.stem_dim = first["reduction"], first["num_chs"]
        self.classifiers = _names(net.pretrained_cfg.get("classifier"))
        self.first_convs = _names(net.pretrained_cfg.get("first_conv"))
        # A parameter that none of timm's patterns names is grouped with the head, even if absent.
        net.register_parameter("_last", nn.Parameter())
        patterns = net.group_matcher() if hasattr(net, "group_matcher") else _USUAL_GROUPS
        self._layers = group_parameters(net, patterns, reverse=True)
        self._head_layer = self._layers.pop("_last")
        del net._last
        require(
            not (spec.attentive or spec.task == "masks")
            or (self._map and self.patch_dim == self.dim),
            f"The head of {spec.architecture} takes {self.dim} pooled features, which are not "
            "those of its patches, so it cannot hold an attentive head or one for masks. Use a "
            "linear head on whole images, or a model such as a ViT, ResNet or ConvNeXt.",
        )

    @classmethod
    def _trace(cls, spec: BackboneSpec) -> tuple[int, last_map.LastMap | None]:
        """The pooled width and the last map, by a pass that does no arithmetic."""
        net = cls.meta_net(spec).eval()
        try:
            with torch.device("meta"), torch.no_grad():
                features = net.forward_features(torch.zeros(2, *spec.input_size))
                pooled = net.forward_head(features, pre_logits=True)
        except BUILD_ERRORS as error:
            raise _bad_size(spec, error, ", or try a multiple of 32") from None
        require(
            pooled.ndim == 2,
            f"{spec.architecture} does not pool its features. Save it with a global_pool.",
        )
        return pooled.shape[1], last_map.find(net, features, spec.image_size)

    @classmethod
    def check(cls, spec: BackboneSpec) -> BackboneSpec:
        """A recipe's pooling and rule for resizing give way to the model's."""
        require(
            spec.pool != "cls",
            f"{spec.architecture} keeps its own pooling, and cannot pool by cls. Leave the "
            "pool unset.",
        )
        if spec.pool != "own":
            say(f"{spec.architecture} keeps its own pooling, in place of {spec.pool}.")
        return replace(spec, pool="own", position_resize=cls.position_resizes[0])

    @classmethod
    def model_args(cls, spec: BackboneSpec) -> dict[str, Any]:
        size = {"img_size": spec.image_size} if is_sized(spec.architecture) else {}
        return spec.args | size | {"in_chans": spec.channels}

    @classmethod
    def pool_of(cls, net: Any) -> Pool:
        return "own"

    @classmethod
    def create_net(cls, spec: BackboneSpec, weights: Weights | None = None, **more: Any) -> Any:
        args: Any = cls.model_args(spec) | {"num_classes": len(spec.classes)} | more
        net = timm.create_model(spec.architecture, **args)
        if weights is not None:
            load_strictly(net, weights)
        return net

    @classmethod
    def through_timm(cls, spec: BackboneSpec, weights: Weights, was: BackboneSpec) -> Weights:
        """As timm loads them for `spec`: under today's names, and with their positions resized."""
        # No other source is left to timm, so it fetches nothing.
        source: dict[str, Any] = dict.fromkeys(("url", "file", "hf_hub_id", "label_offset"))
        source |= {"state_dict": weights, "custom_load": False}
        source |= {"num_classes": len(was.classes), "input_size": was.input_size}
        net = cls.create_net(spec, pretrained=True, pretrained_cfg_overlay=source)
        return net.state_dict()

    @property
    def grid(self) -> tuple[int, int]:
        return self._grid

    @property
    def has_patches(self) -> bool:
        return self._map is not None

    def forward(
        self, images: Tensor, mask: Tensor | None = None, mask_token: Tensor | None = None
    ) -> Features:
        require(
            mask is None, f"{self.spec.architecture} cannot mask its patches. Use a ViT or Swin."
        )
        features = self.net.forward_features(images)
        pooled = self.net.forward_head(features, pre_logits=True)
        if self._map is None:
            return Features(pooled, pooled[:, None][:, :0], pooled[:, None][:, :0])
        tokens, prefix = last_map.tokens_of(self.net, features), self._map.prefix
        return Features(pooled, tokens[:, prefix:], tokens[:, :prefix])

    def fine_patches(self, images: Tensor) -> Tensor:
        return super().fine_patches(images) if self._map else self.pooled(images)[:, None, None]

    def logits(self, images: Tensor) -> Tensor:
        if self.attentive or self.spec.task == "masks":
            return super().logits(images)
        x = self.net.forward_features(images)
        with torch.autocast(images.device.type, enabled=False):
            x = x.float() if isinstance(x, Tensor) else [branch.float() for branch in x]
            logits = self.net.forward_head(x)
        return logits if isinstance(logits, Tensor) else logits[0]

    def blocks(self) -> list[Any]:
        """timm's groups of layers between the stem and the head, as names of parameters."""
        groups = range(1, self._head_layer)
        return [[name for name, its in self._layers.items() if its == i] for i in groups]

    def layer_of(self, name: str) -> int:
        return self._layers.get(name, self._head_layer)

    def in_stem(self, name: str) -> bool:
        return self.layer_of(name) == 0

    def never_decays(self, name: str) -> bool:
        return name in getattr(self.net, "no_weight_decay", set)()

    def weights_for(self, spec: BackboneSpec) -> Weights:
        if spec.image_size == self.image_size or not is_sized(spec.architecture):
            return self.net.state_dict()
        resized = replace(self.spec, image_size=spec.image_size)
        try:
            return self.through_timm(resized, self.net.state_dict(), self.spec)
        except BUILD_ERRORS as error:
            raise _bad_size(spec, error) from None

    def with_blank_head(self, weights: Weights, spec: BackboneSpec) -> Weights:
        """The head is whatever a model without classes lacks, such as LeViT's last BatchNorm."""
        body = self.meta_net(replace(spec, classes=())).state_dict()
        fresh = self.create_net(spec).state_dict() if spec.classes else {}
        for name in filter(self.in_head, fresh.keys() - body.keys()):
            fresh[name].zero_()
        return fresh | {name: weights[name] for name in body}

    def set_head(self, weight: Tensor, bias: Tensor) -> None:
        """It is tried out, since a few models do more with their features than one layer can."""
        layers, was_training = self.head_layers(), self.training
        fits = bool(layers) and all(layer.weight.numel() == weight.numel() for layer in layers)
        if fits:
            super().set_head(weight, bias)
        if fits and not self.attentive and self.spec.task != "masks":
            with torch.no_grad():
                images = self.shift.expand(1, *self.spec.input_size)
                found, own = self.eval().logits(images), layers[0].weight.flatten(1)
                expected = F.linear(self.pooled(images), own, bias.to(own))
            fits = bool((found - expected).abs().max() <= 1e-2 * expected.abs().max() + 1e-4)
            self.train(was_training)
        require(
            fits,
            f"The head of {self.spec.architecture} is not one linear layer, so it cannot hold a "
            "probe. Fine-tune it with objective.head=fresh.",
        )

    def set_drop_path(self, rate: float, rule: str = "linear") -> None:
        """It is timm's own, so the model is built anew."""
        try:
            if rate:
                self.net = self.create_net(self.spec, self.net.state_dict(), drop_path_rate=rate)
        except TypeError:
            say(f"{self.spec.architecture} has no stochastic depth for backbone.drop_path.")

    def train(self, mode: bool = True) -> Self:
        """A frozen BatchNorm keeps its statistics too."""
        super().train(mode)
        for module in self.modules():
            learns = [parameter.requires_grad for parameter in module.parameters(recurse=False)]
            if hasattr(module, "running_var") and learns and not any(learns):
                module.eval()
        return self


def is_sized(architecture: str) -> bool:
    """Whether timm builds it for one image size."""
    stock = timm.get_pretrained_cfg(architecture)
    return bool(stock and stock.fixed_input_size)


def _names(given: Any) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given or ())


def _bad_size(spec: BackboneSpec, error: Exception, cure: str = "") -> InputError:
    (height, width), why = spec.image_size, " ".join(str(error).split())[:120]
    return InputError(
        f"timm cannot fit {spec.architecture} to images of {height}x{width} ({why}). Use the "
        f"model's own size{cure}."
    )
