"""What `accelerate launch` was asked for. Each setting is followed, or refused by name.

Most settings arrive in the environment. There a choice looks the same as the launcher's default,
so where that matters, its command line and config file are read too.
"""

import os
from typing import Any

import psutil

from sslvit.errors import require
from sslvit.runtime.yaml_config import Settings

# By variable: the setting's name in `accelerate config`, and the values that can be followed.
_LIMITS = {
    "ACCELERATE_MIXED_PRECISION": ("mixed_precision", ["no", "bf16", "fp16"]),
    "ACCELERATE_DYNAMO_BACKEND": ("dynamo_backend", ["no", "inductor", "eager", "aot_eager"]),
    # The other modes record CUDA graphs, in which a block's second call overwrites its first.
    "ACCELERATE_DYNAMO_MODE": ("dynamo_mode", ["default", "max-autotune-no-cudagraphs"]),
    "FSDP_OFFLOAD_PARAMS": ("fsdp_offload_params", ["false"]),
    "FSDP_ACTIVATION_CHECKPOINTING_OFFLOAD": ("fsdp_activation_checkpointing_offload", ["false"]),
    "FSDP_AUTO_WRAP_POLICY": ("fsdp_auto_wrap_policy", ["transformer_based_wrap"]),
    "FSDP_SHARDING_STRATEGY": ("fsdp_sharding_strategy", ["full_shard", "shard_grad_op"]),
    "FSDP_RESHARD_AFTER_FORWARD": (
        "fsdp_reshard_after_forward",
        ["true", "false", "full_shard", "shard_grad_op"],
    ),
} | {
    f"PARALLELISM_CONFIG_{kind.upper()}_SIZE": (f"parallelism_config_{kind}_size", ["1"])
    for kind in ("dp_replicate", "tp", "cp", "sp")
}


def check() -> None:
    """Refuse the launcher's settings that sslvit cannot follow."""
    kind = _distributed_type()
    require(
        kind in ("NO", "MULTI_GPU", "FSDP"),
        f"Your Accelerate settings have distributed_type {kind}, which sslvit cannot follow. Use "
        "NO, MULTI_GPU or FSDP. Without a GPU, MULTI_GPU starts CPU processes.",
    )
    for variable, (name, followed) in _LIMITS.items():
        value = _getenv(variable) or followed[0]
        require(
            value in followed,
            f"Your Accelerate settings have {name} {value}, which sslvit cannot follow. "
            f"Use {' or '.join(followed)}.",
        )


def precision() -> str | None:
    """Return the precision that the user chose, if any: a bare launch also says `no`."""
    asked = _getenv("ACCELERATE_MIXED_PRECISION")
    if asked != "no":
        return asked or None
    return "fp32" if _user_setting("mixed_precision") == "no" else None


def train_settings() -> Settings:
    """Return the keys of the `train` section that the launcher's settings stand for."""
    settings: Settings = {}
    if (half := precision()) in ("bf16", "fp16"):
        settings["precision"] = half
    if _getenv("ACCELERATE_DYNAMO_BACKEND") not in ("", "no"):
        settings["compile"] = True
    elif _user_setting("dynamo_backend") == "no":
        settings["compile"] = False
    if _is_on("ACCELERATE_USE_FSDP"):
        settings["fsdp"] = True
        if _is_on("FSDP_ACTIVATION_CHECKPOINTING"):
            settings["gradient_checkpointing"] = True
    return settings


def compile_options() -> dict[str, Any]:
    """Return the keyword arguments for `torch.compile`."""
    backend, mode = _getenv("ACCELERATE_DYNAMO_BACKEND"), _getenv("ACCELERATE_DYNAMO_MODE")
    return {
        "backend": "inductor" if backend in ("", "no") else backend,
        "mode": None if mode in ("", "default") else mode,
        "fullgraph": _is_on("ACCELERATE_DYNAMO_USE_FULLGRAPH"),
        "dynamic": _is_on("ACCELERATE_DYNAMO_USE_DYNAMIC"),
    }


def reshards_after_forward() -> bool:
    asked = _getenv("FSDP_RESHARD_AFTER_FORWARD") in ("true", "full_shard")
    return asked and _getenv("FSDP_SHARDING_STRATEGY") != "shard_grad_op"


def wants_cpu() -> bool:
    return _is_on("ACCELERATE_USE_CPU")


def pass_on_affinity() -> None:
    """Pass `enable_cpu_affinity` on to Accelerate, whose launcher drops it from a config file."""
    if _user_setting("enable_cpu_affinity"):
        os.environ["ACCELERATE_CPU_AFFINITY"] = "1"


def pins_cores() -> bool:
    return _is_on("ACCELERATE_CPU_AFFINITY")


def left_one_thread() -> bool:
    """Return whether OMP_NUM_THREADS=1 is a launcher's default, rather than the user's choice."""
    launched = "ACCELERATE_MIXED_PRECISION" in os.environ or "LOCAL_RANK" in os.environ
    if not launched or os.environ.get("OMP_NUM_THREADS", "1") != "1":
        return False
    if _user_setting("num_cpu_threads_per_process"):
        return False
    try:  # the environment that the launcher began with
        return "OMP_NUM_THREADS" not in psutil.Process(os.getppid()).environ()
    except psutil.Error:  # another user's, such as Slurm's daemon
        return True


def _distributed_type() -> str:
    for plugin in ("DEEPSPEED", "MEGATRON_LM", "FSDP"):
        if _is_on(f"ACCELERATE_USE_{plugin}"):
            return plugin
    if _user_setting("multi_gpu"):
        return "MULTI_GPU"
    kind = _user_setting("distributed_type")
    return kind.value if kind else "NO"


def _user_setting(name: str) -> Any:
    """Return a setting from the launcher's flags, or else its config file, or else None."""
    if "ACCELERATE_MIXED_PRECISION" not in os.environ:  # which the launcher always sets
        return None
    if (words := _launcher_arguments()) is None:
        return None
    from accelerate.commands.config.config_args import default_config_file, load_config_from_file
    from accelerate.commands.launch import launch_command_parser

    flags, _ = launch_command_parser().parse_known_args(words)
    if getattr(flags, name, None):
        return getattr(flags, name)
    if flags.config_file or (os.path.isfile(default_config_file) and not flags.cpu):  # noqa: PTH113
        return getattr(load_config_from_file(flags.config_file), name, None)
    return None


def _launcher_arguments() -> list[str] | None:
    for process in psutil.Process().parents():
        try:
            words = process.cmdline()
        except psutil.Error:
            return None
        # `accelerate launch`, `accelerate-launch` or `-m accelerate.commands.launch`
        for place, word in enumerate(words):
            if word.endswith("launch") and "accelerate" in words[place - 1] + word:
                return words[place + 1 :]
    return None


def _getenv(name: str) -> str:
    return os.environ.get(name, "").lower()


def _is_on(name: str) -> bool:
    return _getenv(name) in ("true", "1")
