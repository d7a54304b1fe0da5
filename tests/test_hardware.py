import pytest
import torch

from sslvit import InputError, hardware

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
