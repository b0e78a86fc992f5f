"""Transitions that write each result into memory that they have used before."""

from itertools import cycle

import numpy as np
import pytest
import torch
from torch import nn

from silva_networks import SolverConfig, fixed_point, gmres
from silva_networks.jacobian import Jacobian

SOLVERS = ["picard", "anderson", "broyden", "pooled"]


def one_buffer(like):
    return torch.empty_like(like).copy_


def two_buffers(like):
    buffers = cycle([torch.empty_like(like), torch.empty_like(like)])
    return lambda value: next(buffers).copy_(value)


def an_array(like):
    """Autograd's version counter sees nothing of these writes, as of a CUDA graph's."""
    array = np.empty_like(like.numpy())

    def write(value):
        array[:] = value.detach().numpy()
        return torch.from_numpy(array)

    return write


def linear_problem():
    """Return A, b and the solution of z = z A + b."""
    torch.manual_seed(0)
    a, b = torch.randn(8, 8).double() / 6, torch.randn(3, 8).double()
    return a, b, b @ torch.linalg.inv(torch.eye(8) - a)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("memory", [one_buffer, two_buffers, an_array])
def test_the_solution_is_right_and_outlasts_later_calls(solver, memory):
    a, b, exact = linear_problem()
    write = memory(b)
    config = SolverConfig(solver, alpha=1.0, tol=1e-10, max_iter=100)
    result = fixed_point(lambda z: write(z @ a + b), torch.zeros_like(b), config, batch_dims=1)
    for _ in range(2):
        write(b)
    assert result.converged
    torch.testing.assert_close(result.z, exact)


@pytest.mark.parametrize("mode", ["implicit", "jfb", "unrolled"])
def test_the_gradient_is_that_of_the_same_map_without_a_buffer(mode):
    a, b, _ = linear_problem()
    config = SolverConfig("picard", alpha=1.0, tol=1e-10, max_iter=100, backward_mode=mode)

    def gradient(write):
        weight = nn.Parameter(a.clone())
        z = fixed_point(lambda z: write(z @ weight + b), torch.zeros_like(b), config).z
        with torch.no_grad():
            write(b)
        return torch.autograd.grad(z.square().sum(), weight)[0]

    torch.testing.assert_close(gradient(one_buffer(b)), gradient(lambda value: value))


def test_differences_and_gmres_keep_each_product():
    a, b, exact = linear_problem()
    write = an_array(b)
    jacobian = Jacobian(lambda z: write(z @ a), exact, "differences")
    torch.testing.assert_close(jacobian.jvp(b), b @ a)
    torch.testing.assert_close(gmres(lambda z: write(z - z @ a), b, tol=1e-10).x, exact)
