"""Draws masks of classes from COCO's polygons and run lengths, through pycocotools."""

import json
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sslvit.data.images.formats.base import check_size, import_optional
from sslvit.data.images.reading import UnreadableImage, unreadable_on_error
from sslvit.data.labels.mask_classes import MaskStats, Numbering
from sslvit.data.labels.mask_files import MaskFile
from sslvit.data.labels.mask_sets import MaskSet, common_parent
from sslvit.data.labels.mask_shapes import Size
from sslvit.data.labels.tables.finder import NO_FILE, SEVERAL, Finder
from sslvit.data.targets import IGNORED
from sslvit.errors import InputError, require, some_of
from sslvit.runtime.console import warn
from sslvit.runtime.storage import Json

BACKGROUND = "background"


@dataclass
class CocoFile:
    categories: dict[str, str]  # their names by id, in the order of the ids
    used: set[str]  # the names of those that have an object
    drawings: dict[str, str]  # each image's size and objects as JSON, which takes little memory


class CocoMasks(MaskSet):
    """A mask is called as its image's `file_name`. Several files share their classes by name."""

    def __init__(self, paths: list[Path], ignore_label: str | None) -> None:
        _pycocotools()  # so that its absence is reported first
        self.name = " and ".join(map(str, paths))
        self.path, prefixes = common_parent(paths)
        self._files = dict(zip(prefixes, map(_read_file, paths), strict=True))
        self._drawings = {
            prefix + name: drawing
            for prefix, file in self._files.items()
            for name, drawing in file.drawings.items()
        }
        self.names, self.classes = sorted(self._drawings), self._list_classes(ignore_label)
        self._numbers = {name: i for i, name in enumerate(self.classes)}

    def _list_classes(self, ignore_label: str | None) -> list[str]:
        files = self._files.values()
        names = [name for file in files for name in file.categories.values()]
        if len(set(names)) >= IGNORED:
            names = [name for name in names if any(name in file.used for file in files)]
        classes = list(dict.fromkeys([BACKGROUND, *names]))
        if ignore_label is not None:
            text = str(ignore_label).strip()
            by_id = {file.categories[text] for file in files if text in file.categories}
            ignored = {text} if text in classes else by_id or {BACKGROUND if text == "0" else ""}
            require(
                len(ignored) == 1 and ignored <= set(classes),
                f"--ignore-label takes a category of {self.name}, by its id or its name: "
                f"{some_of(classes, 10)}.",
            )
            classes.remove(ignored.pop())
        require(
            len(classes) <= IGNORED,
            f"{self.name} has {len(classes):,} classes, and sslvit takes up to {IGNORED}. Merge "
            "some categories by giving them one name.",
        )
        return classes

    def pair(self, images: list[str], root: Path) -> dict[int, str]:
        """Where several files name an image, their own names decide, as train.json for train/."""
        finder, rates = Finder(images, root), self.closeness(self._files, images, root)
        pairs: dict[int, str] = {}
        for rate in sorted(set(rates.values()), reverse=True):
            if rate < 0 and pairs:  # the file of another split
                break
            found: dict[int, str] = {}
            for prefix in (prefix for prefix in rates if rates[prefix] == rate):
                names = sorted(self._files[prefix].drawings)
                for name, image in zip(names, finder.find_all(names), strict=True):
                    require(
                        image != SEVERAL and image not in found,
                        f"It is unclear which image in {root} is {name} of {self.name}. Write "
                        "each file_name with its folders, or give just the folder that the file "
                        "describes.",
                    )
                    if image != NO_FILE:
                        found[image] = prefix + name
            pairs = found | pairs
        return pairs

    def read(self, name: str, size: Size) -> MaskFile:
        stated, objects = json.loads(self._drawings[name])
        with unreadable_on_error():
            width, height = map(int, stated) if all(stated) else size
            check_size(width, height)
            background = 0 if BACKGROUND in self.classes else IGNORED
            mask = np.full((height, width), background, np.uint8, order="F")
            regions = []
            for category, outline, box in objects:
                if outline:
                    regions.append(
                        (self._numbers.get(category, IGNORED), _run_lengths(outline, width, height))
                    )
                elif box:
                    left, top, wide, high = box
                    x, y = (
                        np.clip(ends, 0, None) for ends in ([left, left + wide], [top, top + high])
                    )
                    mask[int(y[0]) : int(np.ceil(y[1])), int(x[0]) : int(np.ceil(x[1]))] = IGNORED
            # COCO has no order of depth. A small object is likelier to lie on a large one.
            for number, runs in sorted(
                regions, key=lambda each: -int(_pycocotools().area(each[1]))
            ):
                mask[_pixels(runs)] = number
        return MaskFile(np.ascontiguousarray(mask))

    def numbering(self, stats: MaskStats) -> Numbering:
        return Numbering(self.classes, {i: i for i in range(len(self.classes))}, by_colour=False)


def _read_file(path: Path) -> CocoFile:
    try:
        coco = json.loads(path.read_bytes())
        annotations = _annotations(coco, path)
        ordered = sorted(coco["categories"], key=lambda c: (len(str(c["id"])), str(c["id"])))
        names = {str(each["id"]): str(each["name"]).strip() for each in ordered}
        names |= {id: BACKGROUND for id in names if names[id].strip("_").lower() == BACKGROUND}
        used = {str(each["category_id"]) for each in annotations}
        require(
            used <= set(names),
            f"{path} has objects of the categories {some_of(sorted(used - set(names)))}, "
            "which it does not list. Add those to its categories.",
        )
        images = coco["images"]
        files = {str(image["id"]): image["file_name"].replace("\\", "/") for image in images}
        require(len(files) == len(images), f"Images in {path} share an id. Give each its own.")
        objects = defaultdict(list)
        for each in annotations:
            drawing = names[str(each["category_id"])], _outline(each), each.get("bbox")
            objects[files.get(str(each["image_id"]))].append(drawing)
        sizes = {files[str(i["id"])]: (i.get("width"), i.get("height")) for i in images}
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        why = f"{error} is missing" if isinstance(error, KeyError) else error
        raise InputError(
            f"Cannot read {path} as COCO annotations: {why}. Give --masks a folder of masks, "
            "or a JSON file with images, annotations and categories."
        ) from None
    drawings = {file: json.dumps([size, objects[file]]) for file, size in sizes.items()}
    return CocoFile(names, {names[id] for id in used}, drawings)


def _annotations(coco: Any, path: Path) -> list[Json]:
    if not isinstance(coco, dict):
        raise ValueError("it is a list")
    annotations = coco["annotations"]
    require(
        not any("segments_info" in each for each in annotations),
        f"{path} is COCO's panoptic format, whose PNGs number objects and not classes. "
        "Give --masks a file of instances, or a folder of masks with class numbers.",
    )
    boxes = sum(not _outline(each) for each in annotations)
    require(
        boxes < len(annotations),
        f"{path} has {'only boxes' if boxes else 'no annotations'}, and masks need "
        "polygons or run lengths. Export it for segmentation.",
    )
    if boxes:
        warn(f"Objects in {path} without an outline, whose boxes are ignored: {boxes:,}.")
    return annotations


def _pycocotools() -> Any:
    return import_optional("pycocotools.mask", "pycocotools", "COCO annotations")


def _outline(annotation: Json) -> Json | list | None:
    """Return an object's run lengths, or its polygons of three corners or more."""
    outline = annotation.get("segmentation")
    if not outline or isinstance(outline, dict):
        return outline
    is_one_polygon = not isinstance(outline[0], list) or all(
        len(part) == 2 and not isinstance(part[0], list) for part in outline
    )
    polygons = (np.ravel(part).tolist() for part in ([outline] if is_one_polygon else outline))
    return [polygon for polygon in polygons if len(polygon) >= 6]


def _run_lengths(outline: Json | list, width: int, height: int) -> Json:
    tools = _pycocotools()
    if isinstance(outline, list):
        # pycocotools takes memory for every step along an edge.
        if not all(np.abs(polygon).max() < 100 * max(width, height) for polygon in outline):
            raise UnreadableImage("a polygon far outside the image")
        return tools.merge(tools.frPyObjects(outline, height, width))
    counts = outline["counts"]
    is_text = isinstance(counts, str)
    if outline["size"] != [height, width] or not (is_text or sum(counts) == width * height):
        raise UnreadableImage(f"run lengths that do not fill {width} x {height}")
    return outline if is_text else tools.frPyObjects(outline, height, width)


def _pixels(runs: Json) -> NDArray[np.bool_]:
    pixels = _pycocotools().decode(runs) > 0
    if np.count_nonzero(pixels) != _pycocotools().area(runs):
        raise UnreadableImage("faulty run lengths")
    return pixels
