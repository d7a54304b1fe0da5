import json

import pytest
import timm
import torch
import transformers
from PIL import Image

import sslvit
from sslvit import InputError
from sslvit.backbones.build import create
from sslvit.backbones.spec import BackboneSpec
from sslvit.interchange import saving
from sslvit.interchange.export import export
from sslvit.interchange.load import load_backbone
from support import assert_same_features, shared, timm_folder

SIGMOIDS = {
    "multi_label": ("crop", [0.0339, 0.0441, 0.0369, 0.0347, 0.0430, 0.0372]),
    "one_logit": ("defect", [0.0405, 0.0496, 0.0419, 0.0394, 0.0504, 0.0437]),
}
VIT = {"embed_dim": 8, "depth": 1, "num_heads": 1}


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture
def classifier(tmp_path):
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "patch_size": 8}
    config = transformers.ViTConfig(num_hidden_layers=1, image_size=16, num_labels=3, **shape)
    transformers.ViTForImageClassification(config).save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text(json.dumps({"size": 16}))
    return tmp_path


@torch.no_grad()
def test_the_hard_deit_gives_timms_features():
    folder, images = shared("hard-inputs/weights/deit"), torch.randn(2, 3, 224, 224)
    peer = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    assert_same_features(load_backbone(folder).eval().pooled(images), peer(images))


def test_unscaled_pixels_still_run_from_minus_one_to_one():
    view = sslvit.load(shared("hard-inputs/weights/no_rescale"))[1]
    ends = [view(Image.new("RGB", (16, 16), colour)).mean().item() for colour in ("black", "white")]
    assert ends == pytest.approx([-1, 1])


@pytest.mark.parametrize("name", SIGMOIDS)
def test_tags_get_a_sigmoid_also_after_an_export(name, tmp_path):
    root, (tag, expected) = shared("hard-inputs/weights/sigmoid"), SIGMOIDS[name]
    for format in ("timm", "transformers"):
        export(root / name, tmp_path / format, format)
    config = transformers.AutoConfig.from_pretrained(tmp_path / "transformers")
    assert config.problem_type == "multi_label_classification"
    for model in (root / name, tmp_path / "timm", tmp_path / "transformers"):
        found = sslvit.predict(
            model, root / "images", probabilities=True, precision="fp32", workers=0
        )
        assert [row[3][tag] for row in sorted(found)] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("ConvNext", {"size": {"shortest_edge": 16}, "crop_pct": 0.7}),
        ("ConvNext", {"size": 384}),
        ("DeiT", {"size": 21, "crop_size": 16}),
        ("Beit", {"size": 16}),
        ("Siglip", {"size": {"height": 16, "width": 24}}),
        ("Bit", {"size": 19, "crop_size": 16}),
        ("CLIP", {"size": 16, "crop_size": 16}),
        ("ViT", {"size": 16, "rescale_factor": 1 / 128, "image_mean": 1.0, "image_std": 2.0}),
        ("ViT", {"size": 16, "do_rescale": False, "do_normalize": False}),
    ],
)
def test_processors_give_transformers_pixels(kind, settings, classifier, images):
    name = f"{kind}ImageProcessor"
    text = json.dumps({"image_processor_type": name} | settings)
    (classifier / "preprocessor_config.json").write_text(text)
    photo = Image.open(next(images.rglob("*.png"))).resize((45, 30))
    theirs = getattr(transformers, name).from_pretrained(classifier)(photo, return_tensors="pt")
    assert_same_features(sslvit.load(classifier)[1](photo), theirs["pixel_values"][0])


@pytest.mark.parametrize(
    "settings",
    [
        {"image_processor_type": "MobileViTImageProcessor"},
        {"size": 16, "do_center_crop": True, "crop_size": 32},
        {"do_resize": False, "do_center_crop": True, "crop_size": 16},
    ],
)
def test_other_processors_are_refused(settings, classifier):
    (classifier / "preprocessor_config.json").write_text(json.dumps(settings))
    with pytest.raises(InputError, match="cannot follow"):
        load_backbone(classifier)


def test_transformers_class_names_and_a_head_for_regression(classifier):
    edit(classifier / "config.json", id2label=None, label2id={"c": 2, "a": 0, "b": "1"})
    assert load_backbone(classifier).spec.classes == ("a", "b", "c")
    edit(classifier / "config.json", problem_type="regression")
    spec = load_backbone(classifier).spec
    assert (spec.classes, spec.task) == (("a", "b", "c"), "regression")


def test_timms_class_names(tmp_path):
    timm_folder(tmp_path, "vit_tiny_patch16_224", num_classes=3, **VIT)
    path = tmp_path / "config.json"
    config = json.loads(path.read_text())
    view, names = config["pretrained_cfg"], ["a", "b", "c"]
    legacy = view | {key: config[key] for key in ("architecture", "model_args")}
    for given, expected in (
        (config | {"label_names": {"2": "c", "0": "a", "1": "b"}}, names),
        (config | {"label_names": {"2": "c"}}, ["0", "1", "c"]),
        (config | {"pretrained_cfg": view | {"label_names": names}}, names),
        (legacy | {"labels": names, "num_classes": 3}, names),
    ):
        path.write_text(json.dumps(given))
        assert list(load_backbone(tmp_path).spec.classes) == expected


def test_a_classifier_without_its_processor_is_refused(classifier):
    (classifier / "preprocessor_config.json").unlink()
    with pytest.raises(InputError, match=r"no preprocessor_config\.json"):
        load_backbone(classifier)


@pytest.mark.parametrize("view", [{"image_size": (16, 24)}, {"crop_mode": "border"}])
def test_a_view_that_transformers_lacks_is_refused_or_replaced(view, images, tmp_path):
    spec = BackboneSpec("vit_base_patch16_224", VIT | {"patch_size": 8}, (16, 16), "cls")
    for name, classes in (("headed", ("a", "b")), ("bare", ())):
        saving.save(create(spec.changed(classes=classes, **view)), tmp_path / name, [])
    with pytest.raises(InputError, match="its answers would change"):
        export(tmp_path / "headed", tmp_path / "out", "transformers")
    export(tmp_path / "bare", tmp_path / "out", "transformers")
    photo = Image.open(next(images.rglob("*.png"))).resize((45, 30))
    theirs = transformers.AutoImageProcessor.from_pretrained(tmp_path / "out")(photo)
    ours = sslvit.load(tmp_path / "out")[1](photo)
    torch.testing.assert_close(ours, theirs["pixel_values"][0], rtol=0, atol=0.04)  # two levels
    assert '"crop_mode": "squash"' in (tmp_path / "out" / "README.md").read_text()
