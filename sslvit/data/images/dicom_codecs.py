"""A pydicom plugin that decodes 12-bit JPEG and HTJ2K with imagecodecs, since GDCM cannot."""

import functools
from typing import Any

import imagecodecs

_JPEG_EXTENDED = "1.2.840.10008.1.2.4.51"
_HTJ2K = "1.2.840.10008.1.2.4.201", "1.2.840.10008.1.2.4.202", "1.2.840.10008.1.2.4.203"


@functools.cache
def register(pydicom: Any) -> None:
    for syntax in (_JPEG_EXTENDED, *_HTJ2K):
        pydicom.pixels.get_decoder(syntax).add_plugin("sslvit", (__name__, "decode_frame"))


def is_available(syntax: str) -> bool:
    """Answer pydicom, which asks this of every plugin."""
    return True


def decode_frame(data: bytes, runner: Any) -> bytes:
    stored_as = runner.photometric_interpretation
    if runner.transfer_syntax == _JPEG_EXTENDED:
        # Without a change of colour space, which pydicom makes as the header says.
        space = "YCbCr" if runner.samples_per_pixel == 3 else None
        values = imagecodecs.jpeg8_decode(data, colorspace=space, outcolorspace=space)
    else:
        values = imagecodecs.jpeg2k_decode(data, planar=False)
        if stored_as in ("YBR_ICT", "YBR_RCT"):
            runner.set_option("photometric_interpretation", "RGB")
    runner.set_option("planar_configuration", 0)
    runner.set_option("bits_allocated", 8 * values.itemsize)
    return values.tobytes()
