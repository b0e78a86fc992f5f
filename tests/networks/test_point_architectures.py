"""The catalogue of networks that go inside a point."""

import pytest
import torch
from torch import nn

import silva_networks as silva
from silva_networks.jacobian import Jacobian
from silva_networks.point_architectures import _SpectralConv2d

LAYOUTS = {
    "(..., channels)": ((2, 4), {"dim": 4}),
    "(batch, tokens, channels)": ((2, 3, 4), {"dim": 4}),
    "(batch, channels, height, width)": ((2, 3, 5, 6), {"channels": 3}),
}


def test_there_are_ten():
    assert len(set(silva.available_silva_point_architectures())) == 10


@pytest.mark.parametrize("name", silva.available_silva_point_architectures())
def test_each_settles_inside_a_point_trains_and_keeps_samples_apart(name):
    shape, sizes = LAYOUTS[silva.silva_point_architecture_info(name).state_layout]
    tokens = {"tokens": 3} if name == "mlp_mixer" else {}
    network = silva.silva_point_architecture(name, **sizes, **tokens).double().eval()
    config = silva.SolverConfig(max_iter=100, tol=1e-10)
    layer = silva.SILVACortexLayer(
        input_encoder=nn.Identity(), state_network=network, normalize=False, config=config
    )
    x, v = torch.randn(2, *shape).double()
    result = layer(x, return_result=True)
    assert result.converged
    torch.testing.assert_close(result.z[:1], layer(x[:1]))
    result.z.square().sum().backward()
    assert all(p.grad.any() for p in network.parameters())

    expected = (network(x + 1e-6 * v) - network(x - 1e-6 * v)) / 2e-6
    for route in ("func", "autograd"):
        pulled = Jacobian(network, x, route).vjp(x)
        torch.testing.assert_close((pulled * v).sum(), (expected * x).sum())
    at_zero = silva.hutchinson_jacobian_norm(network, torch.zeros_like(x))
    assert at_zero.isfinite()


def test_a_spectral_convolution_scales_low_modes_and_drops_high_ones():
    module = _SpectralConv2d(1, 2, 2)
    for weight in module.parameters():
        weight.detach().copy_(torch.tensor([3.0, 0.0]))
    angles = torch.arange(8) * torch.pi / 4
    low, high = ((cycles * angles[:, None] + angles).cos()[None, None] for cycles in (-1, 3))
    torch.testing.assert_close(module(low + high), 3 * low)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: silva.silva_point_architecture("resnet"), "residual_cnn"),
        (lambda: silva.silva_point_architecture("mlp", dim=4, depth=0), "depth"),
        (lambda: silva.silva_point_architecture("residual_cnn", channels=2, kernel_size=2), "odd"),
        (lambda: silva.silva_point_architecture("transformer", dim=4)(torch.ones(3, 4)), "tokens"),
    ],
)
def test_misuse_is_explained(use, message):
    with pytest.raises(ValueError, match=message):
        use()
