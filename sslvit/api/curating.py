"""Looking at a dataset through its features: `audit`, `select` and `search`."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Unpack

import numpy as np

from sslvit.api.opening import PRETRAINED, ImageSize, as_options, start_ranks, with_shared_arguments
from sslvit.backbones.spec import height_and_width
from sslvit.curation import audit as auditing
from sslvit.curation import audit_page, rounds
from sslvit.curation.features import Embedder
from sslvit.curation.sheet import SheetFolder
from sslvit.data.labels.attach import with_groups, with_labels
from sslvit.data.labels.options import LabelKeywords, LabelOptions
from sslvit.data.loading.order import Ints
from sslvit.data.sources.opening import Data, open_data
from sslvit.data.sources.source import Source, Subset
from sslvit.errors import require
from sslvit.evaluation import labels
from sslvit.evaluation.output_files import write_table
from sslvit.evaluation.viewer import Viewer
from sslvit.features import fitting, neighbours
from sslvit.features.extraction import SMALLER_JOB, Extractor
from sslvit.runtime import distributed, faults, outputs, storage
from sslvit.runtime.console import quiet, say
from sslvit.runtime.storage import Json

SEARCH_COLUMNS = "query", "rank", "key", "similarity"
_NEAREST = 10


@faults.explained(SMALLER_JOB)
@faults.explained_paths()
@with_shared_arguments
def audit(
    data: Data,
    val: Data | None = None,
    *,
    model: str | Path = PRETRAINED,
    image_size: ImageSize = None,
    out: str | Path = "runs/audit",
    bands: Sequence[int] | None = None,
    precision: str = "auto",
    workers: int | None = None,
    **label_options: Unpack[LabelKeywords],
) -> Json:
    """Find unreadable, blank, copied, leaked and odd images and wrong labels. Return the counts.

    Args:
        val: Other images, which are checked for leaks from `data`.
        image_size: Pixels, as 224, "224x320" or (224, 320). By default the images decide.
        out: The folder for `report.html`, `issues.csv` and `result.json`.
    """
    folder = _folder(out)
    page, table, counts = folder / "report.html", folder / "issues.csv", folder / "result.json"
    with start_ranks(precision, workers) as extractor:
        for path, kind in (
            (page, outputs.REPORT),
            (table, outputs.ISSUES),
            (counts, outputs.SCORE),
        ):
            outputs.check(path, kind)
        sources = [open_data(data)] + ([] if val is None else [open_data(val, "--val")])
        embedder = _open_model(model, sources, image_size, bands, extractor)
        source, *others = with_labels(sources, as_options(label_options), required=False)
    found = auditing.run(source, others[0] if others else None, embedder)

    def write() -> Json:
        assert found
        result = {"model": str(model), "image_size": list(embedder.backbone.image_size)}
        write_table(table, outputs.ISSUES, auditing.COLUMNS, found.rows())
        outputs.write_score(counts, result | found.to_json())
        with outputs.new_file(page, outputs.REPORT) as unfinished:
            audit_page.write(unfinished, found, embedder.backbone, str(model))
        say(f"{audit_page.summary(found)}\nThe report is {page}, and the table {table}.")
        return storage.read_json(counts)

    return distributed.on_main(extractor.world, write, reads_data=True)


@faults.explained(SMALLER_JOB)
@faults.explained_paths()
@with_shared_arguments
def select(
    data: Data,
    count: int,
    labelled: Data | None = None,
    *,
    model: str | Path = PRETRAINED,
    image_size: ImageSize = None,
    seed: int = 0,
    out: str | Path = "runs/select",
    bands: Sequence[int] | None = None,
    precision: str = "auto",
    workers: int | None = None,
    **label_options: Unpack[LabelKeywords],
) -> list[str]:
    """Choose the images that are most worth labelling, and return their keys, best first.

    Args:
        count: How many to choose.
        labelled: The images that have a label so far, if those are not named by `labels`.
        image_size: Pixels, as 224, "224x320" or (224, 320). By default the images decide.
        seed: Decides which images are drawn at random.
        out: The folder for `labels.csv`, `images/` and `report.html`.
    """
    require(count > 0, f"--count is how many images to choose, so 1 or more, and not {count}.")
    folder, options = SheetFolder(_folder(out)), as_options(label_options)
    with start_ranks(precision, workers) as extractor:
        source = open_data(data)
        keys = source.keys()
        require(
            len(set(keys)) == len(keys),
            f"Some images in {source.name} share a key, so a sheet could not name them.",
        )
        folder.check(source)
        known, unlabelled = _labelled_so_far(source, labelled, options)
        rounds.check_count(source, count, len(source) - len(unlabelled))
        others = [known] if known and labelled is not None else []
        embedder = _open_model(model, [source, *others], image_size, bands, extractor)
    chosen = rounds.choose(source, unlabelled, known, count, seed, embedder)
    with quiet():  # about tables that were reported above
        viewer = Viewer(with_groups(source, options), embedder.backbone)
    distributed.on_main(extractor.world, lambda: folder.write(chosen, viewer), reads_data=True)
    say(
        f"Chose {count:,} images, {len(chosen.by_chance):,} of them at random. Look at them in "
        f"{folder.report} or {folder.images}, and fill in the labels of {folder.sheet}."
    )
    return [keys[sample] for sample in chosen.samples]


@faults.explained(SMALLER_JOB)
@faults.explained_paths()
@with_shared_arguments
def search(
    data: Data,
    query: Data,
    *,
    count: int | None = None,
    model: str | Path = PRETRAINED,
    image_size: ImageSize = None,
    out: str | Path | None = None,
    bands: Sequence[int] | None = None,
    precision: str = "auto",
    workers: int | None = None,
) -> list[Json]:
    """Return the nearest images to each query, as rows of `query`, `rank`, `key` and `similarity`.

    Args:
        query: One image or several, in any form that `data` takes.
        count: How many to find for each. By default ten.
        image_size: Pixels, as 224, "224x320" or (224, 320). By default the images decide.
        out: A CSV file that also gets the rows.
    """
    path = None if out is None else Path(out).expanduser()
    with start_ranks(precision, workers) as extractor:
        source, queries = open_data(data), open_data(query, "QUERY")
        require(
            count is None or 0 < count <= len(source),
            f"{source.name} has {len(source):,} images, so --count is from 1 to that, not {count}.",
        )
        if path:
            outputs.check(path, outputs.NEIGHBOURS)
        embedder = _open_model(model, [source, queries], image_size, bands, extractor)
    asked = embedder(queries)  # first, since an unreadable query ends the command
    bank, dim = embedder(source), embedder.backbone.dim
    k, device = min(count or _NEAREST, len(bank.samples)), extractor.world.device
    similarities, index = neighbours.nearest(
        asked.values[:, -dim:], bank.values[:, -dim:], k, device
    )
    names, keys = queries.unique_keys(), source.unique_keys()
    rows = [
        (names[sample], rank + 1, keys[bank.samples[row]], min(similarity, 1.0))
        for sample, *found in zip(asked.samples, index.tolist(), similarities.tolist(), strict=True)
        for rank, (row, similarity) in enumerate(zip(*found, strict=True))
    ]
    if path:
        distributed.on_main(
            extractor.world, partial(write_table, path, outputs.NEIGHBOURS, SEARCH_COLUMNS, rows)
        )
    return [dict(zip(SEARCH_COLUMNS, row, strict=True)) for row in rows]


def _labelled_so_far(
    source: Source, labelled: Data | None, options: LabelOptions
) -> tuple[Source | None, Ints]:
    """Return any images that have a label, and the samples of `source` that have none."""
    everything = np.arange(len(source))
    if labelled is not None:
        (given,) = with_labels([open_data(labelled, "--labelled")], options)
        return Subset(given, np.flatnonzero(labels.required_targets(given).known)), everything
    (given,) = with_labels([source], options, required=False)
    is_known, is_named = given.targets().known, bool(options.labels or options.masks)
    if is_known.all() and (not is_named or given.targets().digest() == source.targets().digest()):
        say(f"All of {source.name} has labels already, such as its subfolders. They are ignored.")
        return None, everything
    known = Subset(given, everything[is_known]) if is_known.any() else None
    return known, everything[~is_known]


def _folder(out: str | Path) -> Path:
    require(str(out), "--out is empty. Name a folder.")
    return Path(out).expanduser()


def _open_model(
    model: str | Path,
    sources: list[Source],
    image_size: ImageSize,
    bands: Sequence[int] | None,
    extractor: Extractor,
) -> Embedder:
    """Fit a model to the first source, and refuse any other that it would then misread."""
    size = None if image_size is None else height_and_width(image_size)
    embedder = Embedder.open(model, sources[0], size, tuple(bands or ()) or None, extractor)
    for other in sources[1:]:
        fitting.check_second_dataset(embedder.backbone.spec, sources[0], other)
    return embedder
