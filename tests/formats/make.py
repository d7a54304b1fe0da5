"""Stores toy files of every format: PYTHONPATH=tests python tests/formats/make.py NEW.tar.xz

Add an archive whenever a format's version rises. One that has been released never changes.
"""

import contextlib
import json
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import tifffile
from PIL import Image

import sslvit
from sslvit.data.packing.pack import pack
from sslvit.data.sources.indexing import write_shareable
from sslvit.data.sources.opening import open_data
from sslvit.interchange.export import export
from sslvit.run import budget
from support import losses, timm_folder, tiny, train_until, write_images

VIT = ["backbone.width=8", "backbone.depth=1"]
SWIN = ["backbone.width=4", "backbone.depth=[1,1]"]
START = {"img_size": 24, "patch_size": 4, "embed_dim": 8, "depth": 1, "num_heads": 2}
# Between them: every objective, backbone and optimizer.
RUNS = {
    "mae": ["mae_vit_b", *VIT, "optim.name=muon"],
    "crossmae": ["crossmae_vit_b", *VIT],
    "simmim": ["simmim_swin_b", *SWIN],
    "dino": ["dino_swin_t", *SWIN],
    "dinov2": ["dinov2_vit_l", *VIT, "backbone.layer_scale=1"],  # or KoLeo measures only rounding
    "lejepa": ["cifar/lejepa_vit", *VIT, "optim.name=adamw"],
    "infonce": ["cifar/infonce_vit", *VIT, "optim.name=adamw"],
    "classify": ["cifar/finetune_vit", *VIT, "optim.name=adamw", "data.val=photos"],
    "lars": ["probe/mae", *VIT],
    "sgd": ["probe/dino", *VIT],
    "distill": ["eurosat/distill_vit", *VIT, "optim.name=adamw", "objective.teacher=start"],
}
SHORT = ["train.steps=4", "train.batch_size=4", "train.checkpoint_every=2", "backbone.drop_path=0"]


def make_bands(expected):
    """Tiles of a 16-bit scene, and a run and an export that keep their bands and scale."""
    scene = np.random.default_rng(0).integers(0, 3000, (12, 36, 5), np.uint16)
    tifffile.imwrite("scene.tif", scene, photometric="minisblack", planarconfig="contig")
    pack(Path("scene.tif"), Path("tiles"), bands=(5, 1, 2, 3), tile=12)
    Path("scene.tif").unlink()
    settings = tiny("tiles", "bands", *SHORT, *VIT)
    expected["losses"]["bands"] = losses(sslvit.train("cifar/mae_vit", settings))
    shutil.rmtree("bands")
    train_until(2, "cifar/mae_vit", settings)
    export("bands", Path("bands-timm"))
    features = sslvit.embed("bands-timm", "tiles", precision="fp32", workers=0)["features"]
    expected["features of tiles"] = {"bands-timm": features.tolist()}


def make_labels(expected):
    """Packs with tags, groups and masks, and a saved probe of each kind."""
    files = sorted(path.relative_to("photos") for path in Path("photos").rglob("*.png"))
    rows = [
        f"{file},{('red|round', 'red', 'round')[i % 3]},p{i // 2}" for i, file in enumerate(files)
    ]
    Path("tags.csv").write_text("\n".join(["file,tags,patient", *rows]))
    pack(Path("photos"), Path("tagged"), labels=Path("tags.csv"))
    for file in files:
        ("masks" / file).parent.mkdir(parents=True, exist_ok=True)
        red = np.array(Image.open("photos" / file))[..., 0]
        Image.fromarray((red > 100).astype(np.uint8)).save("masks" / file)
    pack(Path("photos"), Path("masked"), masks=Path("masks"))
    shutil.rmtree("masks")
    expected["confidences"], expected["scores"] = {}, {}
    for data, head in (("photos", "attentive"), ("tagged", "linear"), ("masked", "linear")):
        sslvit.score_probe("start", data, head=head, save=f"{data}-probe", precision="fp32")
        rows = sslvit.predict(f"{data}-probe", "photos", precision="fp32")
        expected["confidences"][f"{data}-probe"] = [row[2] for row in rows]
        score = sslvit.score_knn("start", data, crop=data != "masked", precision="fp32")
        expected["scores"][data] = score["score"]


def make_segmenter(expected):
    """A run with a decoder."""
    recipe = "finetune/segment"
    more = *VIT, "optim.name=adamw", "optim.lr=1e-4", "objective.zoom=0.8"
    settings = tiny("masked", "segment", *SHORT, *more, recipe=recipe)
    expected["losses"]["segment"] = losses(sslvit.train(recipe, settings))
    shutil.rmtree("segment")
    train_until(2, recipe, settings)
    rows = sslvit.predict("segment", "photos", precision="fp32")
    expected["confidences"]["segment"] = [row[2] for row in rows]


def make_numbers(expected):
    """A pack with measurements, and a saved regression probe."""
    files = sorted(path.relative_to("photos") for path in Path("photos").rglob("*.png"))
    rows = [f"{file},{i / 4},{1000 * i if i % 5 else ''}" for i, file in enumerate(files)]
    Path("numbers.csv").write_text("\n".join(["file,a,b", *rows]))
    pack("photos", "measured", labels="numbers.csv", label_column="a,b")
    sslvit.score_probe("start", "measured", save="measured-probe", precision="fp32")
    rows = sslvit.predict("measured-probe", "photos", precision="fp32")
    expected["measurements"] = {"measured-probe": [row[1:] for row in rows]}
    score = sslvit.score_knn("start", "measured", crop=True, precision="fp32")
    expected["scores"]["measured"] = score["score"]


def make_adaptations(expected):
    expected["jobs"] = {"adapt": {}, "distill": {"student": "start"}, "fit": {}}
    for command, options in expected["jobs"].items():
        options |= {"start": "start", "minutes": 1, "out": f"{command}-job"}
        with mock.patch.object(budget, "fit_to_minutes", lambda *_: 3):
            getattr(sslvit, command)("photos", **options)


def make():
    timm_folder(Path("start"), "vit_tiny_patch16_224", num_classes=0, **START)
    write_images(Path("photos"), {"ant": 6, "bee": 6}, seed=1)
    pack(write_images(Path("images"), {"ant": 3, "bee": 3}), Path("packed"))
    shutil.rmtree("images")
    write_shareable(open_data("packed/shard-000000.tar"), Path("indexed"))
    expected = {"losses": {}, "features": {}}
    for name, (recipe, *more) in RUNS.items():
        settings = tiny("packed", name, *SHORT, *more, recipe=recipe)
        expected["losses"][name] = losses(sslvit.train(recipe, settings))
        shutil.rmtree(name)
        train_until(2, recipe, [*settings, f"train.report={name == 'mae'}"])
    exports = {
        f"{name}-{library}": (name, library)
        for name in ("classify", "simmim")
        for library in ("timm", "transformers")
    }
    for folder, (name, library) in exports.items():
        export(name, Path(folder), library)
    make_bands(expected)
    make_labels(expected)
    make_segmenter(expected)
    make_numbers(expected)
    make_adaptations(expected)
    for model in (*RUNS, *exports, "adapt-job/model", "distill-job/model", "fit-job/model"):
        features = sslvit.embed(model, "packed", precision="fp32", workers=0)["features"]
        expected["features"][model] = features.tolist()
    Path("expected.json").write_text(json.dumps(expected))


if __name__ == "__main__":
    with (
        tarfile.open(sys.argv[1], "x:xz") as archive,
        tempfile.TemporaryDirectory() as scratch,
        contextlib.chdir(scratch),
    ):
        make()
        archive.add(".", filter=lambda each: each.replace(uname="", gname="", deep=False))
