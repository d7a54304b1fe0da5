"""`train.resolutions`: early steps see smaller views, which cost less."""

from dataclasses import replace

from sslvit.backbones.base import Backbone
from sslvit.backbones.fit import check_side
from sslvit.backbones.spec import Size
from sslvit.data.loading.batches import Phase
from sslvit.errors import require
from sslvit.objectives.base import Objective


def phases_of(objective: Objective, sides: list[int] | None) -> list[Phase]:
    """One for each equal share of the run."""
    decoder, backbone = objective.image_decoder(), objective.backbone
    if not sides:
        return [Phase(decoder, objective.transform())]
    own = min(backbone.image_size)
    require(
        sides[-1] == own,
        f"train.resolutions must end with {own}, the side that the backbone is scored at. Change "
        "it or backbone.image_size, or set train.resolutions=null.",
    )
    phases = []
    for side in sides:
        needed = decoder.resolution and decoder.resolution.scaled(side / own)
        transform = objective.transform_at(_size(side, backbone))
        phases.append(Phase(replace(decoder, resolution=needed), transform))
    return phases


def _size(side: int, backbone: Backbone) -> Size:
    """`side` is the shorter one. The other keeps the backbone's shape, in whole patches."""
    stride, own = backbone.stride, min(backbone.image_size)
    why = f"(train.resolutions) does not divide by the backbone's stride of {stride}"
    check_side(side, lambda n: n % stride == 0, why)
    rows, columns = (round(patches * side / own) for patches in backbone.grid)
    return rows * stride, columns * stride
