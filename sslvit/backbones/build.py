"""From a spec, or from another backbone, to a ViT or a Swin."""

from dataclasses import replace

from sslvit.backbones.base import Backbone
from sslvit.backbones.spec import BackboneSpec, Pool, PositionResize, Size
from sslvit.backbones.swin import Swin
from sslvit.backbones.vit import ViT


def create(spec: BackboneSpec) -> Backbone:
    return Swin(spec) if spec.is_swin else ViT(spec)


def adapt(
    backbone: Backbone,
    image_size: Size | None = None,
    pool: Pool | None = None,
    position_resize: PositionResize | None = None,
) -> Backbone:
    """The same weights at another image size or pooling."""
    spec = backbone.spec
    if image_size not in (None, spec.image_size):
        spec = backbone.spec_at(image_size)
    spec = replace(
        spec, pool=pool or spec.pool, position_resize=position_resize or spec.position_resize
    )
    if spec == backbone.spec:
        return backbone
    other = create(spec)
    other.load_weights(backbone.weights_for(other))
    return other
