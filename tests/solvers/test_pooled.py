"""The solver in which the samples of a batch share their slow directions."""

import pytest
import torch

from silva_networks import SolverConfig, fixed_point


@pytest.mark.parametrize(("rows", "width"), [(300, 24), (10, 64)])
def test_samples_with_one_jacobian_need_far_fewer_calls_than_alone(rows, width):
    basis = torch.linalg.qr(torch.randn(width, width))[0]
    rates = torch.cat([torch.linspace(-0.97, 0.97, 12), 0.2 * torch.rand(width - 12)])
    weight, x = basis * rates @ basis.T, torch.randn(rows, width)

    def solve(solver):
        config = SolverConfig(solver, tol=1e-5, stop_mode="relative", max_iter=300)
        return fixed_point(lambda z: z @ weight + x, torch.zeros_like(x), config, batch_dims=1)

    pooled = solve("pooled")
    exact = torch.linalg.solve(torch.eye(width) - weight, x, left=False)
    assert pooled.converged and pooled.iterations < solve("anderson").iterations / 2
    assert ((pooled.z - exact).norm(dim=1) / exact.norm(dim=1)).max() < 1e-5 / (1 - 0.97)


def test_samples_with_nothing_in_common_still_converge():
    weights = 0.7 * torch.linalg.qr(torch.randn(40, 8, 8))[0]
    x = torch.randn(40, 1, 8) * torch.logspace(-3, 3, 40).view(-1, 1, 1)
    config = SolverConfig("pooled", tol=1e-5, stop_mode="relative", max_iter=200)
    result = fixed_point(lambda z: z @ weights + x, torch.zeros_like(x), config, batch_dims=1)
    exact = torch.linalg.solve(torch.eye(8) - weights, x, left=False)
    assert result.converged
    assert ((result.z - exact).norm(dim=2) / exact.norm(dim=2)).max() < 1e-4
