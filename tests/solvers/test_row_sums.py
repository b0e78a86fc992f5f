"""Norms and inner products of large float32 states, against float64."""

import math

import pytest
import torch

from silva_networks.samples import row_dots, row_norms


@pytest.mark.parametrize("shape", [(7, 20_011), (3000, 32), (7, 4, 4096)])
def test_large_rows_of_every_scale_keep_their_digits(shape):
    a, b = torch.rand(shape), torch.rand(shape)
    for row, scale in enumerate((1e-30, 1e-20, 1e25, 0.0, math.nan, math.inf)):
        a[row] *= scale
        b[row] *= scale
    close = {"rtol": 5e-7, "atol": 0, "equal_nan": True}
    torch.testing.assert_close(row_norms(a), a.double().square().sum(-1).sqrt(), **close)
    torch.testing.assert_close(row_dots(a, b), (a.double() * b.double()).sum(-1), **close)


@pytest.mark.parametrize("scale", [1.0, 1e30])
def test_one_long_vector(scale):
    a = scale * torch.rand(2**20)
    assert row_norms(a).item() == pytest.approx(a.double().norm().item(), rel=2e-7)
