import shutil

import pytest
import torch
import transformers
from huggingface_hub.errors import LocalEntryNotFoundError, RemoteEntryNotFoundError
from safetensors.torch import load_file

import sslvit


class Absent(RemoteEntryNotFoundError):
    def __init__(self):
        pass


@pytest.fixture
def served(tmp_path, monkeypatch):
    """A folder that stands for the hub. The connection drops on a file that is a folder there."""
    remote, cache = tmp_path / "remote", tmp_path / "cache"
    cache.mkdir()

    def fetch(name, file):
        if not (remote / file).is_file():
            raise LocalEntryNotFoundError("lost") if (remote / file).exists() else Absent()
        return shutil.copy(remote / file, cache)

    monkeypatch.setattr("sslvit.interchange.hub.hf_hub_download", fetch)
    return remote


def small_vit():
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.ViTConfig(image_size=16, patch_size=4, intermediate_size=128, **sizes)
    return transformers.ViTModel(config, add_pooling_layer=False).eval()


@pytest.mark.parametrize("layout", ["whole", "sharded", "pytorch"])
@torch.no_grad()
def test_each_layout_of_weights_is_fetched(served, layout):
    theirs, images = small_vit(), torch.randn(2, 3, 16, 16)
    theirs.save_pretrained(served, max_shard_size="30KB" if layout == "sharded" else "1GB")
    if layout == "pytorch":
        torch.save(load_file(served / "model.safetensors"), served / "pytorch_model.bin")
        (served / "model.safetensors").unlink()
    assert (served / "model.safetensors").exists() == (layout == "whole")
    ours, _ = sslvit.load("someone/model")
    torch.testing.assert_close(ours(images), theirs(images).last_hidden_state[:, 0])


def test_a_lost_connection_is_not_taken_for_a_model_without_preprocessing(served):
    small_vit().save_pretrained(served)
    (served / "preprocessor_config.json").mkdir()
    with pytest.raises(sslvit.InputError, match="Check the name and the network"):
        sslvit.load("someone/model")
