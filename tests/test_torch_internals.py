"""Each private name of torch's, against public ones."""

import pytest
import torch

from sslvit.runtime import torch_internals


def tensors():
    return [torch.randn(3, 2), torch.randn(5)]


def test_norms_and_scaling():
    given = tensors()
    torch.testing.assert_close(torch_internals.norms(given), torch.stack([t.norm() for t in given]))
    expected = [2 * 3 * given[0], 2 * 5 * given[1]]
    torch_internals.scale_(given, torch.tensor(2.0))
    torch_internals.scale_(given, torch.tensor([3.0, 5.0]).unbind())
    torch.testing.assert_close(given, expected)


def test_lerp():
    given, ends = tensors(), tensors()
    expected = [start.lerp(end, 0.25) for start, end in zip(given, ends, strict=True)]
    torch_internals.lerp_(given, ends, torch.tensor(0.25))
    torch.testing.assert_close(given, expected)


def test_weight_norm():
    direction, gain = torch.randn(4, 3), torch.rand(4, 1)
    expected = gain * torch.nn.functional.normalize(direction)
    torch.testing.assert_close(torch_internals.weight_norm(direction, gain), expected)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_onednn_linear():
    x, weight, bias = torch.randn(5, 3), torch.randn(4, 3), torch.randn(4)
    torch.testing.assert_close(torch_internals.onednn_linear(x, weight, bias), x @ weight.T + bias)


def test_the_store_and_a_shards_memory():
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        torch_internals.default_store().set("key", "value")
        assert torch_internals.default_store().get("key") == b"value"
        sharded = distribute_tensor(torch.zeros(4), init_device_mesh("cpu", (1,)), [Shard(0)])
        local = torch_internals.local_shard(sharded).add_(1)
        assert (type(local), sharded.full_tensor().sum()) == (torch.Tensor, 4)
    finally:
        torch.distributed.destroy_process_group()


def test_graphs_are_limited_as_asked_and_a_failing_compiler_is_forgiven(request):
    graphs, limit = [], torch._dynamo.config.recompile_limit
    request.addfinalizer(lambda: torch_internals.allow_graphs(limit))  # monkeypatch would delete it
    torch_internals.allow_graphs(2)
    counted = torch.compile(
        lambda x: x + 1, backend=lambda graph, _: graphs.append(graph) or graph, dynamic=False
    )
    for size in range(2, 6):
        counted(torch.ones(size))
    assert len(graphs) == 2

    broken = torch.compile(lambda x: x + 2, backend=lambda *_: 1 / 0)
    with pytest.raises(Exception, match="ZeroDivisionError"):
        broken(torch.ones(1))
    with torch_internals.compile_errors_suppressed():
        assert broken(torch.ones(1)) == 3
