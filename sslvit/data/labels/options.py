"""The flags that say where labels lie and how to read them. All commands and configs share them."""

import json
import os
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self, TypedDict

from sslvit.errors import require, suggestion

# The values of --task, with the kind of `Targets` that each takes.
KINDS = {"class": "classes", "tags": "tags", "regression": "numbers", "segmentation": "masks"}


class LabelKeywords(TypedDict, total=False):
    """`LabelOptions`, as the public functions take them."""

    labels: str | Path | list[str | Path] | None
    masks: str | Path | list[str | Path] | None
    task: str | None
    file_column: str | None
    label_column: str | None
    group_column: str | None
    multi_label: bool | None
    ignore_label: int | str | None
    mask_orientation: str | None


@dataclass(kw_only=True)
class LabelOptions:
    """None infers a column or the task. For a column, "none" takes none."""

    labels: str | list[str] | None = None  # one table or several
    masks: str | list[str] | None = None  # folders, or COCO files
    task: str | None = None
    file_column: str | None = None
    label_column: str | None = None
    group_column: str | None = None
    multi_label: bool | None = None
    ignore_label: str | None = None
    mask_orientation: str | None = None

    @property
    def tables(self) -> list[Path]:
        return _paths(self.labels)

    @property
    def mask_paths(self) -> list[Path]:
        return _paths(self.masks)

    def checked(self, may_hold_masks: bool = False) -> Self:
        """Refuse flags that contradict each other, and fill in those that follow from others.

        Args:
            may_hold_masks: Whether masks may come with the images, as they do in Parquet.
        """
        task = self.task and self.task.strip().lower()
        task = {"classification": "class", "classes": "class"}.get(task or "", task)
        require(
            task is None or task in KINDS,
            f"--task is {', '.join(KINDS)}, and not {task}.{suggestion(task or '', KINDS)}",
        )
        for table in self.tables:
            require(table.is_file(), f"{table} is no file. Give --labels a table.")
            require(
                not _is_coco(table),
                f"{table} holds COCO annotations, and is no table. Give it as --masks.",
            )
        require(self.tables or self.file_column is None, "--file-column needs --labels FILE.")
        require(
            self.mask_orientation in (None, "upright", "stored"),
            f"--mask-orientation is upright or stored, and not {self.mask_orientation}.",
        )
        if not (self.masks or may_hold_masks):
            self.refuse_mask_flags()
        require(
            task is None or self.multi_label in (None, task == "tags"),
            f"--task {task} contradicts --{'' if self.multi_label else 'no-'}multi-label. "
            "Give only one of them.",
        )
        if not self.mask_paths:
            tags = {"class": False, "tags": True}.get(task or "", self.multi_label)
            return replace(self, task=task, multi_label=tags)
        for path in self.mask_paths:
            require(
                path.exists(), f"No masks at {path}. Give --masks their folder, or a COCO file."
            )
            require(
                path.is_dir() or path.suffix.lower() == ".json",
                f"{path} is neither a folder nor a COCO file (.json). Give --masks one of those.",
            )
        require(
            len({path.is_dir() for path in self.mask_paths}) == 1,
            "--masks takes folders or COCO files, and not both. Pack each dataset with its own.",
        )
        require(
            self.label_column in (None, "none")
            and not self.multi_label
            and task in (None, "segmentation"),
            "With --masks, the masks are the labels. Leave out --label-column, --multi-label and "
            "--task.",
        )
        return replace(self, task=task, label_column="none")

    def refuse_column_flags(self) -> None:
        require(
            not self.group_column and self.label_column in (None, "none"),
            "--label-column and --group-column need --labels FILE.",
        )

    def refuse_mask_flags(self) -> None:
        require(self.ignore_label is None, "--ignore-label needs --masks DIR.")
        require(not self.mask_orientation, "--mask-orientation needs --masks DIR.")


def _paths(given: str | list[str] | None) -> list[Path]:
    several = [given] if isinstance(given, str | os.PathLike) else given
    return list(dict.fromkeys(Path(path).expanduser() for path in several or () if path))


def _is_coco(path: Path) -> bool:
    with suppress(OSError, ValueError):  # the table's reader says what is wrong
        if path.suffix.lower() == ".json" and b'"annotations"' in (text := path.read_bytes()):
            content = json.loads(text)
            return isinstance(content, dict) and {"images", "annotations"} <= content.keys()
    return False
