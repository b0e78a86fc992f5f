"""Linear maps of over 10,000 elements with a known spectrum, for the bars of a coarse search.

Each is block diagonal. A search starts from a random vector, so it cannot tell that from a full
matrix of the same spectrum and conditioning.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from silva_networks.krylov import Gauge, extents
from silva_networks.samples import Leading

from .coverage import FAMILIES, Tally

WIDTH, BLOCKS = 32, 320


def large_maps(family: str, radii: Tensor) -> tuple[Tensor, Tensor]:
    """float32 blocks (maps, BLOCKS, WIDTH, WIDTH) of these radii, and their float64 eigenvalues.

    In each map one block has the whole radius. The others come up to it in some maps, and stay up
    to a fifth below it in others, so the largest eigenvalue lies at any distance from the rest.
    """
    count = len(radii)
    blocks = torch.stack([FAMILIES[family](WIDTH) for _ in range(BLOCKS)])
    blocks /= torch.linalg.eigvals(blocks).abs().amax(1).view(-1, 1, 1)
    shares = (1 - 0.2 * torch.rand(count, 1) ** 2) * (1 - 0.5 * torch.rand(count, BLOCKS) ** 2)
    shares[torch.arange(count), torch.randint(BLOCKS, (count,))] = 1
    matrices = ((radii[:, None] * shares)[..., None, None] * blocks).float()
    return matrices, torch.linalg.eigvals(matrices.double()).flatten(1)


def measure_coarsely(
    matrices: Tensor, eigenvalues: Tensor, tallies: list[Tally], seed: int = 0
) -> None:
    def f(z: Tensor) -> Tensor:
        return (z[:, :, None] @ matrices)[:, :, 0]

    tally_coarse_bars(f, torch.zeros(matrices.shape[:3]), eigenvalues, tallies, seed)


def tally_coarse_bars(
    f: Callable[[Tensor], Tensor], z: Tensor, eigenvalues: Tensor, tallies: list[Tally], seed: int
) -> None:
    """As an audit does: once for plain iteration, and once with a damped radius beside it."""
    options = {"precision": torch.finfo().eps, "coarse": True, "seed": seed}
    for gauges in ([Gauge(1.0)], [Gauge(0.5), Gauge(1.0)]):
        found = extents(f, z, Leading(z.shape, 1), gauges, **options)
        for tally in tallies:
            for i, gauge in enumerate(gauges):
                truth = gauge(eigenvalues).amax(1)
                tally.add(found.value[i], found.error[i], found.converged[i], truth)
