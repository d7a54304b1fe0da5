"""The manual's table of settings. Accelerate's own code turns a config into an environment."""

import dataclasses
import inspect
import os
import re
import sys
from pathlib import Path

import psutil
import pytest
import torch
import yaml
from accelerate import Accelerator
from accelerate.commands import launch as accelerate
from accelerate.commands.config import cluster
from accelerate.commands.config.config_args import ClusterConfig
from accelerate.state import AcceleratorState
from accelerate.utils.launch import prepare_multi_gpu_env, prepare_simple_launcher_cmd_env

import sslvit
from sslvit import InputError
from sslvit.run.config import load_config
from sslvit.runtime import distributed, hardware, launcher
from support import ON_CPU, ROOT, execute, losses, tiny

CPU = torch.device("cpu")
FSDP = {"distributed_type": "FSDP", "num_processes": 2}
INDUCTOR = {"dynamo_backend": "INDUCTOR"}
MACHINES = {"distributed_type": "MULTI_GPU", "num_processes": 8, "num_machines": 2}
MACHINES |= {"machine_rank": 1, "main_process_ip": "127.0.0.1", "main_process_port": 1234}
MACHINES |= {"rdzv_backend": "c10d", "same_network": True}
TPU = {"downcast_bf16": True, "main_training_function": "main", "tpu_name": "a", "tpu_zone": "b"}
TPU |= {"tpu_use_cluster": False, "tpu_use_sudo": True, "tpu_env": [], "tpu_vm": []}
TPU |= {"commands": [], "command_file": "c"}
MECHANICS = {"fsdp_version": 1, "fsdp_transformer_layer_cls_to_wrap": "Block"}
MECHANICS |= {"fsdp_backward_prefetch": "BACKWARD_PRE", "fsdp_forward_prefetch": True}
MECHANICS |= {"fsdp_use_orig_params": False, "fsdp_state_dict_type": "SHARDED_STATE_DICT"}
MECHANICS |= {"fsdp_sync_module_states": True, "fsdp_cpu_ram_efficient_loading": True}


def dynamo(**more):
    return {"dynamo_config": INDUCTOR | {f"dynamo_{key}": value for key, value in more.items()}}


def fsdp(**more):
    return FSDP | {"fsdp_config": {f"fsdp_{key}": value for key, value in more.items()}}


def parallelism(**sizes):
    more = {f"parallelism_config_{key}": value for key, value in sizes.items()}
    return fsdp(version=2) | {"parallelism_config": more}


def train():
    return load_config("mae_vit_b").train


def precision():
    return hardware.choose_precision("auto", torch.device("meta"))


def option(name):
    return lambda: launcher.compile_options()[name]


# A config, what to ask under it, and the answer.
FOLLOWED = [
    ({"mixed_precision": "no"}, launcher.precision, "fp32"),
    ({"mixed_precision": "bf16"}, precision, "bf16"),
    ({"mixed_precision": "fp16"}, lambda: (train().precision, precision()), ("fp16", "fp16")),
    ({"compute_environment": "LOCAL_MACHINE"}, launcher.precision, None),
    ({"use_cpu": True}, launcher.wants_cpu, True),
    (
        {"enable_cpu_affinity": True},
        lambda: launcher.pass_on_affinity() or launcher.pins_cores(),
        True,
    ),
    ({"debug": True}, lambda: os.environ["ACCELERATE_DEBUG_MODE"], "true"),
    ({"gpu_ids": "2,3"}, lambda: os.environ["CUDA_VISIBLE_DEVICES"], "2,3"),
    (dynamo(), lambda: (train().compile, option("backend")()), (True, "inductor")),
    (dynamo(backend="AOT_EAGER"), option("backend"), "aot_eager"),
    (dynamo(mode="max-autotune-no-cudagraphs"), option("mode"), "max-autotune-no-cudagraphs"),
    (dynamo(use_fullgraph=True), option("fullgraph"), True),
    (dynamo(use_dynamic=True), option("dynamic"), True),
    (dynamo(use_regional_compilation=False), lambda: train().compile, True),
    (fsdp(reshard_after_forward=True), launcher.reshards_after_forward, True),
    (fsdp(reshard_after_forward="FULL_SHARD"), launcher.reshards_after_forward, True),
    (fsdp(reshard_after_forward=False), launcher.reshards_after_forward, False),
    (fsdp(reshard_after_forward="SHARD_GRAD_OP"), launcher.reshards_after_forward, False),
    (fsdp(activation_checkpointing=True), lambda: train().gradient_checkpointing, True),
    (fsdp(auto_wrap_policy="TRANSFORMER_BASED_WRAP"), lambda: train().fsdp, True),
    (FSDP | {"fsdp_config": MECHANICS}, lambda: train().fsdp, True),
    (parallelism(dp_shard_size=2), lambda: train().fsdp, True),
]
# A config, and what its refusal names.
REFUSED = [
    ({"mixed_precision": "fp8", "fp8_config": {"backend": "TE"}}, "mixed_precision fp8"),
    ({"distributed_type": "MULTI_XPU", "num_processes": 2}, "distributed_type MULTI_XPU"),
    ({"distributed_type": "DEEPSPEED", "deepspeed_config": {"zero_stage": 2}}, "DEEPSPEED"),
    ({"distributed_type": "MEGATRON_LM", "megatron_lm_config": {}}, "MEGATRON_LM"),
    ({"distributed_type": "MULTI_CPU", "mpirun_config": {}}, "MULTI_CPU"),
    ({"distributed_type": "XLA"} | TPU, "XLA"),
    (dynamo(backend="TENSORRT"), "dynamo_backend tensorrt"),
    (dynamo(mode="reduce-overhead"), "dynamo_mode reduce-overhead"),
    (fsdp(reshard_after_forward="HYBRID_SHARD"), "fsdp_reshard_after_forward hybrid_shard"),
    (fsdp(auto_wrap_policy="SIZE_BASED_WRAP", min_num_params=9), "fsdp_auto_wrap_policy"),
    (fsdp(offload_params=True), "fsdp_offload_params true"),
    (parallelism(dp_replicate_size=2), "parallelism_config_dp_replicate_size 2"),
    (parallelism(tp_size=2), "parallelism_config_tp_size 2"),
    (parallelism(cp_size=2, cp_comm_strategy="allgather"), "parallelism_config_cp_size 2"),
]


def written(folder, config):
    path = folder / "accelerate.yaml"
    path.write_text(yaml.safe_dump({"distributed_type": "NO", "num_processes": 1} | config))
    return str(path)


@pytest.fixture
def launched(tmp_path, monkeypatch):
    """Puts this process where the launcher would, and returns what it would give torchrun."""
    monkeypatch.setattr("accelerate.utils.launch.is_fp8_available", lambda: True)
    cuda = lambda **_: ("cuda", torch.cuda)  # noqa: E731
    monkeypatch.setattr("accelerate.utils.launch.get_torch_accelerator_backend", cuda)

    def under(config, *flags):
        words = ["--config_file", written(tmp_path, config), *flags, "-m", "sslvit.pretrain"]
        args, *_ = accelerate._validate_launch_command(
            accelerate.launch_command_parser().parse_args(words)
        )
        several = args.multi_gpu or args.use_fsdp or args.use_megatron_lm
        found = prepare_multi_gpu_env(args) if several else prepare_simple_launcher_cmd_env(args)[1]
        for name, value in ({"ACCELERATE_CPU_AFFINITY": "0"} | found).items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(launcher, "_launcher_arguments", lambda: words)
        return args

    return under


def names_in(config):
    groups = ("dynamo_config", "fsdp_config", "parallelism_config")
    return {name for key in config for name in (config[key] if key in groups else [key])}


def test_the_table_has_every_setting_and_a_test_for_each():
    status = {}
    for row in re.findall(
        r"^\| `.*", (ROOT / "docs/reference/accelerate.md").read_text(), re.MULTILINE
    ):
        names, word = row.split("|")[1:3]
        status |= dict.fromkeys(re.findall(r"`(\w+)`", names), word.strip())
    asked = re.findall(
        r'(?:fsdp_config\[|(dynamo|parallelism_config)\w*\[prefix \+ )"(\w+)"\] =',
        inspect.getsource(cluster),
    )
    known = {field.name: {} for field in dataclasses.fields(ClusterConfig)}
    assert status.keys() == names_in(known) | {"_".join(filter(None, parts)) for parts in asked}
    tested = {
        "Followed": set(MACHINES).union(*(names_in(config) for config, *_ in FOLLOWED)),
        "Refused": set().union(*(names_in(config) for config, _ in REFUSED)),
    }
    assert [name for name, word in status.items() if name not in tested[word]] == []


@pytest.mark.parametrize(("config", "question", "answer"), FOLLOWED)
def test_a_setting_is_followed(launched, config, question, answer):
    launched(config)
    launcher.check()
    assert question() == answer


@pytest.mark.parametrize(("config", "name"), REFUSED)
def test_a_setting_is_refused_by_name_before_data_or_model_is_opened(launched, config, name):
    launched(config)
    with pytest.raises(InputError, match=f"Accelerate settings have .*{name}"):
        sslvit.train("mae_vit_b", ["data.train=nowhere"])
    with pytest.raises(InputError, match=name):
        sslvit.embed("./nothing", "nowhere")


def test_the_machines_settings_reach_torchrun(launched):
    args = launched(MACHINES, "--rdzv_backend", "c10d", "--same_network")
    launcher.check()
    found = args.nproc_per_node, args.nnodes, args.node_rank, args.master_addr, args.master_port
    assert (*found, args.rdzv_backend) == ("4", "2", 1, "127.0.0.1", "1234", "c10d")


def test_accelerate_runs_no_module_on_sagemaker(monkeypatch):
    monkeypatch.setattr(accelerate, "is_sagemaker_available", lambda: True)
    args = accelerate.launch_command_parser().parse_args(["-m", "sslvit.pretrain"])
    with pytest.raises(ValueError, match="cannot be used with --module"):
        accelerate.sagemaker_launcher(None, args)


def test_flags_win_over_the_file_and_sslvits_keys_over_both(launched):
    launched({"mixed_precision": "fp16"} | dynamo(), "--mixed_precision", "no")
    assert precision() == "fp32"
    own = load_config("mae_vit_b", ["train.precision=bf16", "train.compile=false"]).train
    assert (hardware.choose_precision(own.precision, CPU), own.compile) == ("bf16", False)
    launched({}, "--dynamo_backend", "no")
    assert train().compile is False


def test_scoring_follows_the_precision(launched, trained, shards, unseen):
    launched({"mixed_precision": "bf16"})
    assert sslvit.score_knn(trained, shards, unseen, workers=0)["precision"] == "bf16"


def test_pinned_ranks_share_all_the_cores_and_need_nvml(launched, monkeypatch):
    launched({"enable_cpu_affinity": True})
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    monkeypatch.setattr(hardware.joblib, "cpu_count", lambda **_: 48)  # one of two sockets
    monkeypatch.setattr(psutil, "cpu_count", lambda **_: 96)
    monkeypatch.setattr(hardware, "check_cards", lambda: None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setitem(sys.modules, "pynvml", None)
    with pytest.raises(InputError, match=r"enable_cpu_affinity.*nvidia-ml-py"):
        distributed.start()
    assert hardware.cores() == 12


@pytest.mark.slow
@pytest.mark.parametrize("chosen", [False, True])
def test_a_real_launchers_defaults_are_told_from_choices(tmp_path, chosen):
    (tmp_path / "ask.py").write_text(
        "from sslvit.runtime import launcher\n"
        "print(launcher.precision(), launcher.left_one_thread())"
    )
    if chosen:
        (tmp_path / "accelerate").mkdir()
        default = tmp_path / "accelerate" / "default_config.yaml"
        Path(written(tmp_path, {"mixed_precision": "no"})).rename(default)
    environment = ON_CPU | {"HF_HOME": str(tmp_path), "OMP_NUM_THREADS": "1" if chosen else None}
    words = ["-m", "accelerate.commands.accelerate_cli", "launch", tmp_path / "ask.py"]
    assert execute(*words, env=environment).stdout == ("fp32 False\n" if chosen else "None True\n")


@pytest.mark.slow
def test_a_real_launch_with_fsdp_and_dynamo_follows_one_process(shards, trained, tmp_path):
    config = fsdp(version=2, reshard_after_forward=True) | dynamo(backend="EAGER")
    launch = ["-m", "accelerate.commands.launch", "--config_file", written(tmp_path, config)]
    launch += ["--main_process_port", 0, "-m", "sslvit.pretrain", "--config", "cifar/mae_vit"]
    said = execute(*launch, *tiny(shards, tmp_path / "run"), env=ON_CPU).stdout
    assert "fp32, compiled, FSDP" in said
    assert losses(tmp_path / "run") == pytest.approx(losses(trained), abs=1e-4)


@pytest.mark.parametrize("first", ["sslvit", "theirs"])
def test_a_users_own_accelerator_keeps_its_precision(trained, shards, first, unseen):
    def ours():
        assert sslvit.score_knn(trained, shards, unseen, precision="fp32")["precision"] == "fp32"

    def theirs():
        assert Accelerator(mixed_precision="bf16").mixed_precision == "bf16"

    try:
        for call in (ours, theirs, ours) if first == "sslvit" else (theirs, ours, theirs):
            call()
    finally:
        AcceleratorState._reset_state()
