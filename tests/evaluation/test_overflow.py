"""Where `auto` means fp16, as on a T4, a model that overflows runs in fp32."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import sslvit
from sslvit.data.sources.opening import open_data
from sslvit.features.extraction import Extractor
from sslvit.interchange.load import load_backbone
from sslvit.runtime import distributed, hardware
from sslvit.runtime.run_folder import RunFolder, read_state
from support import losses, timm_folder, tiny, tiny_teacher, train_until


@pytest.fixture
def overflowing(tmp_path, monkeypatch):
    """Like DINOv3, it has activations past fp16's 65,504."""
    monkeypatch.setattr(
        hardware, "choose_precision", lambda asked, _: "fp16" if asked == "auto" else asked
    )
    folder = tmp_path / "model"
    shape = {"img_size": 16, "patch_size": 4, "embed_dim": 32, "depth": 2, "num_heads": 2}
    timm_folder(folder, "vit_tiny_patch16_224", num_classes=0, **shape)
    weights = load_file(folder / "model.safetensors")
    weights["blocks.0.mlp.fc2.bias"][0] = 1e5
    save_file(weights, folder / "model.safetensors")
    return folder


def test_auto_gives_the_features_of_fp32_and_a_named_fp16_is_refused(overflowing, images):
    exact = sslvit.embed(overflowing, images, precision="fp32")["features"]
    np.testing.assert_array_equal(sslvit.embed(overflowing, images)["features"], exact)
    assert sslvit.score_knn(overflowing, images)["precision"] == "fp32"
    assert sslvit.score_knn(tiny_teacher(), images)["precision"] == "fp16"
    with pytest.raises(sslvit.RunError, match="not finite in fp16"):
        sslvit.embed(overflowing, images, precision="fp16")


def test_single_images_that_overflow_are_computed_again(images):
    def loud(images):
        """It overflows in fp16 for about half of them."""
        redder = images[:, 0].mean(dim=(1, 2)) > images[:, 1].mean(dim=(1, 2))
        return torch.nn.functional.linear(1.0 + redder[:, None], torch.full((1, 1), 4e4))

    model, source, world = load_backbone(tiny_teacher()), open_data(images), distributed.start()
    exact = Extractor(world, "fp32").outputs(model, source, loud).values
    assert set(exact.flatten().tolist()) == {4e4, 8e4}
    found = Extractor(world, "fp16", falls_back=True).outputs(model, source, loud).values
    torch.testing.assert_close(found, exact)


def test_a_run_from_such_weights_trains_and_resumes_in_fp32(overflowing, shards, tmp_path):
    more = f"backbone.weights={overflowing}", "train.precision=auto"
    settings = tiny(shards, tmp_path / "run", *more)
    train_until(5, "cifar/mae_vit", settings)
    run = sslvit.train("cifar/mae_vit", settings)
    assert read_state(RunFolder(run).latest_checkpoint())["precision"] == "fp32"
    assert np.isfinite(losses(run)).all()
