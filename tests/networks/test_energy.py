"""Energy along a solve."""

import math

import pytest
import torch

import silva_networks as silva


def test_quadratic_energy():
    z, interaction = torch.tensor([[1.0, 2], [3, 0]]), torch.tensor([[1.0, 0], [1, 5]])
    energy = silva.lyapunov_quadratic_energy
    assert energy(z, interaction, reduction="none").tolist() == [4, 6]
    assert (energy(z, interaction), energy(z, interaction, reduction="sum")) == (5, 10)
    with pytest.raises(ValueError, match="reduction"):
        energy(z, interaction, reduction="max")


def test_each_step_has_the_energy_of_its_iterate():
    config = silva.SolverConfig(max_iter=12, indexing=(2,))
    report = silva.solve_with_energy(
        lambda z: z / 2, torch.ones(4), torch.sum, config, include_stability=True
    )
    assert report.energies == [4 / 2**step for step in range(12)]
    assert report.energy_deltas[:2] == [-2, -1] and report.final_energy == report.energies[-1]
    assert [state.sum() for state in report.result.states] == [1]
    assert report.stability.residual == pytest.approx(2**-12)
    assert report.stability.spectral_radius == pytest.approx(0.5, abs=1e-3)
    assert report.stability.jacobian_norm_estimate == pytest.approx(1)


def test_descent_fraction():
    assert silva.descent_fraction([3, 2, 2.5, 2.5, 4]) == 0.5
    assert silva.descent_fraction([3, 2, 2.5, 2.5, 4], tolerance=0.5) == 0.75
    assert math.isnan(silva.descent_fraction([1]))
