import json
import shutil

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

import sslvit
from sslvit import InputError, RunError
from sslvit.interchange import tensors
from sslvit.interchange.export import export
from sslvit.runtime.run_folder import RunFolder
from support import tiny


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "size"),
    [
        ([], None),
        (["backbone.pool=mean", "backbone.crop_pct=0.8", "backbone.mean=[0.1,0.2,0.3]"], 24),
        (["backbone.image_size=[16,24]", "backbone.name=vit_small_patch14_reg4_dinov2"], None),
    ],
)
def test_plain_timm_gives_our_features_from_the_image_files(images, tmp_path, settings, size):
    run = sslvit.train("mae_vit_b", tiny(images, tmp_path / "run", "train.steps=3", *settings))
    export(run, tmp_path / "out", image_size=size)
    assert {path.name for path in (tmp_path / "out").iterdir()} == {
        "README.md",
        "config.json",
        "model.safetensors",
    }

    model = timm.create_model(f"local-dir:{tmp_path / 'out'}", pretrained=True).eval()
    model.load_state_dict(load_file(tmp_path / "out" / "model.safetensors"), strict=True)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    ours = sslvit.embed(run, images, image_size=size, precision="fp32")
    with torch.no_grad():
        theirs = model(torch.stack([transform(Image.open(images / key)) for key in ours["keys"]]))
    np.testing.assert_allclose(ours["features"], theirs, atol=1e-4)
    again = sslvit.embed(tmp_path / "out", images, precision="fp32")
    np.testing.assert_array_equal(again["features"], ours["features"])


def test_the_card_says_where_the_head_of_a_kept_probe_came_from(trained, images, tmp_path, unseen):
    more = [f"backbone.weights={trained}", f"data.val={unseen}", "train.steps=1", "optim.lr=1e-9"]
    recipe = "finetune/few_labels"
    settings = [s for s in tiny(images, tmp_path / "run", recipe=recipe) if "backbone." not in s]
    export(sslvit.train(recipe, [*settings, *more]), tmp_path / "out")
    assert "a linear probe, and not fine-tuned" in (tmp_path / "out" / "README.md").read_text()


def test_a_run_means_its_latest_checkpoint(trained, images):
    older, latest = RunFolder(trained).saved_checkpoints()
    image = Image.open(images / "ant" / "0.png").convert("L")
    features = {}
    for model in (trained, latest, older):
        module, transform = sslvit.load(model)
        features[model] = module(transform(image)[None])
    assert torch.equal(features[trained], features[latest])
    assert not torch.equal(features[trained], features[older])


def test_an_export_that_differs_leaves_nothing(trained, tmp_path, monkeypatch):
    write = tensors.write_tensors
    monkeypatch.setattr(
        tensors, "write_tensors", lambda path, t: write(path, {k: t[k] * 1.01 for k in t})
    )
    with pytest.raises(RunError, match="outputs differ"):
        export(trained, tmp_path / "out")
    assert list(tmp_path.iterdir()) == []


def test_models_that_cannot_load_say_why(trained, tmp_path):
    folder = shutil.copytree(RunFolder(trained).latest_checkpoint() / "backbone", tmp_path / "b")
    with pytest.raises(InputError, match="No model at"):
        sslvit.load(tmp_path / "none")

    weights = load_file(folder / "model.safetensors")
    save_file({k: v for k, v in weights.items() if k != "norm.bias"}, tmp_path / "fewer")
    (tmp_path / "fewer").replace(folder / "model.safetensors")
    with pytest.raises(InputError, match=r"norm\.bias"):
        sslvit.load(folder)

    (folder / "model.safetensors").write_bytes(b"cut")
    with pytest.raises(InputError, match=r"Cannot read .*model\.safetensors"):
        sslvit.load(folder)

    save_file(weights, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["sslvit"]["version"] = 99
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="Upgrade sslvit"):
        sslvit.load(folder)
