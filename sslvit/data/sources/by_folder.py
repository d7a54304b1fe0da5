"""Tars without labels, whose members lie in a folder for each class."""

import unicodedata
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from sslvit.data.sources.folder import number_classes
from sslvit.data.sources.review import review
from sslvit.data.sources.shards import Shards
from sslvit.data.sources.source import Source
from sslvit.data.sources.subset import Subset
from sslvit.runtime.console import say

_MOST_SAMPLES = 5_000_000  # whose keys are read just to look for folders


class LabelledByFolder(Subset):
    def __init__(self, whole: Shards, folders: list[str]) -> None:
        super().__init__(whole, np.arange(len(whole)))
        self.classes, self._labels = number_classes(folders)

    def iterate(self, samples: Sequence[int]) -> Iterator[tuple[bytes, int]]:
        images = (data for data, _ in self.whole.iterate(samples))
        return zip(images, self._labels[list(samples)].tolist(), strict=True)

    def fingerprint(self) -> str:
        return self.whole.fingerprint()  # which covers the keys

    def unique_keys(self) -> list[str]:
        return self.whole.unique_keys()

    def labels(self) -> NDArray[np.int64]:
        return self._labels


def with_folder_labels(source: Source) -> Source:
    if not isinstance(source, Shards) or source.classes:
        return source
    if len(source) > _MOST_SAMPLES or not all(shard.version for shard in source.shards):
        return source  # too many, or with an index that has settled their labels
    parents = [key.removeprefix("./").rpartition("/")[0] for key in source.keys()]
    review(source.name, [], [], sorted({path.partition("/")[0] for path in parents} - {""}))
    folders = [unicodedata.normalize("NFC", path.rpartition("/")[2]) for path in parents]
    if not 1 < len(set(folders) - {""}) <= len(folders) / 2:
        return source
    say(f"{source.name} has no labels but its folders, which are taken for the classes.")
    return LabelledByFolder(source, folders)
