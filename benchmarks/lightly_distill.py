"""The peer of `sslvit distill`: lightly-train's distillation, with the same teacher and student.

    sslvit export facebook/dinov2-small TEACHER --image-size 518
    ITS_PYTHON benchmarks/lightly_distill.py IMAGES TEACHER OUT STEPS

lightly-train is AGPL, so it gets an environment of its own: pip install 'lightly-train[timm]'.
OUT/model is the student as a timm folder, which `benchmarks/adapt.py` scores.
"""

import argparse
import os
import time
from pathlib import Path

import timm
import torch
from safetensors.torch import load_file
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from timm.models._hub import save_for_hf

STUDENT = {"patch_size": 8, "embed_dim": 128, "depth": 4, "num_heads": 4, "global_pool": "avg"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, kind in {"images": Path, "teacher": Path, "out": Path, "steps": int}.items():
        parser.add_argument(name, type=kind)
    parser.add_argument("--size", type=int, default=56, help="of both models: a multiple of 56")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--lr", type=float, default=5e-4, help="at its reference batch of 1,536")
    parser.add_argument("--mild", action="store_true", help="our crops and flips, and no colour")
    args = parser.parse_args()

    began = time.perf_counter()
    os.environ.update(LIGHTLY_TRAIN_EVENTS_DISABLED="1", LIGHTLY_TRAIN_POSTHOG_KEY="")
    import lightly_train

    args.out.mkdir(parents=True)
    weights = load_file(args.teacher / "model.safetensors") | {"mask_token": torch.zeros(1, 384)}
    torch.save(weights, args.out / "teacher.pt")
    shape = STUDENT | {"img_size": args.size, "num_classes": 0, "fc_norm": False}
    student = timm.create_model("vit_tiny_patch16_224", **shape)
    views: dict = {"image_size": (args.size, args.size)}
    if args.mild:
        views |= {"random_resize": {"min_scale": 0.8}, "random_flip": {"vertical_prob": 0.5}}
        views |= dict.fromkeys(["color_jitter", "random_gray_scale", "gaussian_blur"])
    lightly_train.pretrain(
        out=args.out / "run",
        data=args.images,
        model=student,
        method="distillation",
        method_args={"teacher": "dinov2/vits14-noreg", "teacher_weights": f"{args.out}/teacher.pt"},
        batch_size=args.batch_size,
        num_workers=0,
        optim_args={"lr": args.lr},
        transform_args=views,
        trainer_args={"max_steps": args.steps},
    )

    student.pretrained_cfg |= {"mean": IMAGENET_DEFAULT_MEAN, "std": IMAGENET_DEFAULT_STD}
    student.pretrained_cfg |= {"input_size": (3, args.size, args.size), "crop_pct": 1.0}
    save_for_hf(student, args.out / "model", model_args=shape, safe_serialization=True)
    print(f"lightly-train took {(time.perf_counter() - began) / 60:.1f} minutes.")


if __name__ == "__main__":
    main()
