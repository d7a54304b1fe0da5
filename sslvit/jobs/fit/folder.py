"""The folder that `sslvit fit` leaves."""

from pathlib import Path

from torch import Tensor

from sslvit.backbones.base import Backbone
from sslvit.interchange import tensors, timm_folder
from sslvit.interchange.provenance import store_provenance
from sslvit.jobs.folder import JobFolder
from sslvit.runtime import storage

_HELD_OUT = "held_out.safetensors"


class FitFolder(JobFolder):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.folds = path / "folds"  # their runs, and all on the pool, until the models exist
        self.finetuned = path / "finetuned"  # a MODEL
        self.selftrained = path / "selftrained"  # a MODEL
        self.student = path / "student"  # its run
        self.pool = path / "pool"  # which samples of DATA it holds, and each run's pseudo-labels
        self.parts += [self.folds, self.finetuned, self.selftrained, self.student, self.pool]

    def pool_file(self, name: str) -> Path:
        return self.pool / f"{name}.safetensors"

    def has_checkpoints(self) -> bool:
        return self.folds.exists() or self.finetuned.exists() or super().has_checkpoints()

    def remove_folds(self) -> None:
        if self.folds.exists():
            storage.remove_folder(self.folds)


def write_model(path: Path, model: Backbone, provenance: list[str], held_out: Tensor) -> None:
    """Write a MODEL, with the folds' calibrated logits [N, outputs] of the held-out images."""
    with storage.new_folder(path) as folder:
        timm_folder.write(model, folder)
        store_provenance(folder, provenance)
        tensors.write_tensors(folder / _HELD_OUT, {"logits": held_out})


def read_held_out(model: Path) -> Tensor:
    return tensors.read_tensors(model / _HELD_OUT)["logits"]
