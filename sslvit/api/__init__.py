"""The Python API. The commands are thin covers over it."""

from sslvit.api.adaptation import adapt as adapt
from sslvit.api.adaptation import distill as distill
from sslvit.api.inference import embed as embed
from sslvit.api.inference import load as load
from sslvit.api.inference import predict as predict
from sslvit.api.scoring import compare as compare
from sslvit.api.scoring import score_knn as score_knn
from sslvit.api.scoring import score_probe as score_probe
from sslvit.api.splitting import split as split
from sslvit.api.training import train as train
from sslvit.data.packing.pack import pack as pack
from sslvit.interchange.export import export as export
from sslvit.objectives.base import Objective as Objective
