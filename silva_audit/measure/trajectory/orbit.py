"""Plain damped iteration, followed onward from the state that the model returned."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from silva_networks.precision import widest_dtype

from ..probe import Probe
from ..steps import stepping
from . import tolerances as tol


class Stretch(NamedTuple):
    """Consecutive steps of an orbit. Each table is (steps, samples), in float64 on the CPU."""

    residuals: Tensor
    """|f(z) - z| before each step."""
    sizes: Tensor
    """What that residual is relative to: |f(z)|, or |z0| for a state that goes to zero."""
    distances: Tensor
    """How far each step ends from where the stretch began."""
    gains: Tensor
    """The logarithm of the factor by which each step scales a small disturbance."""


class Orbit:
    """The iteration z <- z + alpha (f(z) - z), with a neighbour that shows how disturbances grow.

    The neighbour is pulled back to a small distance after each step, as in Benettin's method. That
    needs no derivative, and so holds across kinks and behind `detach`.

    Attributes:
        blown_up: Which samples have overflowed or grown beyond all measure, (samples,) on the CPU.
    """

    def __init__(self, probe: Probe) -> None:
        self._probe, self._samples, self._z = probe, probe.samples, probe.z
        self._stretch_start = probe.z
        start = self._samples.norms(probe.z0)
        self._ceiling = tol.BLOWN_UP * torch.maximum(start, probe.scale).clamp(min=1)
        self._least_size = torch.where(_goes_to_zero(probe), start, 0.0)
        self._eps = torch.finfo(probe.z.dtype).eps
        # A copy of the probe has its own random numbers, so later measurements keep theirs.
        self._noise = self._direction = replace(probe).noise()
        self.blown_up = torch.zeros(self._samples.count, dtype=torch.bool, device="cpu")

    def follow(self, steps: int, wanted: Tensor) -> Stretch:
        """Return the next `steps` steps of the `wanted` samples. The others stay where they are."""
        samples, start, f = self._samples, self._z, stepping(self._probe)
        self._stretch_start = start
        wanted = moving = wanted.to(start.device)
        table = start.new_empty(4, steps, samples.count, dtype=widest_dtype(start))
        for k in range(steps):
            z = self._z
            fz = f(z)
            sizes = samples.norms(fz)
            moving = moving & (sizes < self._ceiling)  # That is false for NaN too.
            self._z = torch.where(samples.spread(moving), self._damped(z, fz), z)
            table[0, k] = samples.norms(fz - z)
            table[1, k] = torch.maximum(sizes, self._least_size)
            table[2, k] = samples.norms(self._z - start)
            table[3, k] = self._gain(z, moving)
        self.blown_up |= (wanted & ~moving).cpu()
        return Stretch(*table.cpu())

    def goes_on_after(self, lengths: Tensor) -> Tensor:
        """Return whether f still pushes each state onward, at and well beyond `lengths` ahead.

        Ahead is along the course of the last stretch. Each look costs one call of f.
        """
        samples, z = self._samples, self._z
        course = z - self._stretch_start
        factor = (lengths.to(z.device) / samples.norms(course)).nan_to_num(0, 0, 0)
        ahead = (samples.spread(factor) * course).to(z.dtype)

        def push(at: Tensor) -> Tensor:
            return samples.dots(self._probe.f(at) - at, course)

        pushes = torch.stack([push(z + multiple * ahead) for multiple in tol.LOOKS_AHEAD])
        return (pushes > tol.SPENT_PUSH * push(z)).all(0).cpu()

    def _damped(self, z: Tensor, fz: Tensor) -> Tensor:
        return fz if self._probe.alpha == 1 else torch.lerp(z, fz, self._probe.alpha)

    def _gain(self, z: Tensor, moving: Tensor) -> Tensor:
        """Return the logarithm of a disturbance's growth in the step that has just left z."""
        samples = self._samples
        size = torch.maximum(samples.norms(z), samples.norms(self._z))
        distance = math.sqrt(self._eps) * torch.where(size > 0, size, 1.0)
        factor = samples.spread(distance / samples.norms(self._direction))
        neighbour = z + (factor * self._direction).to(z.dtype)
        gap = self._damped(neighbour, self._probe.f(neighbour)) - self._z
        gain = samples.norms(gap) / samples.norms(neighbour - z)
        # A disturbance that f erased, or that left f's domain, starts afresh.
        alive = moving & (gain > 0) & gain.isfinite()
        self._direction = torch.where(samples.spread(alive), gap, self._noise)
        return gain.nan_to_num(1.0, 1.0).clamp(min=self._eps).log().masked_fill(~moving, math.nan)


def _goes_to_zero(probe: Probe) -> Tensor:
    """Return whether zero is a fixed point of each sample, so that its state may vanish."""
    if not probe.z0.any():
        return torch.zeros_like(probe.vanishing)
    return probe.vanishing | (probe.samples.norms(probe.f(torch.zeros_like(probe.z))) == 0)
