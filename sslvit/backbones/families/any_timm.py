"""Any timm model that no other family takes, through timm's own interface alone."""

from dataclasses import replace
from typing import Any, NamedTuple, Self

import timm
import torch
import torch.nn.functional as F
from timm.models import group_parameters
from torch import Tensor, nn

from sslvit.backbones.base import BUILD_ERRORS, Backbone, Features, Weights
from sslvit.backbones.spec import BackboneSpec, Pool, Size, load_strictly
from sslvit.errors import InputError, require
from sslvit.runtime.console import say

# For the few models that have no `group_matcher`.
_USUAL_GROUPS = {
    "stem": "stem|patch_embed|pos_embed|cls_token",
    "blocks": [(r"\w+\.(\d+)\.blocks\.(\d+)", None), (r"(?!head)\w+\.(\d+)\.", (0,))],
}


class FeatureMap(NamedTuple):
    grid: Size
    prefix: int  # tokens before the patches
    width: int


class AnyTimm(Backbone):
    family = "timm model"
    timm_class, timm_modules = nn.Module, ()
    pools = ("own",)
    pretrains = False

    def read_shape(self) -> None:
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
        patches_fit_head = self._map and self.patch_dim == self.dim
        require(
            not (spec.attentive or spec.predicts_masks) or patches_fit_head or spec.decoder,
            f"The head of {spec.architecture} takes {self.dim} pooled features, which are not "
            "those of its patches, so it cannot hold an attentive head or one for masks. Use a "
            "linear head on whole images, or a model such as a ViT, ResNet or ConvNeXt.",
        )

    @classmethod
    def _trace(cls, spec: BackboneSpec) -> tuple[int, FeatureMap | None]:
        """Return the pooled width and the last feature map, from a pass on the meta device."""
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
        return pooled.shape[1], _last_map(net, features, spec.image_size)

    @classmethod
    def check(cls, spec: BackboneSpec) -> BackboneSpec:
        """Replace a recipe's pooling and position resizing with the model's own."""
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
        args: Any = cls.model_args(spec) | {"num_classes": spec.linear_outputs} | more
        net = timm.create_model(spec.architecture, **args)
        if weights is not None:
            load_strictly(net, weights)
        return net

    @classmethod
    def load_through_timm(
        cls, spec: BackboneSpec, weights: Weights, saved_as: BackboneSpec
    ) -> Weights:
        """Return `weights` as timm loads them for `spec`: renamed, and with positions resized."""
        # No other source is left to timm, so it fetches nothing.
        source: dict[str, Any] = dict.fromkeys(("url", "file", "hf_hub_id", "label_offset"))
        source |= {"state_dict": weights, "custom_load": False}
        source |= {"num_classes": saved_as.linear_outputs, "input_size": saved_as.input_size}
        net = cls.create_net(spec, pretrained=True, pretrained_cfg_overlay=source)
        return net.state_dict()

    @property
    def grid(self) -> Size:
        return self._grid

    @property
    def has_patches(self) -> bool:
        return self._map is not None

    def forward(
        self, images: Tensor, mask: Tensor | None = None, mask_token: Tensor | None = None
    ) -> Features:
        name = self.spec.architecture
        require(mask is None, f"{name} cannot mask its patches. Use a ViT or Swin.")
        features = self.net.forward_features(images)
        pooled = self.net.forward_head(features, pre_logits=True)
        if self._map is None:
            return Features(pooled, pooled[:, None][:, :0], pooled[:, None][:, :0])
        tokens, prefix = tokens_of(self.net, features), self._map.prefix
        return Features(pooled, tokens[:, prefix:], tokens[:, :prefix])

    def fine_patches(self, images: Tensor) -> Tensor:
        return super().fine_patches(images) if self._map else self.pooled(images)[:, None, None]

    def logits(self, images: Tensor) -> Tensor:
        if self.attentive or self.decoder or self.spec.predicts_masks:
            return super().logits(images)
        x = self.net.forward_features(images)
        with torch.autocast(images.device.type, enabled=False):
            x = x.float() if isinstance(x, Tensor) else [branch.float() for branch in x]
            logits = self.net.forward_head(x)
        return logits if isinstance(logits, Tensor) else logits[0]

    def blocks(self) -> list[Any]:
        """Return timm's groups of layers between the stem and the head, as parameter names."""
        groups = range(1, self._head_layer)
        return [[name for name, layer in self._layers.items() if layer == i] for i in groups]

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
            return self.load_through_timm(resized, self.net.state_dict(), self.spec)
        except BUILD_ERRORS as error:
            raise _bad_size(spec, error) from None

    def with_blank_head(self, weights: Weights, spec: BackboneSpec) -> Weights:
        """Renew all that a model without classes lacks, such as LeViT's last BatchNorm."""
        body = self.meta_net(replace(spec, classes=())).state_dict()
        fresh = self.create_net(spec).state_dict() if spec.linear_outputs else {}
        for name in filter(self.in_head, fresh.keys() - body.keys()):
            fresh[name].zero_()
        return fresh | {name: weights[name] for name in body}

    def set_head(self, weight: Tensor, bias: Tensor) -> None:
        """Set the head and try it out, since a few models' heads do more than one layer can."""
        layers, was_training = self.head_layers(), self.training
        fits = bool(layers) and all(layer.weight.numel() == weight.numel() for layer in layers)
        if fits:
            super().set_head(weight, bias)
        if fits and not self.attentive and not self.spec.predicts_masks:
            with torch.no_grad():
                images = self.shift.expand(1, *self.spec.input_size)
                logits, stored = self.eval().logits(images), layers[0].weight.flatten(1)
                expected = F.linear(self.pooled(images), stored, bias.to(stored))
            fits = bool((logits - expected).abs().max() <= 1e-2 * expected.abs().max() + 1e-4)
            self.train(was_training)
        require(
            fits,
            f"The head of {self.spec.architecture} is not one linear layer, so it cannot hold a "
            "probe. Fine-tune it with objective.head=fresh.",
        )

    def set_drop_path(self, rate: float, rule: str = "linear") -> None:
        """Rebuild the model with timm's own stochastic depth."""
        try:
            if rate:
                self.net = self.create_net(self.spec, self.net.state_dict(), drop_path_rate=rate)
        except TypeError:
            say(f"{self.spec.architecture} has no stochastic depth for backbone.drop_path.")

    def train(self, mode: bool = True) -> Self:
        """Set the mode, but let a frozen BatchNorm keep its statistics."""
        super().train(mode)
        for module in self.modules():
            learns = [parameter.requires_grad for parameter in module.parameters(recurse=False)]
            if hasattr(module, "running_var") and learns and not any(learns):
                module.eval()
        return self


def is_sized(architecture: str) -> bool:
    """Return whether timm builds the architecture for one fixed image size."""
    stock = timm.get_pretrained_cfg(architecture)
    return bool(stock and stock.fixed_input_size)


def tokens_of(net: Any, features: Any) -> Tensor:  # [B, P + L, width]
    """Flatten NCHW, NHWC or NLC features into tokens. Of several branches, take the last."""
    x = features if isinstance(features, Tensor) else features[-1]
    if x.ndim == 3:
        return x
    return x.flatten(1, 2) if _channels_last(net) else x.flatten(2).mT


def _names(given: Any) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given or ())


def _bad_size(spec: BackboneSpec, error: Exception, cure: str = "") -> InputError:
    (height, width), why = spec.image_size, " ".join(str(error).split())[:120]
    return InputError(
        f"timm cannot fit {spec.architecture} to images of {height}x{width} ({why}). Use the "
        f"model's own size{cure}."
    )


def _last_map(net: Any, features: Any, size: Size) -> FeatureMap | None:
    """Return the layout of `features` for images of `size`, or None if they form no grid."""
    x = features if isinstance(features, Tensor) else features[-1]
    _, count, width = tokens_of(net, x).shape
    if x.ndim == 4:
        rows, columns = x.shape[1:3] if _channels_last(net) else x.shape[2:]
        return FeatureMap((rows, columns), 0, width)

    def misfit(candidate: FeatureMap) -> int:
        return abs(candidate.grid[0] * size[1] - candidate.grid[1] * size[0])

    # Tokens do not show their rows, so take the grid that has the image's shape.
    prefixes = [net.num_prefix_tokens] if hasattr(net, "num_prefix_tokens") else [0, 1]
    maps = [
        FeatureMap((rows, (count - prefix) // rows), prefix, width)
        for prefix in prefixes
        for rows in range(1, count - prefix + 1)
        if (count - prefix) % rows == 0 and count > 2  # PiT shows only its class tokens
    ]
    best = min(maps, key=misfit, default=None)
    return best if best and misfit(best) < sum(size) else None  # each side may be rounded


def _channels_last(net: Any) -> bool:
    return getattr(net, "output_fmt", None) == "NHWC"
