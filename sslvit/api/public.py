"""The Python API. Results leave as plain JSON here, and the commands print the typed ones."""

import functools
import inspect
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from sslvit.api import inference, scoring
from sslvit.api.curating import audit as audit
from sslvit.api.curating import search as search
from sslvit.api.curating import select as select
from sslvit.api.inference import load as load
from sslvit.api.splitting import split as split
from sslvit.api.training import adapt as adapt
from sslvit.api.training import distill as distill
from sslvit.api.training import fit as fit
from sslvit.api.training import train as train
from sslvit.data.packing.pack import pack as pack
from sslvit.evaluation.comparison_result import ComparisonResult
from sslvit.interchange.export import export as export
from sslvit.objectives.base import Objective as Objective

P = ParamSpec("P")
T = TypeVar("T")
R = TypeVar("R")


def _public(function: Callable[P, T], convert: Callable[[T], R]) -> Callable[P, R]:
    """Return the function with its result converted, under its name in `sslvit`."""

    @functools.wraps(function)
    def converted(*args: P.args, **kwargs: P.kwargs) -> R:
        return convert(function(*args, **kwargs))

    returns = inspect.signature(convert).return_annotation
    signature = inspect.signature(function).replace(return_annotation=returns)
    converted.__module__, converted.__dict__["__signature__"] = "sslvit", signature
    return converted


score_knn = _public(scoring.score_knn, scoring.Evaluation.to_json)
score_probe = _public(scoring.score_probe, scoring.Evaluation.to_json)
compare = _public(scoring.compare, ComparisonResult.to_json)
embed = _public(inference.embed, inference.Embeddings.to_arrays)
predict = _public(inference.predict, inference.Predictions.to_list)
