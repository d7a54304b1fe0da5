import pytest

from sslvit.features import speed
from sslvit.jobs import scoring
from sslvit.run import budget, runner
from support import timm_folder

VIT = {"img_size": 32, "patch_size": 4, "embed_dim": 32, "depth": 3, "num_heads": 2}


@pytest.fixture
def untimed(monkeypatch):
    """A machine that embeds 100 images a second at 32 px, and a run of three steps."""
    monkeypatch.setattr(budget, "fit_to_minutes", lambda *_: 3)
    monkeypatch.setattr(speed, "images_per_second", lambda net, *_: 6400 / net.num_patches)
    monkeypatch.setattr(speed, "decoding_seconds", lambda *_: 1e-4)
    monkeypatch.setattr(scoring, "time_methods", lambda *_: (0.1, 1e-4))


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    folder = tmp_path_factory.mktemp("start")
    timm_folder(folder, "vit_tiny_patch16_224", num_classes=0, **VIT)
    return folder


@pytest.fixture
def runs(monkeypatch):
    """The config and the training keys of every run that a job starts."""
    seen, run = [], runner.run

    def recorded(config, data, **options):
        seen.append((config, set(data.train.keys())))
        return run(config, data, **options)

    monkeypatch.setattr(runner, "run", recorded)
    return seen
