import re

import psutil
import pytest
import torch

from sslvit import InputError
from sslvit.features.extraction import batch_size
from sslvit.runtime import cards, distributed, hardware
from support import build, execute

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("environment", "threads"),
    [
        ({"ACCELERATE_MIXED_PRECISION": "no", "OMP_NUM_THREADS": "1"}, [12]),
        ({"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "4", "OMP_NUM_THREADS": "1"}, [3]),
        ({"ACCELERATE_MIXED_PRECISION": "no", "OMP_NUM_THREADS": "5"}, []),
        ({"OMP_NUM_THREADS": "1"}, []),
    ],
)
def test_only_a_launchers_single_thread_is_undone(monkeypatch, environment, threads):
    asked = []
    monkeypatch.setattr(hardware.joblib, "cpu_count", lambda **_: 12)
    monkeypatch.setattr(torch, "set_num_threads", asked.append)
    monkeypatch.setattr(psutil.Process, "environ", lambda _: {})  # the launcher's own
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    hardware.use_threads()
    assert asked == threads


@pytest.mark.parametrize(
    ("features", "expected"),
    [({"avx512_bf16": True}, "bf16"), ({"amx_bf16": True}, "bf16"), ({"avx2": True}, "fp32")],
)
def test_a_cpu_gets_bf16_only_if_it_has_the_instructions(monkeypatch, features, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
    assert hardware.choose_precision("auto", CPU) == expected


def test_fp16_on_a_cpu_is_refused_rather_than_ignored():
    with pytest.raises(InputError, match="needs a GPU"):
        hardware.choose_precision("fp16", CPU)


def test_idle_threads_spin_briefly_unless_the_user_has_a_policy():
    ask = "import os, sslvit; print(os.environ.get('GOMP_SPINCOUNT'))"
    for policy, spins in ((None, "2000"), ("ACTIVE", "None")):
        environment = {"OMP_WAIT_POLICY": policy, "GOMP_SPINCOUNT": None}
        assert execute("-c", ask, env=environment).stdout.strip() == spins


def test_workers_follow_the_cores(monkeypatch):
    monkeypatch.setattr(hardware.joblib, "cpu_count", lambda **_: 224)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    assert hardware.default_workers(torch.device("cuda")) == 27


def test_a_swin_is_scored_in_batches_that_fill_a_card():
    with torch.device("meta"):
        backbones = [
            build(recipe, shrink=False).backbone for recipe in ("mae_vit_b", "dino_swin_t")
        ]
    assert [batch_size(each, torch.device("cuda")) for each in backbones] == [334, 167]


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def with_card(card, cuda="13.0", starts=False):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{card}'\necho '{card}'\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path))
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        capability = tuple(map(int, card.split()[-1].split(".")))
        answers = {"is_available": starts, "device_count": 8 if cuda else 0}
        answers |= {
            "get_device_capability": capability,
            "get_arch_list": ["sm_75", "sm_80", "sm_90"],
        }
        for name, answer in answers.items():
            monkeypatch.setattr(torch.cuda, name, lambda answer=answer: answer)

    return with_card


@pytest.mark.parametrize(
    ("card", "cuda", "starts", "cause", "cure"),
    [
        ("NVIDIA A100, 535.104.05, 8.0", "13.0", False, "cannot start CUDA 13.0", "=cu126"),
        ("Tesla V100, 580.65.06, 7.0", "13.0", True, "compute capability, 7.0", "=cu126"),
        ("NVIDIA B200, 570.86.10, 10.0", "12.6", True, "compute capability, 10.0", "=cu128"),
        ("NVIDIA H100, 580.65.06, 9.0", None, False, "without CUDA", "=cu130"),
        ("Tesla T4, 510.47.03, 7.5", "13.0", False, "cannot start", "driver 525 or newer"),
    ],
)
def test_a_card_that_torch_cannot_use_is_refused_with_the_cure(
    machine, monkeypatch, card, cuda, starts, cause, cure
):
    machine(card, cuda, starts)
    with pytest.raises(InputError, match=re.compile(f"{cause}.*{cure}", re.DOTALL)):
        distributed.start()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    hardware.check_cards()


def test_set_up_takes_another_build_only_where_it_must(machine):
    for card, build_name in (("NVIDIA L4, 580.65.06, 8.9", ""), ("A, B, 550.54.15, 8.9", "cu126")):
        machine(card, starts=True)
        hardware.check_cards()
        assert len(cards.installed()) == 2
        assert execute("-S", "-m", "sslvit.runtime.cards").stdout == f"{build_name}\n"
