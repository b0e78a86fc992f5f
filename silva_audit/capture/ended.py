"""A solve that has just ended, for a recorder that did not follow it step by step."""

from typing import NamedTuple

from torch import Tensor

from silva_networks.field import Map
from silva_networks.packing import Packing
from silva_networks.samples import Samples

from ..report.point import Solver


class EndedSolve(NamedTuple):
    """It holds the model's own tensors, packed. So it is good only until the model goes on."""

    name: str
    f: Map
    """The undamped transition."""
    z0: Tensor
    z: Tensor
    """The state that the model goes on with."""
    packing: Packing
    solver: Solver
    samples: Samples | None = None
    """The samples that the solver or its author declared."""
    samples_are_explicit: bool = False
    residuals: Tensor | None = None
    """Their relative residuals at `z`, if the solver computed the true ones anyway."""
    solver_is_assumed: bool = False
