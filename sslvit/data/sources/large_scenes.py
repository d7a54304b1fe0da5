"""Reads a dataset's large TIFFs a part at a time, so that none is ever whole in memory."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from sslvit.data.images.files import extension
from sslvit.data.images.formats import tiff
from sslvit.data.images.raster import ValueRange
from sslvit.data.images.reading import UnreadableImage, unreadable_on_error
from sslvit.data.images.scenes import Scene, open_scenes
from sslvit.data.images.survey import Survey
from sslvit.data.images.tiff_files import open_tiff
from sslvit.data.sources.source import Source, Subset

LARGE = 1 << 24  # pixels
_SAMPLED_SIDE = 512


@contextmanager
def open_large(source: Source, sample: int) -> Iterator[Scene | None]:
    """Open a sample as a scene if it is a large TIFF in a folder, and else yield None."""
    path = source.path(sample)
    if not (path and _is_large_tiff(path)):
        yield None
        return
    with ExitStack() as files:
        with unreadable_on_error():
            scene, *others = files.enter_context(open_scenes(path))
        yield None if others else scene


def _is_large_tiff(path: str) -> bool:
    if extension(path) not in tiff.TIFF.extensions:
        return False
    with unreadable_on_error(), open_tiff(path) as opened:
        page = opened.file.pages.first
        return page.imagelength * page.imagewidth > LARGE


class Excerpts(Subset):
    """A dataset with only the middle of each large scene, which shows its bands and its scale."""

    def __init__(self, whole: Source) -> None:
        super().__init__(whole, whole.numbers(None))

    def iterate(self, samples: Sequence[int]) -> Iterator[bytes]:
        return (self._middle(sample) or self.whole.read(sample) for sample in samples)

    def spread(self, most: int) -> list[int]:
        return self.whole.spread(most)

    def survey(self, value_range: ValueRange | None = None) -> Survey:
        has_files = len(self) and self.whole.path(0)
        return Source.survey(self, value_range) if has_files else self.whole.survey(value_range)

    def _middle(self, sample: int) -> bytes | None:
        with suppress(UnreadableImage), open_large(self.whole, sample) as scene:
            if scene:
                with unreadable_on_error():
                    return tiff.encode(scene.box(*map(_middle_of, (scene.height, scene.width))))
        return None


def _middle_of(length: int) -> slice:
    start = max(length - _SAMPLED_SIDE, 0) // 2
    return slice(start, min(start + _SAMPLED_SIDE, length))
