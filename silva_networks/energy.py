"""Energy along a solve. A falling energy is evidence about the solve; it proves no stability."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from math import nan

from torch import Tensor

from .arguments import check_choice
from .diagnostics import damped_spectral_radius, hutchinson_jacobian_norm
from .field import Map
from .solvers import SolverConfig, SolverResult, fixed_point


@dataclass
class StabilityReport:
    """At the returned state: |f(z) - z|, the undamped rho(J), and |J|_F from `samples` probes."""

    residual: float
    spectral_radius: float
    jacobian_norm_estimate: float
    samples: int


@dataclass
class ResidualEnergyReport:
    """A solve, with the energy of the iterate that each of its steps started from."""

    result: SolverResult
    energies: list[float]
    energy_deltas: list[float]
    stability: StabilityReport | None = None

    @property
    def final_energy(self) -> float:
        """The last of `energies`, or NaN if there are none."""
        return self.energies[-1] if self.energies else nan


def lyapunov_quadratic_energy(z: Tensor, interaction: Tensor, *, reduction: str = "mean") -> Tensor:
    """Return the energy |z_i|^2 - <z_i, interaction_i> of the rows z_i along the last axis.

    Args:
        z: The state, (..., width).
        interaction: What the other rows contribute to each, of the same shape.
        reduction: "mean" or "sum" for a scalar, or "none" for one energy a row, (...).
    """
    check_choice("reduction", reduction, ("mean", "sum", "none"))
    if z.shape != interaction.shape:
        raise ValueError(
            f"interaction has shape {tuple(interaction.shape)}, but z has {tuple(z.shape)}"
        )
    energies = (z * (z - interaction)).sum(-1)
    if reduction == "none":
        return energies
    return energies.mean() if reduction == "mean" else energies.sum()


quadratic_interaction_energy = lyapunov_quadratic_energy


def energy_deltas(energies: Sequence[float]) -> list[float]:
    """Return the change in energy at each step."""
    return [after - before for before, after in pairwise(energies)]


def descent_fraction(energies: Sequence[float], tolerance: float = 0.0) -> float:
    """Return the share of steps that raised the energy by at most `tolerance`; NaN with none."""
    deltas = energy_deltas(energies)
    return sum(delta <= tolerance for delta in deltas) / len(deltas) if deltas else nan


def solve_with_energy(
    f: Map,
    z0: Tensor,
    energy_fn: Callable[[Tensor], Tensor | float],
    config: SolverConfig | None = None,
    *,
    include_stability: bool = False,
    stability_samples: int = 8,
    stability_iters: int = 20,
) -> ResidualEnergyReport:
    """Return the result of `fixed_point(f, z0, config)`, with the energy at each step.

    Args:
        f: The transition.
        z0: The first iterate.
        energy_fn: Gives one number for a state.
        config: The solver and its settings.
        include_stability: Whether to add a `StabilityReport` on the returned state.
        stability_samples: The random vectors for its estimate of the Jacobian's norm.
        stability_iters: Unused, as the search for the radius stops on its own error bar.
    """
    config = config or SolverConfig()
    # Not every call of f is a step, so the solver is asked for its iterates.
    result = fixed_point(f, z0, replace(config, indexing=tuple(range(1, config.max_iter + 1))))
    iterates = [z0, *result.states][: result.iterations]
    energies = [float(energy_fn(z.detach())) for z in iterates]
    result.states = [result.states[step - 1] for step in sorted(config.indexing)]
    stability = None
    if include_stability:
        z = result.z.detach()
        stability = StabilityReport(
            residual=(f(z) - z).norm().item(),
            spectral_radius=damped_spectral_radius(f, z),
            jacobian_norm_estimate=hutchinson_jacobian_norm(f, z, stability_samples, False).item(),
            samples=stability_samples,
        )
    return ResidualEnergyReport(result, energies, energy_deltas(energies), stability)
