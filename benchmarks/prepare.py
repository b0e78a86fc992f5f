"""Building a case's transition: trained or not, and scaled to the radius that it asks for."""

import hashlib
import inspect
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any, TypeVar

import torch

from silva_networks import SolverConfig, damped_spectral_radius, fixed_point

from .eigenvalues import by_arpack, by_dense
from .workers import ROOT
from .workloads import BODIES, Case, Transition

LARGEST_DENSE = 320
"""Above this width, dense eigenvalues take several times as long as ARPACK."""

Built = TypeVar("Built")

_SETTLE = SolverConfig(max_iter=1500, tol=1e-6, stop_mode="relative")


def stored(build: Callable[[Any], Built]) -> Callable[[Any], Built]:
    """Keep what `build` returns for a case under build/, until the code that defines it changes."""
    sources = {__file__, inspect.getfile(Case), inspect.getfile(build)}
    code = b"".join(Path(source).read_bytes() for source in sorted(sources))

    @wraps(build)
    def load(case: Any) -> Built:
        key = hashlib.sha256(code + repr(case).encode()).hexdigest()[:16]
        path = ROOT / "build" / "benchmarks" / f"{build.__name__}-{key}.pt"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            torch.save(build(case), path.with_suffix(".part"))
            path.with_suffix(".part").replace(path)
        return torch.load(path, weights_only=False)

    return load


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


@stored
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


@stored
def true_radii(case: Case) -> torch.Tensor:
    """In float64: dense eigenvalues, or for wide samples six of ARPACK's, with a long basis."""
    f, z = prepared(case)
    f, z = f.double(), z.double()
    if z[0].numel() <= LARGEST_DENSE:
        return by_dense(f, z)
    samples = zip(map(f.sample, range(len(z))), z.split(1), strict=True)
    return torch.tensor([by_arpack(*sample, k=6, ncv=60, tol=1e-5) for sample in samples])
