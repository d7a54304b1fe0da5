"""Puts as many of a model's layers in 8 bits as leave its predictions unchanged."""

from collections.abc import Callable
from functools import partial

import numpy as np
import onnx
import torch
from onnxscript import ir
from torch import Tensor

from sslvit.errors import RunError
from sslvit.interchange import snippet
from sslvit.interchange.agreement import Agreement, Reference
from sslvit.interchange.int8_graph import Int8Graph, Precision, session_of
from sslvit.runtime.console import Progress

Precisions = dict[str, Precision]  # by layer
_SHARES = (0.125, 0.25, 0.5, 0.75, 0.9)  # of the weights, that are tried in a higher precision
_RANKING_IMAGES = 4


def quantise(model: ir.Model, reference: Reference) -> tuple[ir.Model, str]:
    """Return the model in int8, and in a few sentences how it agrees with the one in fp32."""
    # Rounding that suits made-up pictures would pass the check, and fail on real ones.
    made_up = reference.images.made_up
    graph = Int8Graph(ir.to_proto(model), reference.images.calibration(), typical=not made_up)
    precisions, check = _search(graph, reference)
    if not check.passes:
        raise RunError(
            f"This model cannot keep its answers in int8. With {_float_share(graph, precisions)} "
            f"of its weights left in float, {check.summary} So nothing was written. "
            f"Export it without --int8{', or give its images with --data' * made_up}."
        )
    fast = sum(precision == "int8" for precision in precisions.values())
    return ir.from_proto(graph.build(precisions)), (
        f"In int8, {check.summary} Of its {len(precisions)} layers, {fast} compute in 8 bits, and "
        f"{_float_share(graph, precisions)} of their weights stay in float."
    )


def _search(graph: Int8Graph, reference: Reference) -> tuple[Precisions, Agreement]:
    """Try precisions from fast through small to neither. Return the first to pass, or the last."""

    def attempt(precisions: Precisions) -> tuple[Precisions, Agreement]:
        return precisions, reference.compare(_runner(graph.build(precisions), reference))

    small: Precisions = dict.fromkeys(graph.nodes, "int8 weights")
    # Rounded activations magnify the least difference between the card's pixels and ours.
    linear = graph.linear if snippet.is_exact(reference.backbone.spec) else []
    fast: Precisions = small | dict.fromkeys(linear, "int8")
    if linear and (first := attempt(fast))[1].passes:
        return first
    last = attempt(small)
    if last[1].passes:
        for layers in _most_sensitive(graph, reference, linear, "int8"):
            if (mixed := attempt(fast | dict.fromkeys(layers, "int8 weights")))[1].passes:
                return mixed
        return last
    for layers in _most_sensitive(graph, reference, list(small), "int8 weights"):
        if (last := attempt(small | dict.fromkeys(layers, "fp16 weights")))[1].passes:
            return last
    # Made-up pictures cannot show that int8 is unfit, only fail to show that it is safe.
    return attempt(dict.fromkeys(small, "fp16 weights")) if reference.images.made_up else last


def _most_sensitive(
    graph: Int8Graph, reference: Reference, layers: list[str], precision: Precision
) -> list[list[str]]:
    """Return growing lists of the layers that do the most harm per weight in that precision."""
    if not layers:
        return []
    images = torch.cat([reference.images[i] for i in range(_RANKING_IMAGES)])
    expected = _runner(graph.model, reference)(images)
    harm = {}
    with Progress("Finding sensitive layers", len(layers)) as progress:
        for name in layers:
            actual = _runner(graph.build({name: precision}), reference)(images)
            errors = (actual - expected) / reference.spread
            harm[name] = float(errors.square().mean()) / graph.size(name)
            progress.advance(1)
    ranked = sorted(layers, key=lambda name: -harm[name])
    ends = np.cumsum([graph.size(name) for name in ranked])
    counts = {int(np.sum(ends <= share * ends[-1])) for share in _SHARES} - {0}
    return [ranked[:count] for count in sorted(counts)]


def _runner(model: onnx.ModelProto, reference: Reference) -> Callable[[Tensor], Tensor]:
    """Return a function from images to the logits, or without a head to the features."""
    run = partial(session_of(model).run, ["logits" if reference.has_head else "features"])
    return lambda images: torch.from_numpy(run({"images": images.numpy()})[0])


def _float_share(graph: Int8Graph, precisions: Precisions) -> str:
    kept = sum(graph.size(name) for name in precisions if precisions[name] == "fp16 weights")
    return f"{kept / max(sum(map(graph.size, precisions)), 1):.0%}"
