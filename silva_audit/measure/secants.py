"""J v to a few percent, from one call of f.

Autodiff gives J v as the derivative of a backward pass. Through a norm or attention that takes as
long as two to six calls of f, and several times more to set up.
"""

from dataclasses import replace

import torch
from torch import Tensor

from silva_networks.jacobian import difference_step, typical_entry
from silva_networks.solvers.backward import graph_nodes

from . import tolerances as tol
from .probe import Probe

_SLOW_TO_DIFFERENTIATE_TWICE = ("Norm", "Attention")


def are_quicker(probe: Probe) -> bool:
    """Return whether secants take less time than autodiff does, by the operations in f's graph."""
    names = {node.name() for node in graph_nodes(probe.unchecked_jacobian.image)}
    return any(word in name for name in names for word in _SLOW_TO_DIFFERENTIATE_TWICE)


class Secants:
    """The map v -> (f(z + h v) - f(z)) / h, for as long as autodiff bears it out, and then J v.

    Each product is held to u . (J v) = (J^T u) . v for one random u, to each sample's `allowed`
    share of |v|. A secant fails that where f bends within the step, as it may for a state with a
    tiny part or a large offset.
    """

    def __init__(self, probe: Probe, allowed: Tensor) -> None:
        self._probe, self._allowed, self._jacobian = probe, allowed, probe.unchecked_jacobian
        self._cotangent = replace(probe).noise().sign()  # The probe's own draws stay as they are.
        self._pulled = self._jacobian.vjp(self._cotangent)
        self._reach = difference_step(probe.z.dtype) * typical_entry(probe.z, probe.samples)
        self._holds = True

    def __call__(self, v: Tensor) -> Tensor:
        """Return J v, roughly."""
        if self._holds:
            probe, samples = self._probe, self._probe.samples
            peak = samples.split(v).abs().amax(1) / tol.SECANT_PEAK
            size = torch.maximum(typical_entry(v, samples), peak)
            step = samples.spread(self._reach / size).to(v.dtype)
            secant = (probe.f(probe.z.addcmul(step, v)) - probe.fz).div_(step)
            gap = samples.dots(self._cotangent, secant) - samples.dots(self._pulled, v)
            self._holds = bool((gap.abs() <= self._allowed * samples.norms(v)).all())
            if self._holds:
                return secant
        return self._jacobian.jvp(v)
