"""A backbone as the folder that timm loads. An export is one, and every checkpoint holds one."""

from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from sslvit import storage
from sslvit.backbones.base import Backbone
from sslvit.backbones.build import create
from sslvit.backbones.spec import BackboneSpec
from sslvit.errors import InputError, require

BACKBONE = storage.Format("sslvit-backbone", 1)
CONFIG = "config.json"
WEIGHTS = "model.safetensors"


def write(backbone: Backbone, folder: Path) -> None:
    spec = backbone.spec
    args = spec.model_args()
    # Written in full, so that nothing is inherited from the architecture's stock weights.
    config = {
        "architecture": spec.architecture,
        "num_classes": 0,
        "num_features": backbone.dim,
        "global_pool": args["global_pool"],
        "model_args": args,
        "pretrained_cfg": spec.preprocessing()
        | {
            "fixed_input_size": True,
            "num_classes": 0,
            "first_conv": "patch_embed.proj",
            "classifier": "head.fc" if spec.is_swin else "head",
        },
        "sslvit": BACKBONE.stamp() | {"position_resize": spec.position_resize},
    }
    storage.write_json(folder / CONFIG, config)
    write_tensors(folder / WEIGHTS, backbone.net.state_dict())


def read(folder: Path) -> Backbone:
    config = storage.read_json(folder / CONFIG)
    require("sslvit" in config, f"{folder} was not written by sslvit, which loads only its own.")
    BACKBONE.check(config["sslvit"], folder / CONFIG)
    args, view = config["model_args"], config["pretrained_cfg"]
    size, pool, _ = args.pop("img_size"), args.pop("global_pool"), args.pop("fc_norm", None)
    spec = BackboneSpec(
        architecture=config["architecture"],
        args=args,
        image_size=tuple(size),
        pool="cls" if pool == "token" else "mean",
        mean=tuple(view["mean"]),
        std=tuple(view["std"]),
        crop_pct=view["crop_pct"],
        position_resize=config["sslvit"]["position_resize"],
    )
    backbone = create(spec)
    try:
        backbone.load_weights(read_tensors(folder / WEIGHTS))
    except RuntimeError as error:
        raise InputError(f"{folder / WEIGHTS} does not fit its {CONFIG}. {error}") from None
    return backbone


def write_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    try:
        save_file(plain, path, metadata={"format": "pt"})
    except SafetensorError as error:  # its name for a full disk
        raise OSError(str(error)) from None
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors may leave it owner-only


def read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        return load_file(path)
    except (OSError, SafetensorError) as error:
        raise InputError(
            f"Cannot read {path} ({error}). Restore it; or, if it is a checkpoint, "
            "remove that checkpoint's folder to use the one before."
        ) from None
