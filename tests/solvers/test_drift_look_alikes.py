"""Convolutions that carry nothing far, and whose bars must get no allowance for drift."""

import pytest
import torch
from torch import nn

from silva_networks import Jacobian, spectrum
from silva_networks.krylov import Gauge, extents
from silva_networks.samples import Leading


@pytest.mark.parametrize(("channels", "side", "seed"), [(8, 36, 2), (16, 28, 1), (16, 28, 5)])
def test_a_convolution_under_a_norm_keeps_a_tenth_of_its_margin(channels, side, seed):
    torch.manual_seed(seed)
    body = nn.Sequential(nn.Conv2d(channels, channels, 3, padding=1), nn.GroupNorm(2, channels))
    gain, size = (0.25, 0.3) if seed % 2 else (0.5, 1.0)
    x = size * torch.randn(1, channels, side, side)

    def f(z):
        return torch.tanh(gain * body(z) + x)

    z = torch.zeros_like(x)
    for _ in range(40):
        z = f(z).detach()
    product, eps = Jacobian(f, z).product, torch.finfo().eps
    found = extents(product, z, Leading(z.shape, 1), [Gauge()], precision=eps, coarse=True)
    precise = spectrum(f, z)
    assert precise.converged
    assert abs(found.value - precise.radius) <= found.error <= 0.1 * (1 - found.value)
