import shutil

import pytest
import torch
import transformers
from huggingface_hub.errors import GatedRepoError, LocalEntryNotFoundError, RemoteEntryNotFoundError
from safetensors.torch import load_file

import sslvit
from sslvit.interchange.export import export
from support import tiny, train_until


class Absent(RemoteEntryNotFoundError):
    def __init__(self):
        pass


@pytest.fixture
def served(tmp_path, monkeypatch):
    """A folder that stands for the hub. The connection drops on a file that is a folder there."""
    remote, cache = tmp_path / "remote", tmp_path / "c0ffee"  # named by its revision
    cache.mkdir()

    def fetch(name, file):
        if not (remote / file).is_file():
            raise LocalEntryNotFoundError("lost") if (remote / file).exists() else Absent()
        return shutil.copy(remote / file, cache)

    monkeypatch.setattr("sslvit.interchange.locate.hf_hub_download", fetch)
    monkeypatch.setattr(
        "sslvit.interchange.locate.try_to_load_from_cache", lambda name, file: str(cache / file)
    )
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


def test_a_cached_model_without_preprocessing_loads_offline(served):
    small_vit().save_pretrained(served)
    _, online = sslvit.load("someone/model")
    (served / "preprocessor_config.json").mkdir()
    assert sslvit.load("someone/model")[1] == online


def test_a_gated_model_asks_for_a_login(monkeypatch):
    class Gated(GatedRepoError):
        def __init__(self):
            pass

    def refuse(name, file):
        raise Gated

    monkeypatch.setattr("sslvit.interchange.locate.hf_hub_download", refuse)
    with pytest.raises(sslvit.InputError, match=r"gated.*hf auth login"):
        sslvit.load("someone/model")


def test_a_run_keeps_the_revision_and_resumes_on_no_other_weights(served, shards, tmp_path):
    small_vit().save_pretrained(served)
    overrides = tiny(shards, tmp_path / "run", "backbone.weights=someone/model")
    train_until(5, "cifar/mae_vit", overrides)
    export(tmp_path / "run", tmp_path / "out")
    assert "Hub revision: c0ffee." in (tmp_path / "out" / "README.md").read_text()
    small_vit().save_pretrained(served)
    with pytest.raises(sslvit.InputError, match=r"backbone\.weights holds another model"):
        sslvit.train("cifar/mae_vit", overrides)
