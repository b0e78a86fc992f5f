"""Maps of sequences that carry disturbances one way, each with its exact eigenvalues.

Their Jacobians are triangular by blocks, or tridiagonal and constant along their diagonals.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import conv1d, pad

from .coverage import Tally
from .large_maps import tally_coarse_bars

Linear = Callable[[Tensor], Tensor]


def causal_convolution(channels: int, length: int, taps: int) -> tuple[Linear, Tensor]:
    """The Jacobian of a causal convolution under a tanh, on states (1, channels, length)."""
    kernel = torch.randn(channels, channels, taps) / (channels * taps) ** 0.5
    slopes = 1 - (torch.rand(()) * torch.randn(channels, length)).tanh() ** 2
    blocks = slopes.T[:, :, None] * kernel[:, :, -1]
    eigenvalues = torch.linalg.eigvals(blocks.double()).flatten()
    return lambda z: slopes * conv1d(pad(z, (taps - 1, 0)), kernel), eigenvalues


def advection(
    length: int, stays: float, forwards: float, backwards: float
) -> tuple[Linear, Tensor]:
    """These shares of each entry stay, and move a place along the last axis either way."""
    angles = torch.arange(1, length + 1, dtype=torch.float64) * math.pi / (length + 1)
    eigenvalues = stays + 2 * (forwards * backwards) ** 0.5 * angles.cos()

    def linear(z: Tensor) -> Tensor:
        return stays * z + forwards * pad(z, (1, -1)) + backwards * pad(z, (-1, 1))

    return linear, eigenvalues.to(torch.complex128)


def fading_memory(channels: int, length: int, decay: float) -> tuple[Linear, Tensor]:
    """Each position reads a fading mean of itself and all before it, by way of an FFT."""
    mixing = torch.randn(channels, channels) / channels**0.5
    response = torch.fft.rfft((1 - decay) * decay ** torch.arange(length), 2 * length)

    def linear(z: Tensor) -> Tensor:
        return mixing @ torch.fft.irfft(torch.fft.rfft(z, 2 * length) * response)[..., :length]

    return linear, (1 - decay) * torch.linalg.eigvals(mixing.double())


def _uniform(low: float, high: float) -> float:
    return low + (high - low) * torch.rand(()).item()


TRAVELLING: dict[str, Callable[[int, int], tuple[Linear, Tensor]]] = {
    "causal convolution": lambda c, n: causal_convolution(c, n, int(torch.randint(2, 6, ()))),
    "advection": lambda _, n: advection(n, _uniform(0, 1), 1, _uniform(0.1, 0.8)),
    "fading memory": lambda c, n: fading_memory(c, n, _uniform(0.1, 0.5)),
}


def measure_travelling(family: str, radius: float, tallies: list[Tally]) -> None:
    """Measure one map of this radius, on from 16 to 128 channels of 10,240 elements in all."""
    channels = 2 ** int(torch.randint(4, 8, ()))
    linear, eigenvalues = TRAVELLING[family](channels, 10_240 // channels)
    scale = radius / eigenvalues.abs().max().item()
    z, seed = torch.zeros(1, channels, 10_240 // channels), int(torch.randint(2**31, ()))
    tally_coarse_bars(lambda z: scale * linear(z), z, scale * eigenvalues[None], tallies, seed)
