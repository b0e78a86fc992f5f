"""Building a case's transition: trained or not, and scaled to the radius that it asks for."""

from functools import cache

import torch

from silva_networks import SolverConfig, damped_spectral_radius, fixed_point

from .workloads import BODIES, Case, Transition

_SETTLE = SolverConfig(max_iter=1500, tol=1e-6, stop_mode="relative")


def _train(f: Transition) -> None:
    """Fit the equilibrium to that of a shifted input, through ten unrolled steps."""
    target = torch.tanh(f.x + 2 * f.x.roll(1, -1))
    optimiser = torch.optim.Adam(
        f.parameters(), lr=0.3 / max(p.shape[1] for p in f.parameters() if p.ndim > 1)
    )
    for _ in range(20):
        optimiser.zero_grad()
        z = fixed_point(f, torch.zeros_like(f.x), SolverConfig(max_iter=10)).z
        (z - target).square().mean().backward()
        optimiser.step()


@cache
def prepared(case: Case) -> tuple[Transition, torch.Tensor]:
    """The transition and its fixed point. The worst radius is within 0.005 of the case's."""
    torch.manual_seed(0)
    f = Transition(BODIES[case.family](*case.shape[1:]), 0.1 * torch.randn(case.shape))
    if case.trained:
        _train(f)
    f.requires_grad_(False)
    low, high, f.gain = 0.0, torch.inf, 0.2
    for _ in range(40):
        result = fixed_point(f, torch.zeros_like(f.x), _SETTLE, 1)
        radius = damped_spectral_radius(f, result.z) if result.converged else 1.1
        if abs(radius - case.radius) < 0.005:
            return f, result.z
        low, high = (f.gain, high) if radius < case.radius else (low, f.gain)
        guess = f.gain * case.radius / radius
        f.gain = guess if low < guess < high and high == torch.inf else (low + high) / 2
        if high - low < 1e-4:
            break
    # Saturation can keep every fixed point below the radius; then take the hardest there is.
    f.gain = low
    return f, fixed_point(f, torch.zeros_like(f.x), _SETTLE, 1).z
