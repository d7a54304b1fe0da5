"""The image formats, one to a file. Every `ImageFormat` in this package is discovered."""

import functools

from sslvit.data.images.formats.base import ImageFormat
from sslvit.runtime import plugins


@functools.cache
def available() -> list[ImageFormat]:
    readers = (kind() for kind in plugins.discover(__name__, ImageFormat).values())
    return sorted(readers, key=lambda reader: reader.is_last_resort)
