"""A model's masks for a dataset, each at its image's own size, and their score."""

import os
import zlib
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from accelerate.utils import gather_object
from torch import Tensor

from sslvit.backbones.base import Backbone
from sslvit.backbones.spec import Size
from sslvit.data.images.decoder import Decoder, size_of
from sslvit.data.images.reading import UnreadableImage, unreadable_on_error
from sslvit.data.images.scenes import Scene
from sslvit.data.sources.large_scenes import Excerpts, open_large
from sslvit.data.sources.source import Source
from sslvit.data.targets import Mask
from sslvit.data.transforms.crops import as_tensor
from sslvit.errors import RunError
from sslvit.evaluation import pictures
from sslvit.evaluation.labels import Labelled
from sslvit.evaluation.specks import without_specks
from sslvit.features import embedding, windows
from sslvit.features.extraction import SMALLER_JOB, Extractor, Pass
from sslvit.features.row_file import temporary_file
from sslvit.report import as_uri
from sslvit.report.scores import ScoreSection
from sslvit.runtime import distributed, faults
from sslvit.runtime.console import Progress
from sslvit.tasks.score import Score
from sslvit.tasks.segmentation import compare_masks, mask_of

_IMAGES_PER_TURN = 8  # of each rank, before all exchange their masks


class PackedMask(NamedTuple):
    """A mask that is kept compressed, which most shrink to a hundredth."""

    shape: Size
    confidence: float  # the mean over the pixels
    data: bytes

    @staticmethod
    def pack(strips: Iterable[Mask]) -> bytes:
        packer = zlib.compressobj(1)
        return b"".join([*(packer.compress(strip.tobytes()) for strip in strips), packer.flush()])

    def strips(self, rows: int) -> Iterator[Mask]:
        unpacker, rest, (height, width) = zlib.decompressobj(), self.data, self.shape
        for top in range(0, height, rows):
            strip = unpacker.decompress(rest, min(rows, height - top) * width)
            rest = unpacker.unconsumed_tail
            yield np.frombuffer(strip, np.uint8).reshape(-1, width)

    def whole(self) -> Mask:
        return next(self.strips(self.shape[0])).copy()


class PredictedMasks:
    """The masks that a model gives a dataset, kept on disk. Every rank must make it."""

    @faults.explained(SMALLER_JOB)
    def __init__(self, model: Backbone, source: Source, extractor: Extractor) -> None:
        self.model, self.source = model, source
        self._file, self._places = temporary_file(), dict[int, tuple[Size, float, int, int]]()
        predict = _by_windows if model.spec.decoder else _by_patches
        for sample, mask in predict(model, source, extractor):
            self._places[sample] = mask.shape, mask.confidence, len(mask.data), self._file.tell()
            self._file.write(mask.data)
        missing = torch.full((len(source), 1), torch.nan)
        missing[list(self._places)] = 0
        warns = model.spec.decoder and not extractor.quiet  # `_by_patches` has done so
        self.unreadable = replace(extractor, quiet=not warns).readable(missing, source).unreadable

    def __del__(self) -> None:
        self._file.close()

    def get(self, sample: int) -> PackedMask | None:
        """Return a sample's mask, or None if its image is unreadable."""
        if sample not in self._places:
            return None
        shape, confidence, size, offset = self._places[sample]
        return PackedMask(shape, confidence, os.pread(self._file.fileno(), size, offset))

    def against(self, val: Labelled, samples: np.ndarray | None = None) -> "Comparison | None":
        """Compare them with the masks of `val`, which are those `samples`, or all."""
        samples = self.source.numbers(samples)
        read = np.flatnonzero(np.isin(samples, list(self._places)))
        if not len(read):
            return None
        val, samples, classes = val.subset(read), samples[read], len(val.task.outputs)
        pairs = zip(samples.tolist(), val.masks(range(len(val))), strict=True)
        counts = [compare_masks(self.whole(sample), truth, classes) for sample, truth in pairs]
        return Comparison(self, val, samples, torch.stack(counts))

    def whole(self, sample: int) -> Mask:
        mask = self.get(sample)
        assert mask
        return mask.whole()


class Comparison(NamedTuple):
    masks: PredictedMasks
    val: Labelled  # without the unreadable images
    samples: np.ndarray  # their numbers in `masks`
    counts: Tensor  # the task's predictions

    def score(self) -> Score:
        score = replace(self.val.score(self.counts), unreadable={"val": self.masks.unreadable})
        return self.val.diagnosed(score, self.counts)

    def picture(self, title: str) -> str | None:
        """Return a URI of the worst images with both masks, or None if all are perfect."""
        worst = self.val.task.mistakes(self.counts, self.val.labels, pictures.MASKS_SHOWN)
        shown = {each.sample: self.masks.whole(int(self.samples[each.sample])) for each in worst}
        if not shown:
            return None
        return as_uri(pictures.of_masks(self.val, shown, self.masks.model, title), "png")

    def section(self) -> ScoreSection:
        score = self.score()
        return ScoreSection(score, masks=self.picture(str(score)))


def compare(model: Backbone, val: Labelled, extractor: Extractor) -> Comparison:
    found = PredictedMasks(model, val.source, extractor).against(val)
    assert found  # a set without a readable image has been refused
    return found


def _by_patches(
    model: Backbone, source: Source, extractor: Extractor
) -> Iterator[tuple[int, PackedMask]]:
    """Yield a probe's masks, which sees each image whole, at the model's size."""
    work = extractor.build_pass(model, source, model.logits, whole=True)
    found = embedding.on_disk(work, source, extractor)
    for row, sample in enumerate(found.samples.tolist()):
        logits = found.values[np.array([row])].read().view(*model.grid, -1)
        shape = size_of(replace(work.decoder, resolution=None)(source.read(sample)))[::-1]
        confidence = float(logits.softmax(dim=2).amax(dim=2).mean())
        yield sample, PackedMask(shape, confidence, PackedMask.pack([mask_of(logits, shape)]))


def _by_windows(
    model: Backbone, source: Source, extractor: Extractor
) -> Iterator[tuple[int, PackedMask]]:
    """Yield a decoder's masks on every rank. The ranks take the images in turn."""
    world, full_size = extractor.world, replace(extractor, resolution=None)
    work = full_size.build_pass(model, Excerpts(source), model.logits)
    at_once = _IMAGES_PER_TURN * world.num_processes
    prepared = nullcontext() if work.in_fp32 else work.prepared()  # which keeps no fp32 weights
    with prepared, Progress("Segmenting", len(source), quiet=extractor.quiet) as progress:
        for first in range(0, len(source), at_once):
            turn, found = range(len(source))[first : first + at_once], []
            for sample in turn[world.process_index :: world.num_processes]:
                found.append((sample, _segment(model, work, source, sample)))
                progress.advance(min(world.num_processes, progress.total - progress.done))
            distributed.wait_for_data()  # a scene may take minutes
            yield from ((sample, mask) for sample, mask in gather_object(found) if mask)


def _segment(model: Backbone, work: Pass, source: Source, sample: int) -> PackedMask | None:
    spec, device = model.spec, model.scale.device

    def run(pixels: Tensor) -> Tensor:
        logits = work.run(pixels)
        if work.in_fp32 and not logits.isfinite().all():
            logits = work.in_fp32(pixels)
        if not logits.isfinite().all():
            raise RunError("The model's outputs are not finite. Did its training diverge?")
        return logits.unflatten(1, (*spec.image_size, -1))

    try:
        with open_large(source, sample) as scene:
            if scene:
                shape, read = (scene.height, scene.width), partial(_rows_of, scene, work.decoder)
            else:
                image = as_tensor(work.decoder(source.read(sample)))  # [H, W, C]
                shape, read = (len(image), image.shape[1]), partial(Tensor.__getitem__, image)
            strips = windows.logits_by_strip(
                lambda rows: read(rows).to(device).movedim(-1, 0), shape, spec, run, work.batch_size
            )
            return _most_likely(strips, shape, spec.min_region)
    except UnreadableImage:
        return None


def _rows_of(scene: Scene, decoder: Decoder, rows: slice) -> Tensor:  # [rows, W, C]
    with unreadable_on_error():
        return as_tensor(decoder.convert(scene.box(rows, slice(0, scene.width)).simplified()))


def _most_likely(strips: Iterator[Tensor], shape: Size, min_region: int) -> PackedMask:
    sums = []

    def classes_of(logits: Tensor) -> Mask:
        confidences, classes = logits.softmax(dim=0).max(dim=0)
        sums.append(float(confidences.sum()))
        return classes.byte().cpu().numpy()

    data = PackedMask.pack(without_specks(map(classes_of, strips), min_region))
    return PackedMask(shape, sum(sums) / (shape[0] * shape[1]), data)
