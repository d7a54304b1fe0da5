import io

import numpy as np
import pytest
from PIL import Image

from sslvit.data.images import UnreadableImage, decode, is_image_name
from support import shared


@pytest.mark.parametrize("kind", ["colour", "grey"])
def test_files_as_people_save_them_give_the_same_picture(kind):
    folder = shared("odd-images") / kind
    reference = np.asarray(Image.open(folder / "reference.png").convert("RGB"), dtype=float)
    for path in folder.iterdir():
        assert is_image_name(path.name)
        assert np.abs(np.asarray(decode(path.read_bytes())) - reference).mean() < 3, path.name


def test_broken_files_are_unreadable_and_clutter_is_no_image():
    for path in (shared("odd-images") / "broken").iterdir():
        with pytest.raises(UnreadableImage):
            decode(path.read_bytes())
    assert not any(is_image_name(p.name) for p in (shared("odd-images") / "clutter").iterdir())


def test_colour_hidden_by_transparency_stays_hidden():
    stream = io.BytesIO()
    Image.new("RGBA", (2, 2), (255, 0, 0, 0)).save(stream, "png")
    assert decode(stream.getvalue()).getpixel((0, 0)) == (255, 255, 255)
