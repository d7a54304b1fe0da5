"""timm's SwinV2: cosine attention, and position biases that a small network computes."""

from dataclasses import replace
from typing import Any

from timm.models import SwinTransformerV2

from sslvit.backbones.base import Weights
from sslvit.backbones.families.swin import Swin
from sslvit.backbones.layers.shifted_windows import AnySizeV2Block
from sslvit.backbones.spec import BackboneSpec, Size


class SwinV2(Swin):
    family = "SwinV2"
    timm_class, timm_modules = SwinTransformerV2, ("swin_transformer_v2",)
    block_class = AnySizeV2Block

    def spec_at(self, size: Size, window: int | None = None) -> BackboneSpec:
        """Also keep each offset's bias in another window, as the authors do to fine-tune."""
        spec = super().spec_at(size, window)
        if spec == self.spec:
            return spec
        return replace(spec, args=spec.args | {"pretrained_window_sizes": self.learned_windows()})

    def learned_windows(self) -> list[Any]:
        """Return the window that scales each stage's offsets: a side, or [h, w] if not square."""
        attentions = [stage.blocks[0].attn for stage in self.net.layers]
        windows = [
            each.pretrained_window_size if each.pretrained_window_size[0] else each.window_size
            for each in attentions
        ]
        return [h if h == w else [h, w] for h, w in windows]

    def weights_for(self, spec: BackboneSpec) -> Weights:
        return self.net.state_dict()

    def never_decays(self, name: str) -> bool:
        return "cpb_mlp" in name or "logit_scale" in name
