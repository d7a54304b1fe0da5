"""Other people's weights give the features that their own libraries give, in and out again."""

import argparse
import json
import pickle
import re
import shutil
import sys
import types

import numpy as np
import onnxruntime
import pytest
import timm
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from timm.models._hub import save_for_hf

import sslvit
from sslvit import InputError
from sslvit.interchange import timm_folder
from sslvit.interchange.export import export
from sslvit.interchange.load import load_backbone
from support import as_the_card_loads_it, hub, shared

PUBLIC = [
    "facebook/dinov2-small",
    "facebook/vit-mae-base",
    "google/vit-base-patch16-224",
    "microsoft/swin-tiny-patch4-window7-224",
]
VIT = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4}


def their_features(model, images):
    tokens = model.base_model(images).last_hidden_state
    return tokens.mean(dim=1) if model.config.model_type == "swin" else tokens[:, 0]


def exported_features(folder, format, images):
    if format == "onnx":
        session = onnxruntime.InferenceSession(folder / "model.onnx")
        return torch.from_numpy(session.run(None, {"images": images.numpy()})[0])
    if format == "timm":
        model = as_the_card_loads_it(folder)["model"]
        return model.forward_head(model.forward_features(images), pre_logits=True)
    model = transformers.AutoModel.from_pretrained(folder)
    assert re.fullmatch("(ViT|Dinov2|Dinov2WithRegisters|Swin)Model", type(model).__name__)
    return their_features(model, images)


def scrambled(model):
    torch.manual_seed(0)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return model.eval()


def two_photos():
    return [Image.open(path).convert("RGB") for path in sorted(shared("photos").iterdir())[:2]]


def in_transformers(folder):
    """The pixels that it makes of the two photos, and their features."""
    processor = transformers.AutoImageProcessor.from_pretrained(folder)
    images = processor(two_photos(), return_tensors="pt").pixel_values
    masks = transformers.AutoConfig.from_pretrained(folder).model_type == "vit_mae"
    kind = transformers.ViTModel if masks else transformers.AutoModel
    return images, their_features(kind.from_pretrained(folder), images)


def first_two_blocks(folder, out):
    out.mkdir()
    shutil.copy(folder / "preprocessor_config.json", out)
    config = json.loads((folder / "config.json").read_text())
    (out / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 2}))
    weights, later = load_file(folder / "model.safetensors"), r"encoder\.layer\.(?![01]\.)"
    kept = {key: each for key, each in weights.items() if not re.search(later, key)}
    save_file(kept, out / "model.safetensors", {"format": "pt"})
    return out


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLIC)
@torch.no_grad()
def test_public_models_give_transformers_pixels_and_features(name):
    folder, photos = hub(name), two_photos()
    model, transform = sslvit.load(name)
    ours = model(torch.stack(list(map(transform, photos))))
    torch.testing.assert_close(ours, in_transformers(folder)[1], rtol=0, atol=1e-4)
    processor = transformers.AutoImageProcessor.from_pretrained(folder)
    for photo in (photos[0].resize(size) for size in [(301, 256), (256, 303), (90, 70)]):
        theirs = processor(photo, return_tensors="pt").pixel_values[0]
        torch.testing.assert_close(transform(photo), theirs)


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLIC)
@torch.no_grad()
def test_public_models_give_the_same_features_after_each_export(name, tmp_path):
    model, folder = name, hub(name)
    if "base" in name:  # the two small ones show that rounding stays small over a whole depth
        model = folder = first_two_blocks(folder, tmp_path / "cut")
    images, expected = in_transformers(folder)
    for format in ("transformers", "onnx", "timm"):
        export(model, tmp_path / format, format)
        found = exported_features(tmp_path / format, format, images)
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)
    for large in tmp_path.glob("*/model.*"):
        large.unlink()
    again = transformers.AutoImageProcessor.from_pretrained(tmp_path / "transformers")
    torch.testing.assert_close(again(two_photos(), return_tensors="pt").pixel_values, images)


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLIC[2:])
@torch.no_grad()
def test_resized_positions_keep_public_features_where_fresh_ones_lose_them(name):
    photos = [Image.open(path).convert("RGB") for path in sorted(shared("photos").iterdir())[:4]]

    def features(model, transform):
        return model(torch.stack(list(map(transform, photos))))

    original, larger = features(*sslvit.load(hub(name))), sslvit.load(name, image_size=256)
    resized = features(*larger)
    torch.manual_seed(0)
    for key, table in larger[0].named_parameters():
        if key.endswith(("pos_embed", "bias_table")):
            table.normal_(std=0.02)
    kept, lost = (torch.cosine_similarity(original, x).mean() for x in (resized, features(*larger)))
    assert kept > 0.9
    assert lost < 0.5


@pytest.mark.slow
@torch.no_grad()
def test_predict_names_the_classes_that_transformers_names(tmp_path):
    folder = hub("google/vit-base-patch16-224")
    for path in sorted(shared("photos").iterdir())[::32]:
        (tmp_path / path.name).symlink_to(path)
    rows = sslvit.predict("google/vit-base-patch16-224", tmp_path, precision="fp32")
    peer = transformers.pipeline("image-classification", str(folder), device="cpu", top_k=1)
    for key, name, confidence in rows:
        (theirs,) = peer(str(tmp_path / key))
        assert (name, confidence) == (theirs["label"], pytest.approx(theirs["score"], abs=1e-4))
    assert len(rows) == 8


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("ViTModel", VIT | {"intermediate_size": 50, "qkv_bias": False}),
        ("Dinov2WithRegistersModel", VIT | {"num_register_tokens": 2}),
        ("Dinov2Model", VIT | {"use_swiglu_ffn": True, "layer_norm_eps": 1e-2}),
    ],
)
@pytest.mark.parametrize("size", [16, 32])
@torch.no_grad()
def test_transformers_variants_keep_their_way_of_resizing(kind, settings, size, tmp_path):
    kind = getattr(transformers, kind)
    peer = scrambled(kind(kind.config_class(image_size=24, **settings)))
    peer.save_pretrained(tmp_path / "in", max_shard_size="50KB")
    images = torch.randn(2, 3, size, size)
    expected = peer(images, interpolate_pos_encoding=True).last_hidden_state[:, 0]
    torch.testing.assert_close(sslvit.load(tmp_path / "in", image_size=size)[0](images), expected)
    export(tmp_path / "in", tmp_path / "out", "transformers", image_size=(size, size))
    torch.testing.assert_close(
        exported_features(tmp_path / "out", "transformers", images), expected
    )


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("vit_tiny_patch16_224", {"depth": 1, "num_classes": 1000}),
        ("vit_tiny_patch16_224", {"depth": 1, "global_pool": "avg", "num_classes": 3}),
        ("vit_small_patch14_reg4_dinov2", {"depth": 1, "img_size": 56}),
        ("swin_tiny_patch4_window7_224", {"depths": (1, 2, 1, 1), "num_classes": 0}),
    ],
)
@torch.no_grad()
def test_timm_folders(name, args, tmp_path):
    peer = scrambled(timm.create_model(name, **args))
    save_for_hf(peer, tmp_path, model_args=args, safe_serialization="swin" in name)
    backbone = load_backbone(tmp_path).eval()
    assert backbone.spec.preprocessing() | {"input_size": 0} == timm.data.resolve_model_data_config(
        peer
    ) | {"input_size": 0}
    images = torch.randn(2, 3, *backbone.image_size)
    ours = backbone.logits(images) if peer.num_classes else backbone(images).pooled
    torch.testing.assert_close(ours, peer(images), rtol=0, atol=1e-4)
    assert len(backbone.spec.classes) == peer.num_classes
    assert peer.num_classes != 1000 or backbone.spec.classes[1].startswith("goldfish")


def test_a_file_in_its_folder_and_an_old_timm_swin_load_like_the_folder(tmp_path):
    name, args = "swin_tiny_patch4_window7_224", {"depths": (2, 1, 1, 1), "num_heads": (1, 1, 1, 1)}
    peer = timm.create_model(name, **args)
    save_for_hf(peer, tmp_path, model_args=args, safe_serialization=False)
    torch.save(dict(peer.named_buffers()) | peer.state_dict(), tmp_path / "pytorch_model.bin")
    assert load_backbone(tmp_path / "pytorch_model.bin").spec == load_backbone(tmp_path).spec
    with pytest.raises(InputError, match="cannot pool by cls"):
        sslvit.load(tmp_path, pool="cls")


@torch.no_grad()
def test_a_head_added_to_our_export_in_transformers_reads_what_it_read_there(trained, tmp_path):
    (tmp_path / "in").mkdir()
    timm_folder.write(load_backbone(trained, pool="mean"), tmp_path / "in")
    export(tmp_path / "in", tmp_path / "out", "transformers")
    peer = transformers.AutoModelForImageClassification.from_pretrained(tmp_path / "out")
    peer.save_pretrained(tmp_path / "tuned")
    transformers.AutoImageProcessor.from_pretrained(tmp_path / "out").save_pretrained(
        tmp_path / "tuned"
    )
    images = torch.randn(2, 3, 16, 16)
    torch.testing.assert_close(
        load_backbone(tmp_path / "tuned").logits(images), peer(images).logits
    )


@pytest.fixture
def vit():
    shape = {"img_size": 32, "patch_size": 8, "embed_dim": 128, "depth": 2, "num_heads": 2}
    return scrambled(timm.create_model("vit_tiny_patch16_224", num_classes=0, **shape))


@pytest.mark.parametrize("layout", ["mae", "dino", "dino-full"])
@torch.no_grad()
def test_the_original_vit_layouts(vit, layout, tmp_path):
    weights, junk = vit.state_dict(), torch.zeros(1)
    extras = {"args": argparse.Namespace(lr=1), "optimizer": {"lr": np.float64(0.1)}}
    wrapped = {f"backbone.{key}": each for key, each in weights.items()}
    content = {
        "mae": {"model": weights | {"mask_token": junk, "decoder_pred.bias": junk}, **extras},
        "dino": weights,
        "dino-full": {"student": {}, "teacher": wrapped | {"head.mlp.0.bias": junk}, **extras},
    }
    torch.save(content[layout], tmp_path / "in.pth")
    backbone, images = load_backbone(tmp_path / "in.pth").eval(), torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(backbone(images).pooled, vit(images))
    assert backbone.spec.position_resize == ("bicubic" if layout == "mae" else "offset")


@torch.no_grad()
def test_the_original_simmim_layout(tmp_path, monkeypatch):
    shape = {
        "img_size": 64,
        "window_size": 4,
        "embed_dim": 8,
        "depths": (2, 2),
        "num_heads": (1, 2),
    }
    swin = scrambled(timm.create_model("swin_tiny_patch4_window7_224", num_classes=0, **shape))
    weights = dict(swin.named_buffers()) | swin.state_dict() | {"mask_token": torch.zeros(1)}
    weights = {f"encoder.{k}".replace("1.downsample", "0.downsample"): weights[k] for k in weights}
    yacs = types.ModuleType("yacs.config")  # its class holds the settings in their checkpoints
    yacs.CfgNode = type("CfgNode", (dict,), {"__module__": "yacs.config"})
    config = yacs.CfgNode(MODEL=yacs.CfgNode(NAME="x"))
    config.immutable = True
    with monkeypatch.context() as patch:
        for module in ("yacs", "yacs.config"):
            patch.setitem(sys.modules, module, yacs)
        model = weights | {"decoder.0.bias": torch.zeros(1)}
        torch.save({"model": model, "config": config}, tmp_path / "in.pth")

    backbone, images = load_backbone(tmp_path / "in.pth").eval(), torch.randn(2, 3, 64, 64)
    torch.testing.assert_close(backbone(images).pooled, swin(images))
    assert (backbone.image_size, backbone.spec.position_resize) == ((64, 64), "geometric")


def test_loading_is_strict_and_names_the_tensor(vit, tmp_path):
    weights = vit.state_dict()
    del weights["blocks.1.norm2.bias"]
    torch.save(weights | {"blocks.0.extra": torch.zeros(1)}, tmp_path / "in.pth")
    with pytest.raises(
        InputError, match=r"Missing: blocks.1.norm2.bias. Left over: blocks.0.extra"
    ):
        sslvit.load(tmp_path / "in.pth")

    transformers.ViTModel(transformers.ViTConfig(**VIT)).save_pretrained(tmp_path)
    file = tmp_path / "model.safetensors"
    save_file(load_file(file) | {"encoder.layer.2.output.dense.bias": torch.zeros(1)}, file)
    with pytest.raises(InputError, match=r"Left over: encoder\.layer\.2\.output"):
        sslvit.load(tmp_path)


def test_a_file_that_would_run_code_is_refused(tmp_path):
    class Writes:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save({"model": Writes()}, tmp_path / "zip.pth")
    (tmp_path / "bare.pth").write_bytes(pickle.dumps(Writes(), protocol=2))
    for name in ("zip.pth", "bare.pth"):
        with pytest.raises(InputError, match="never runs code"):
            sslvit.load(tmp_path / name)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"architecture": "hf-hub:timm/resnet18"}, "has no model"),
        ({"model_type": "bert"}, "It is a bert"),
        ({"model_type": "vit"}, "faulty.*hidden_size"),
        ({}, "neither timm's nor transformers'"),
        (
            {"architecture": "vit_tiny_patch16_224", "model_args": {"checkpoint_path": "x"}},
            "Unknown",
        ),
    ],
)
def test_other_folders_say_why_they_do_not_load(tmp_path, config, message):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=message):
        sslvit.load(tmp_path)


def test_a_mistyped_run_is_not_looked_up_on_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sslvit.interchange.locate.download", None)
    (tmp_path / "runs").mkdir()
    with pytest.raises(InputError, match=r"No model at runs/typo\. Give"):
        sslvit.load("runs/typo")
