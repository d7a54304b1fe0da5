"""One file for each way to read an image."""

import functools

from sslvit.data.images.formats.base import ImageFormat
from sslvit.runtime import plugins


@functools.cache
def available() -> list[ImageFormat]:
    return [kind() for kind in plugins.discover(__name__, ImageFormat).values()]
