import numpy as np
import pytest
from PIL import Image

from support import timm_folder

VIT = {"img_size": 32, "patch_size": 8, "embed_dim": 32, "depth": 4, "num_heads": 2}
COLOURS = {"red": (170, 70, 70), "green": (70, 170, 70), "blue": (70, 70, 170)}


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    timm_folder(folder, "vit_tiny_patch16_224", num_classes=0, **VIT)
    return folder


@pytest.fixture
def data(tmp_path):
    """Thirty mottled images of each colour, such as `red/r7.png`."""
    rng = np.random.default_rng(0)
    for name, colour in COLOURS.items():
        (tmp_path / "data" / name).mkdir(parents=True)
        for i in range(30):
            pixels = (colour + rng.uniform(-40, 40, (10, 10, 1))).astype(np.uint8)
            image = Image.fromarray(pixels).resize((48, 48))
            image.save(tmp_path / "data" / name / f"{name[0]}{i}.png")
    return tmp_path / "data"
