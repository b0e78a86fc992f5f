"""Computing each step of a solve once, for all the measurements that go the same way.

The finishing solve, the regimes, the pictures, the depth curve and the search for advice all
iterate one f along one path.
"""

from __future__ import annotations

from collections import defaultdict
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from silva_networks.field import Map

from ..capture.loop_solvers.plain import PlainLoop
from ..capture.own_solver.base import OwnSolver
from ..capture.own_solver.configured import ConfiguredSolver
from . import tolerances as tol

if TYPE_CHECKING:
    from .probe import Probe


class _Step(NamedTuple):
    z: Tensor
    fz: Tensor
    versions: list[int]

    @property
    def is_intact(self) -> bool:
        return _versions(self.z, self.fz) == self.versions


class Steps:
    """A transition that keeps its results, in at most `memory` bytes. It is not for autograd.

    It copies nothing, so a step of plain iteration takes the memory of one state. A step whose
    tensors have since been overwritten is computed anew.
    """

    def __init__(self, f: Map, memory: int) -> None:
        self._f, self._room = f, memory
        self._by_id: dict[int, _Step] = {}
        self._by_sum: dict[float, list[_Step]] = defaultdict(list)
        self._addresses: set[int] = set()

    def __call__(self, z: Tensor) -> Tensor:
        if (step := self._by_id.get(id(z))) and step.is_intact:
            return step.fz
        total = z.sum().item()
        for step in self._by_sum.get(total, ()):
            if step.is_intact and torch.equal(step.z, z):
                return step.fz
        fz = self._f(z)
        if fz.requires_grad:  # An f that differentiates an energy turns autograd on for itself.
            fz = fz.detach()
        self._room -= fz.nbytes if z.data_ptr() in self._addresses else z.nbytes + fz.nbytes
        if self._room >= 0:
            step = self._by_id[id(z)] = _Step(z, fz, _versions(z, fz))
            self._by_sum[total].append(step)
            self._addresses.add(fz.data_ptr())
        return fz

    def for_solver(self, solver: OwnSolver) -> Map:
        """Return this transition for a solver. One that is not ours gets copies to write to."""
        if isinstance(solver, ConfiguredSolver | PlainLoop):
            return self
        return lambda z: self(z.clone()).clone()


def stepping(probe: Probe) -> Map:
    """Return a probe's f, for a solve that other measurements may follow too."""
    return kept_steps(probe) if probe.f is probe.equilibrium.f else probe.f


def for_many_solves(probe: Probe) -> Steps:
    """Return the model's own f for solves that go the same way, with all the memory there is."""
    return Steps(kept_steps(probe), probe.targets.memory)


def kept_steps(probe: Probe) -> Map:
    """Return the model's own f, which keeps results in the point's share of the memory."""
    return probe.shared(_new_steps)


def _new_steps(probe: Probe) -> Map:
    if probe.reruns is None or not probe.targets.keeps_steps:
        return probe.equilibrium.f
    points = len(probe.reruns.original.equilibria)
    return Steps(probe.equilibrium.f, int(tol.KEPT_STEPS_SHARE * probe.targets.memory / points))


def _versions(*tensors: Tensor) -> list[int]:
    """Return how often each tensor has been written to. One from inference mode has no count."""
    return [0 if tensor.is_inference() else tensor._version for tensor in tensors]
