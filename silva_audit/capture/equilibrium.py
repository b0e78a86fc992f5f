"""One fixed-point solve, in the form that every measurement takes."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from silva_networks.field import Field, Map
from silva_networks.packing import Packing
from silva_networks.solvers import SolverConfig

from ..report.point import Solver
from ..runtime.snapshot import Bindings
from .layouts import Layout
from .loop_call import LoopCall
from .own_solver.base import OwnSolver
from .trace import Trace

Key = tuple[str, int]
"""Finds the same solve in another pass: its kind, and how many of that kind came before it."""


@dataclass(frozen=True, eq=False)
class Equilibrium:
    """A solve of z = f(z). Every state is packed as one real tensor."""

    name: str
    source: str
    """The kind of model that it came from, such as "torchdeq"."""
    origin: str
    """How it was found, in words for the report."""
    key: Key
    time: int
    """When it ended, on the clock of its forward pass."""
    f: Map
    """The undamped transition. Call `bindings.restore()` before using it."""
    z0: Tensor
    z: Tensor
    """The state that the model's own solver returned."""
    packing: Packing
    solver: Solver
    trace: Trace
    bindings: Bindings
    config: SolverConfig | None = None
    """The settings, if `silva_networks` ran the solve."""
    own_solver: OwnSolver | None = None
    """The solver, to be run again, where an adapter knows it. For any solve, see `solver_of`."""
    silva_field: Field | None = None
    """f with its parts named, if it is a SILVA transition."""
    path: str = ""
    """The path of the module that solves, where it is known."""
    place: str = ""
    """The file and line of a loop that was discovered."""
    loop_call: LoopCall | None = None
    """The call that holds a hand-written loop, discovered or marked, where it was seen."""
    has_derived_weights: bool = False
    """Whether a discovered loop reads parameters, or what is computed from them alone."""
    raised: str | None = None
    """The exception with which it ended the forward pass, after it had diverged."""
    nested: bool = False
    """Whether another point's f runs this solve. It is then taken at that point's state."""
    is_one_of_many: bool = False
    """Whether it stands for many runs of one loop. Other inputs may have another stand for them."""
    may_hold_a_loop: bool = True
    """False if f is known to be only torch's and our layers, each used once."""
    declared: bool = False
    """Whether it was pointed out after its loop had run, as by `mark`."""
    solver_is_assumed: bool = False
    """Whether `solver` is only a default, which a look at the loop itself may correct."""
    attached_state: Any = None
    """The state as the model's autograd graph holds it, where the adapter knows."""
    backward_info: dict[str, Any] = field(default_factory=dict)
    """Receives "backward_converged" once a backward pass has gone through the solve."""

    @property
    def layouts(self) -> list[Layout]:
        """The ways in which the state might split into samples; see `candidate_layouts`."""
        return self.trace.layouts
