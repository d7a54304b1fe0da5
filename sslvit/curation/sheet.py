"""The folder that `select` hands to whoever labels: a sheet, viewable copies and a page."""

import csv
import io
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from PIL import Image

from sslvit import report
from sslvit.curation.rounds import Round
from sslvit.data.images.reading import is_past_8_bits, open_image
from sslvit.data.labels.tables.columns import BY_CHANCE, GROUP
from sslvit.data.sources.folder import ImageFolder
from sslvit.data.sources.source import Source
from sslvit.errors import InputError, require
from sslvit.evaluation.output_files import write_table
from sslvit.evaluation.viewer import Viewer
from sslvit.runtime import outputs, partials, storage

_COPIED = {"JPEG": ".jpg", "PNG": ".png"}  # formats that every viewer shows
_SYSTEM_FILES = ".DS_Store", "Thumbs.db"  # that looking at a folder leaves in it
_MOST_SHOWN, _SIDE = 1000, 192  # pictures on the page, and their pixels
_LONGEST_STEM = 40


@dataclass(frozen=True)
class SheetFolder:
    path: Path

    @property
    def sheet(self) -> Path:
        return self.path / "labels.csv"

    @property
    def images(self) -> Path:
        return self.path / "images"

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    def check(self, data: Source) -> None:
        """Refuse a folder that anyone has worked in, or whose copies would join the dataset."""
        require(
            not (
                isinstance(data, ImageFolder)
                and self.path.resolve().is_relative_to(data.root.resolve())
            ),
            f"{self.path} lies within {data.name}, so its copies would count as your images. Give "
            "--out a folder outside.",
        )
        files, kinds = self._files(), {self.sheet: outputs.SHEET, self.report: outputs.REPORT}
        if self.sheet in files:  # A copy that is moved or renamed may have been labelled that way.
            self._check_untouched(self.sheet, outputs.SHEET)
            with self.sheet.open(encoding="utf-8-sig", newline="") as stream:
                kinds |= {self.images / row["copy"]: outputs.COPY for row in csv.DictReader(stream)}
        for file in files:
            self._check_untouched(file, kinds.get(file))
        storage.make_folder(self.path)

    def write(self, chosen: Round, viewer: Viewer) -> None:
        """Write the sheet last, so that it never names a picture that is not there."""
        self.check(viewer.source)
        self.sheet.unlink(missing_ok=True)
        for file in self._files():
            file.unlink()
        keys, digits, names = viewer.source.keys(), len(str(len(chosen.samples))), []
        for number, sample in enumerate(chosen.samples, 1):
            content, suffix = _viewable(viewer, sample)
            stem = re.sub(r"[^\w-]+", "_", PurePosixPath(keys[sample]).stem)[-_LONGEST_STEM:]
            names.append(f"{number:0{digits}}_{stem}{suffix}")
            with outputs.new_file(self.images / names[-1], outputs.COPY) as partial:
                partial.write_bytes(content)

        shown = zip(chosen.samples[:_MOST_SHOWN], names, strict=False)
        tiles = [(viewer.uri(sample, _SIDE), name, keys[sample]) for sample, name in shown]
        with outputs.new_file(self.report, outputs.REPORT) as partial:
            title = f"sslvit select {viewer.source.name}"
            report.render("select.html", partial, name=title, round=chosen, tiles=tiles)
        marks = ["yes" if sample in chosen.by_chance else "no" for sample in chosen.samples]
        columns = {
            "file": [keys[sample] for sample in chosen.samples],
            "label": [""] * len(names),
            "copy": names,
            BY_CHANCE: marks,
        }
        if (groups := viewer.source.groups()) and any(groups[i] for i in chosen.samples):
            columns[GROUP] = [groups[sample] for sample in chosen.samples]
        write_table(self.sheet, outputs.SHEET, list(columns), zip(*columns.values(), strict=True))

    def _check_untouched(self, file: Path, kind: str | None) -> None:
        with suppress(InputError):
            if kind and file.stat().st_size:
                return outputs.check(file, kind)
        raise InputError(
            f"{file} may hold someone's work, so nothing in {self.path} is replaced. Give --out a "
            "new folder. For the next round, give the filled sheet as --labels too."
        )

    def _files(self) -> list[Path]:
        files = (path for path in self.path.rglob("*") if not path.is_dir())
        return sorted(
            path for path in files if not path.name.endswith((*_SYSTEM_FILES, partials.SUFFIX))
        )


def _viewable(viewer: Viewer, sample: int) -> tuple[bytes, str]:
    """Return a file's own bytes if any viewer shows them rightly, or else a PNG, and the suffix."""
    data, stream = viewer.source.read(sample), io.BytesIO()
    image = open_image(data)[0]
    if isinstance(image, Image.Image) and image.format in _COPIED and not is_past_8_bits(image):
        return data, _COPIED[image.format]
    viewer.image(sample).save(stream, "png", compress_level=3)
    return stream.getvalue(), ".png"
