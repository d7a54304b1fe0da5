"""The Python API. The commands are thin covers over it."""

from sslvit.api.inference import embed, load, predict
from sslvit.api.scoring import compare, score_knn, score_probe
from sslvit.api.splitting import split
from sslvit.api.training import train
from sslvit.data.packing.pack import pack
from sslvit.interchange.export import export
from sslvit.objectives.base import Objective

__all__ = [
    "Objective",
    "compare",
    "embed",
    "export",
    "load",
    "pack",
    "predict",
    "score_knn",
    "score_probe",
    "split",
    "train",
]
