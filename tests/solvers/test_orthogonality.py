"""Arnoldi's basis stays orthogonal where the Krylov space all but closes."""

import math

import pytest
import torch

from silva_networks.krylov import Gauge, extents
from silva_networks.samples import Leading

WIDTH = 10_368


@pytest.mark.parametrize("gain", [2.0, 3.0, 5.7])
@pytest.mark.parametrize("seed", [0, 1])
def test_the_norm_of_a_map_in_which_one_entry_steers_all_the_others(gain, seed):
    column = torch.full((WIDTH,), gain)
    column[0] = 0

    def squared(v):
        image = 0.3 * v + v[:, :1] * column
        back = 0.3 * image
        back[:, 0] += (image * column).sum(1)
        return back

    like, gauge = torch.zeros(2, WIDTH), Gauge(rtol=0.02, limit=math.inf)
    found = extents(
        squared, like, Leading(like.shape, 1), [gauge], precision=1.2e-7, seed=seed, parts=None
    )
    # Outside the plane of that entry and the column, the map only scales by 0.3.
    exact = torch.linalg.matrix_norm(torch.tensor([[0.3, 0], [column.norm(), 0.3]]), 2)
    assert found.value[0].sqrt().tolist() == pytest.approx([exact.item()] * 2, rel=1e-2)
