"""What every model's own solver can do."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from torch import Tensor

from silva_networks.field import Map
from silva_networks.solvers import SolverConfig

from ...report.wording import number
from ..tolerances import TOLERANCE_MARGINS

Change = Mapping[str, Any]
"""New values for some of a solver's settings, by the names that its user writes."""


class Ending(NamedTuple):
    """Where a solve ended, and after how many calls of f."""

    state: Tensor
    calls: int
    previous: Tensor | None = None
    """The state one step earlier, if the solver is plain iteration and took a step."""


class OwnSolver(ABC):
    """The solver that a model ran, bound to the start of that solve.

    Attributes:
        settings: The values that it ran with, by the names that its user writes.
        depth: The least budget under which it does what it did.
        budget: The name of the setting that limits its steps.
        tolerance: The name of its stopping tolerance, if it has one.
        damping: The name of its damping, if it has one.
        attributes: For each setting that is an attribute in the model, its dotted path there.
    """

    settings: Change
    depth: int
    budget: str
    tolerance: str | None = None
    damping: str | None = None
    attributes: Mapping[str, str] = MappingProxyType({})

    @abstractmethod
    def edit(self, change: Change) -> str:
        """Return how to make a change: a verb in lower case first, and `code` in what follows."""

    @abstractmethod
    def run(self, change: Change, f: Map) -> Tensor:
        """Return the packed state on which the solve of z = f(z) ends under a change."""

    @property
    def allowance(self) -> int:
        """The budget that it was given."""
        return int(self.settings[self.budget])

    @property
    def own_tolerance(self) -> float | None:
        """The tolerance that it was given, if that is known."""
        return self.settings.get(self.tolerance or "")

    @property
    def has_stopped(self) -> bool:
        """Whether its stopping test ended the solve, so that a larger budget changes nothing."""
        return self.depth < self.allowance

    def stopping_at(self, tolerance: float) -> Change | None:
        """Return the change that makes it stop at a tolerance, a relative one where it can."""
        return {self.tolerance: tolerance} if self.tolerance else None

    def tightenings(self, goal: float, reached: float) -> list[Change]:
        """Return changes of the stopping test, least first, of which one may reach a residual.

        `reached` is the relative residual on which the model's own solve ended.
        """
        tighter = (self.stopping_at(power_of_ten_below(goal / each)) for each in TOLERANCE_MARGINS)
        return [{}, *filter(None, tighter)]

    def alternatives(self, alpha: float) -> list[Change]:
        """Return the changes to its library's other solvers, given a damping that suits f."""
        return []

    def name_under(self, change: Change) -> str | None:
        """Return our name for the solver that runs under a change, if the change can tell."""
        return None

    def endings(self, changes: Sequence[Change], f: Map) -> list[Ending | None]:
        """Return where the solve ends under each change, or `None` where the solver raises."""
        endings: list[Ending | None] = []
        for change in changes:
            counted = Counted(f)
            try:
                endings.append(Ending(self.run(change, counted), counted.calls))
            except Exception:  # Many a solver cannot take as few as one step.
                endings.append(None)
        return endings


def power_of_ten_below(value: float) -> float:
    """Return the largest power of ten that is not above a positive number."""
    return float(f"1e{math.floor(round(math.log10(value), 6))}")


def config_line(config: SolverConfig) -> str:
    """Return the expression that makes a config."""
    return repr(config).replace("'", '"')


def as_code(value: object) -> str:
    """Return a setting's value as it is written in a program."""
    if isinstance(value, float) and 0 < value < 0.01:
        return number(value, digits=6)
    return repr(value).replace("'", '"')


def as_keywords(change: Change) -> str:
    """Return a change as keyword arguments."""
    return ", ".join(f"{name}={as_code(value)}" for name, value in change.items())


def as_attribute(path: str) -> str:
    """Return a dotted path as it is written on a model, as in "model.points[0].config"."""
    return "model" + "".join(f"[{n}]" if n.isdigit() else f".{n}" for n in path.split(".") if n)


class Counted:
    """A transition that counts its calls."""

    def __init__(self, f: Map) -> None:
        self._f, self.calls = f, 0

    def __call__(self, z: Tensor) -> Tensor:
        self.calls += 1
        fz = self._f(z)
        return fz.detach() if fz.requires_grad else fz
