"""Training from Python."""

from collections.abc import Iterable
from pathlib import Path

from sslvit.run import runner
from sslvit.run.config import load_config
from sslvit.runtime import faults


@faults.explained_paths()
def train(config: str | Path, overrides: Iterable[str] = ()) -> Path:
    """Runs or resumes a config file or shipped recipe, and returns the run folder.

    `overrides` are as on the command line: `["data.train=shards", "train.epochs=10"]`.
    """
    return runner.run(load_config(config, overrides))
