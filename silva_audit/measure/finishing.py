"""Carrying a solve on from the returned state, until each sample has really arrived."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from silva_networks.solvers import SolverConfig
from silva_networks.solvers.stopping import rounding_floor
from silva_networks.solvers.updates.picard import damped_step

from . import tolerances as tol
from .steps import stepping

if TYPE_CHECKING:
    from .probe import Probe


class Finish(NamedTuple):
    """The nearest that any solver came to a fixed point of each sample."""

    z: Tensor
    residual: Tensor
    """Each sample's relative residual there, or infinity."""
    arrived: Tensor
    """Whether that is as small as the audit's own solves aim for."""
    noise: Tensor
    """How far rounding moves each entry of f(z)."""
    plain_steps: int | None
    """After how many more steps plain iteration was at rest there, if it took no other solver."""


def finished(probe: Probe) -> Finish:
    """Return where each sample ends if the model's kind of solver, or else Anderson, goes on."""
    search = _Search(probe)
    for config, start, patience in _attempts(search):
        search.run(config, start, patience)
        if (search.arrived() | ~search.is_finite).all():
            break
    noise = _RoundingNoise(probe, search.z, search.fz)
    first_estimate = noise.size
    z, steps = _followed_to_rest(probe, search.z, search.fz, search.arrived(), noise)
    is_plain = not search.is_accelerated and search.has_met_its_goal()
    plain_steps = search.steps + steps if is_plain else None
    return Finish(z, search.residual, search.arrived(), first_estimate, plain_steps)


class _Search:
    """Each sample's best state so far, and f there."""

    def __init__(self, probe: Probe) -> None:
        self.probe, self.z, self.fz = probe, probe.z, probe.fz
        self.is_finite = probe.samples.norms(probe.returned).isfinite()
        self._goal = max(probe.own_config.tol, rounding_floor(probe.z.dtype))
        self.residual, self._error = self._measured(probe.z, probe.fz)
        self.steps, self.is_accelerated = 0, False

    def has_met_its_goal(self) -> bool:
        """Return whether every sample is as near to its fixed point as the solves aim for."""
        return bool(((self.residual <= self._goal) & self.is_finite).all())

    def arrived(self) -> Tensor:
        """Return whether each sample is at a fixed point, as nearly as f's rounding may allow."""
        near_enough = self.probe.targets.residual / tol.STALLED_BELOW_TARGET
        return (self.residual <= max(self._goal, near_enough)) & self.is_finite

    def run(self, config: SolverConfig, z: Tensor, patience: int) -> None:
        """Solve from z in stretches, until `patience` of them running bring no sample nearer."""
        spread, least, idle = self.probe.samples.spread, None, 0
        f = self.probe.f if config.update_rule.accelerated else stepping(self.probe)
        for _ in range(tol.SOLVE_BUDGET // tol.TRIAL_ITERATIONS):
            done = (self.residual <= self._goal) | ~self.is_finite
            if done.all() or idle >= patience:
                return
            result = self.probe.solve(config, torch.where(spread(done), self.z, z), f)
            z, fz = result.z, f(result.z)
            self.steps += result.iterations
            self.is_accelerated |= config.update_rule.accelerated
            residual, error = self._measured(z, fz)
            least = self._error if least is None else least
            headway = (error < tol.HEADWAY * least) & ~done
            idle, least = 0 if headway.any() else idle + 1, torch.minimum(least, error)
            better = (error < self._error) & ~done
            self.z = torch.where(spread(better), z, self.z)
            self.fz = torch.where(spread(better), fz, self.fz)
            self.residual = torch.where(better, residual, self.residual)
            self._error = torch.where(better, error, self._error)

    def _measured(self, z: Tensor, fz: Tensor) -> tuple[Tensor, Tensor]:
        """Return each sample's relative residual, and the most that its absolute one may be.

        States are compared by the second, since running away also shrinks the first.
        """
        norms = self.probe.samples.norms
        error = norms(fz - z) + torch.finfo(z.dtype).eps * norms(z)
        residual = self.probe.residuals(z, fz)
        return residual.nan_to_num(math.inf, math.inf), error.nan_to_num(math.inf, math.inf)


def _attempts(search: _Search) -> Iterator[tuple[SolverConfig, Tensor, int]]:
    """Yield the solves to try, each with its start and its patience."""
    own = replace(search.probe.own_config, max_iter=tol.TRIAL_ITERATIONS)
    yield own, search.z, tol.OWN_PATIENCE
    anderson = replace(own, solver="anderson", history=tol.FINISHING_HISTORY)
    for alpha in tol.FINISHING_ALPHAS:
        yield replace(anderson, alpha=alpha), search.z, 1
    # The model's own solve may have ended too far away for any solver to find the way back.
    yield replace(anderson, alpha=tol.FINISHING_ALPHAS[-1]), search.probe.z0, 1


class _RoundingNoise:
    """How far each entry of f(z) moves when z moves by a few roundings.

    Attributes:
        size: Each entry's largest move so far.
        draws: How many moves have been tried.
    """

    def __init__(self, probe: Probe, z: Tensor, fz: Tensor) -> None:
        self._f, self._z, self._fz, self._eps = probe.f, z, fz, torch.finfo(z.dtype).eps
        self._generator = torch.Generator().manual_seed(probe.targets.seed)
        self.size, self.draws = self._eps * fz.abs(), 0
        for _ in range(tol.NOISE_DRAWS):
            self.draw()

    def draw(self) -> None:
        """Try one more move, which takes a call of f."""
        z = self._z
        jitter = torch.randn(z.shape, generator=self._generator, device="cpu").to(z)
        moved = self._f(z + tol.JITTER_EPS * self._eps * jitter * z) - self._fz
        self.size = torch.maximum(self.size, moved.abs()).nan_to_num(0, 0, 0)
        self.draws += 1

    def exceeded_by(self, moves: Tensor) -> Tensor:
        """Return which entries' moves are more than noise.

        Among very many entries, a few draws leave some unmoved by chance. So where only a few seem
        to travel, further draws are tried on them first, for as long as each explains most.
        """
        few = tol.UNMOVED_SHARE * moves.numel()
        while True:
            exceeds = moves > tol.REST_ABOVE_NOISE * self.size
            count = int(exceeds.count_nonzero())
            if not 0 < count <= few or self.draws >= tol.MOST_NOISE_DRAWS:
                return exceeds
            few = count / 2
            self.draw()


def _followed_to_rest(
    probe: Probe, z: Tensor, fz: Tensor, moving: Tensor, noise: _RoundingNoise
) -> tuple[Tensor, int]:
    """Return the state and the steps once plain iteration of the `moving` samples moves no entry.

    A sample's norm has converged long before its smallest entries, such as the far end of a chain.
    A sample stays where it is once plain iteration leads it away, as from a repeller.
    """
    samples, peak, f, steps = probe.samples, z.abs(), stepping(probe), 0
    allowed = tol.REST_GROWTH * (samples.norms(fz - z) + samples.norms(noise.size))
    for _ in range(tol.SOLVE_BUDGET // 2 // tol.REST_WINDOW):
        if not moving.any():
            break
        later = z
        for _ in range(tol.REST_WINDOW):
            last, image = later, f(later)
            later = damped_step(last, image, probe.alpha)
        steps += tol.REST_WINDOW
        moving = moving & (samples.norms(image - last) <= allowed)
        peak = torch.maximum(peak, later.abs())
        # On a large offset, an entry's size says nothing of how far it still has to go.
        way = samples.spread(samples.split(later - probe.z).abs().amax(1))
        moves = (later - z).abs() - tol.REST_SHARE * torch.minimum(peak, way)
        travels = noise.exceeded_by(torch.where(samples.spread(moving), moves, 0))
        z = torch.where(samples.spread(moving), later, z)
        moving = moving & samples.split(travels).any(1)
    return z, steps
