"""The paths of a few samples, in their first principal components."""

import math

import torch
from torch import Tensor

from ...report.trajectory import Paths, StatePath
from ..measurement import Measurement, Records
from ..probe import Probe, filled
from . import tolerances as tol
from .replay import own_depth, replay, steps_to_replay


def measure_paths(probe: Probe, records: Records) -> Paths:
    """Return the paths of the worst samples. They go past the model's depth if it fell short."""
    residuals = filled(probe.values(records["residual"], "residual"), -math.inf)
    chosen = _worst_of_each_regime(residuals, probe.values(records.get("regimes"), "regime"))
    generator = torch.Generator().manual_seed(probe.targets.seed)
    shuffled = torch.randperm(probe.samples.width, generator=generator, device="cpu")
    entries = shuffled[: tol.PATH_ENTRIES]
    iterates: list[Tensor] = []

    def keep(z: Tensor, fz: Tensor) -> None:
        iterates.append(probe.samples.split(z)[chosen][:, entries].cpu())

    replay(probe, min(steps_to_replay(probe, residuals), tol.PATH_STEPS), keep)
    by_sample = torch.stack(iterates, 1).cpu().double()
    paths = [
        _projected(probe.indices[position], states, own_depth(probe))
        for position, states in zip(chosen, by_sample, strict=True)
    ]
    return Paths(paths=[path for path in paths if path is not None])


PATHS = Measurement(
    "paths", measure_paths, ("repeatability", "residual"), ("regimes",), cost="worst-points"
)


def _worst_of_each_regime(residuals: Tensor, regimes: list[str | None]) -> list[int]:
    """Return the positions of the samples to draw: each regime's worst, and then the next worst."""
    order: list[int] = residuals.argsort(descending=True, stable=True).tolist()
    worst: dict[str | None, int] = {}
    for position in order:
        worst.setdefault(regimes[position], position)
    return list(dict.fromkeys([*worst.values(), *order]))[: tol.PATH_SAMPLES]


def _projected(sample: int, states: Tensor, depth: int) -> StatePath | None:
    """Return the path through `states`, (iterates, entries), or `None` if it never moves."""
    states = states[states.isfinite().all(1).cumprod(0).bool()]
    centred = states - states.mean(0)
    if not centred.any():
        return None
    unit = centred.abs().max()  # The squares of a state that has blown up would overflow.
    variances, vectors = torch.linalg.eigh((centred / unit) @ (centred / unit).T)
    variances, vectors = variances.flip(0)[:2].clamp(min=0), vectors.flip(1)[:, :2]
    # An eigenvector's sign is arbitrary. With this one, every path starts on the lower left.
    plane = vectors * variances.sqrt() * torch.where(vectors[0] > 0, -1, 1)
    rounded = (plane / plane.abs().max()).round(decimals=4) * plane.abs().max() * unit
    x, y = ([float(f"{value:.4g}") for value in axis] for axis in rounded.T.tolist())
    was_cut_short = depth > tol.PATH_STEPS and len(states) > tol.PATH_STEPS
    return StatePath(
        sample=sample,
        x=x,
        y=y,
        explained=round((variances.sum() / (centred / unit).square().sum()).item(), 3),
        returned=None if was_cut_short else min(depth, len(states) - 1),
    )
