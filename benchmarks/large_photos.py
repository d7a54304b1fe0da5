"""12-megapixel JPEGs made of small photos. Enlarged ones would be unfairly quick to decode."""

import itertools
from pathlib import Path

from PIL import Image

from sslvit.data.images.decoder import Decoder
from sslvit.data.sources.opening import open_data

_SIZE = 4000, 3000
_COUNT = 16


def write_mosaics(photos: Path, folder: Path) -> Path:
    source = open_data(photos)
    numbers = itertools.cycle(range(len(source)))
    folder.mkdir()
    for name in range(_COUNT):
        sheet, top = Image.new("RGB", _SIZE), 0
        while top < sheet.height:
            left, heights = 0, []
            while left < sheet.width:
                photo = Decoder()(source.read(next(numbers)))
                sheet.paste(photo, (left, top))
                left += photo.width
                heights.append(photo.height)
            top += min(heights)  # the next row covers the taller ones, and leaves no gap
        sheet.save(folder / f"{name}.jpg", quality=90)
    return folder
