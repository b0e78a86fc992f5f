"""Autocast reaches the user's f, and none of the algebra around it."""

import warnings

import pytest
import torch
from torch import nn

from silva_networks import ConvergenceWarning, SolverConfig, fixed_point, gmres, spectrum

SOLVERS = ["picard", "anderson", "broyden", "pooled"]


def autocast(enabled=True):
    return torch.autocast("cpu", torch.bfloat16, enabled=enabled)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("rows", [4, 4096])  # Many rows are left out as they settle.
def test_a_map_that_autocast_leaves_alone_is_solved_exactly_as_without(solver, rows):
    torch.manual_seed(0)
    slopes, x = nn.Parameter(torch.linspace(-0.8, 0.8, 16)), torch.randn(rows, 16)
    x *= torch.logspace(-1, 1, rows)[:, None]
    config = SolverConfig(solver, backward_mode="implicit", max_iter=100)

    def solved(enabled):
        with autocast(enabled):
            result = fixed_point(lambda z, x: (slopes * z + x).tanh(), 0 * x, config, args=(x,))
            return result.z, torch.autograd.grad(result.z.sum(), slopes)[0]

    assert all(map(torch.equal, solved(True), solved(False)))


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("mode", ["implicit", "unrolled", "phantom"])
def test_a_layer_trains_under_autocast_without_a_warning(solver, mode):
    torch.manual_seed(0)
    layer, x = nn.Linear(16, 16), torch.randn(4, 16)
    config, dtypes = SolverConfig(solver, backward_mode=mode), set()

    def f(z):
        dtypes.add((product := layer(z)).dtype)
        return torch.tanh(product + x)

    def gradient(enabled):
        with autocast(enabled), warnings.catch_warnings():
            warnings.simplefilter("error")
            z = fixed_point(f, 0 * x, config, batch_dims=1).z
            return torch.autograd.grad(z.sum(), layer.weight)[0]

    rounded = gradient(True)
    assert dtypes == {torch.bfloat16}
    exact = gradient(False)
    assert (rounded - exact).norm() < 0.02 * exact.norm()


def test_a_backward_solve_that_falls_short_still_warns():
    torch.manual_seed(0)
    layer, x = nn.Linear(64, 64), torch.randn(4, 64) / 10
    config = SolverConfig("anderson", backward_max_iter=1)
    with autocast(), pytest.warns(ConvergenceWarning, match="backward solve"):
        fixed_point(lambda z: torch.tanh(layer(z) + x), 0 * x, config).z.sum().backward()


@pytest.mark.parametrize("width", [16, 300])
def test_the_bar_of_a_radius_allows_for_the_rounding_of_f(width):
    torch.manual_seed(0)
    a = torch.randn(width, width) * 0.7 / width**0.5
    with autocast():
        found = spectrum(lambda z: (z @ a).float(), torch.randn(2, width))
    exact = torch.linalg.eigvals(a.double()).abs().max()
    assert ((found.radius - exact).abs() <= found.error).all()
    assert (found.error < 0.1).all()


def test_gmres_reaches_its_tolerance_and_its_map_keeps_the_autocast():
    diagonal, b, seen = torch.linspace(0.2, 1.8, 32), torch.ones(32), set()

    def product(v):
        seen.add(torch.is_autocast_enabled("cpu"))
        return diagonal * v

    with autocast():
        solved = gmres(product, b)
    assert seen == {True}
    torch.testing.assert_close(solved.x, b / diagonal)
