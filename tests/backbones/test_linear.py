import copy

import pytest
import torch
from torch import nn

from sslvit.backbones.layers.linear import OneDNNLinear, linear_layers_in, use_onednn
from sslvit.runtime import hardware

pytestmark = pytest.mark.skipif(not hardware.cpu_has_bf16(), reason="needs a CPU with bf16")


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("bf16", [True, False])
@pytest.mark.parametrize("shape", [(24,), (5, 24), (3, 7, 24), (3, 0, 24)])
def test_outputs_and_gradients_are_those_of_torchs_layer(shape, bf16, frozen):
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(24, 40), nn.ReLU(inplace=True), nn.Linear(40, 8, bias=False))
    plain[0].requires_grad_(not frozen)
    ours, found = copy.deepcopy(plain), []
    use_onednn(ours)
    assert type(ours[0]) is OneDNNLinear
    x = torch.randn(*shape, 2, requires_grad=True)
    for net in (plain, ours):
        with torch.autocast("cpu", enabled=bf16):
            y = net(x[..., 0])  # which is not contiguous
        learned = [tensor for tensor in (x, *net.parameters()) if tensor.requires_grad]
        found.append([y, *torch.autograd.grad(y.float().square().sum(), learned)])
    torch.testing.assert_close(*found, rtol=0.02 * bf16, atol=0.02 * bf16)


def test_held_weights_give_autocasts_very_result_and_come_back_after_an_error():
    net, x = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)), torch.randn(4, 8)
    before = copy.deepcopy(net.state_dict())
    with torch.autocast("cpu", cache_enabled=False):
        expected = net(x)
        with pytest.raises(KeyError), linear_layers_in(torch.bfloat16, [net]):
            assert [layer.weight.dtype for layer in net] == [torch.bfloat16, torch.float32]
            assert torch.equal(net(x), expected)
            raise KeyError
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)
