"""Image files that were named one by one. They keep their order, and have no labels."""

import os
from collections import Counter
from pathlib import Path

from sslvit.data.sources.folder import Folder, number_classes


class ImageFiles(Folder):
    def __init__(self, name: str, files: list[str]) -> None:
        paths = [Path(file).parent.resolve() / Path(file).name for file in files]
        self.name = name
        self.root = Path(os.path.commonpath({path.parent for path in paths}))
        self.files = [path.relative_to(self.root).as_posix() for path in paths]
        self.shard_sizes = [len(files)]
        self.classes, self._labels = number_classes([None] * len(files))

        self._keys, seen = [], Counter[str]()
        for file in self.files:
            seen[file] += 1
            self._keys.append(file if seen[file] == 1 else f"{file}#{seen[file]}")

    def keys(self) -> list[str]:
        return self._keys
