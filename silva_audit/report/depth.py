"""The model's answers against the depth of one point."""

import math
import operator
from typing import Annotated, Self

from .record import LARGEST, Evidence, Merge, Number, Record, largest

Setting = int | float | str | bool | None
"""A value of one of a solver's settings."""

_BOTH = Merge(operator.and_)

HELD_STEP = (
    "The figures at other depths assume that f stays the same. They do not hold if it depends on "
    "the number of steps, as `z + g(z) / n` does."
)


class Stopping(Record):
    """The loosest stopping tolerance tried that keeps the model's answers, and saves steps.

    `change` sets it, in the names of the model's own solver, and `edit` says so in words. The calls
    of f are means over the batches.
    """

    tolerance: float
    change: dict[str, Setting]
    edit: str
    calls: float
    own_calls: float
    metric: Number = None
    agreement: Number

    @property
    def saving(self) -> float:
        """The share of the calls of f that it saves."""
        return 1 - self.calls / self.own_calls


class Depth(Record):
    """The model's answers when one loop has a budget of each of `steps`, on every sample.

    `metric` is `None` without labels. `agreement` is the share of predictions that equal the
    model's own, and `change` the outputs' relative distance from its own, in the worst batch.
    """

    own: int
    """The model's own depth, which is among `steps`."""
    steps: list[int]
    metric_name: str | None = None
    metric: list[Number] | None = None
    metric_error: list[Number] | None = None
    agreement: list[Number]
    change: list[Number] = []
    enough: int
    """The least depth from which on, up to the model's own, the answers stay as good."""
    best: int | None = None
    """The least depth with the best metric."""
    worse: list[int] = []
    """The depths beyond the model's own at which the metric is clearly worse than there."""
    are_classes: bool = False
    """Whether the predictions are classes. Values agree if they are within 1%."""
    has_stopped: bool = False
    """Whether the solver's own stopping test ended it, so that a larger budget changes nothing."""
    stand_in: str | None = None
    """Our solver that gave the states, if the model's own could not be run again."""
    holds_step: bool = False
    """Whether the model's own budget could not be set, so that its step was held fixed."""
    stopping: Stopping | None = None

    @property
    def named_worse(self) -> list[int]:
        """The depths that a sentence on harm names: the first of `worse`, and the worst of them.

        Where the metric is not finite, the worst is the first such depth.
        """
        at, own = dict(zip(self.steps, self.metric or [], strict=False)), self.own_metric or 0.0

        def harm(steps: int) -> float:
            value = at.get(steps)
            return math.inf if value is None else abs(value - own)

        return sorted({self.worse[0], max(self.worse, key=harm)}) if self.worse else []

    @property
    def own_metric(self) -> float | None:
        """The metric at the model's own depth."""
        return self.metric[self.steps.index(self.own)] if self.metric else None


class Drift(Evidence):
    """The model's outputs as it runs, against those with this point solved to the end.

    `own_change` is relative, and of the worst batch. `own_flips` counts the rows, tokens, nodes or
    pixels whose class changes, out of `predictions`, which is 0 where the outputs are not classes.
    """

    samples: list[int]
    own_change: Number
    own_flips: int
    predictions: int
    unreached: int = 0
    """Where the outputs are values: the positions that fill in later, with another largest one."""
    stranded: int = 0
    """The samples for which no fixed point was found. They are left as the model returned them."""
    metric: Number = None
    """The metric at the fixed point, over `scored` predictions."""
    scored: int = 0
    iterations: list[int] = []
    change: list[Number] = []
    flips: list[int] = []
    """These three are a curve that only reports of release 0.1.0 have, in place of a `Depth`."""

    @property
    def agreement(self) -> float | None:
        """The share of the predictions that stay, where they are classes."""
        return 1 - self.own_flips / self.predictions if self.predictions else None

    def merged(self, later: Self) -> Self:
        """Return the record of both batches."""
        counts = ("own_flips", "predictions", "unreached", "stranded", "scored")
        totals = {name: getattr(self, name) + getattr(later, name) for name in ("samples", *counts)}
        metric = None
        if self.metric is not None and later.metric is not None:
            metric = (self.metric * self.scored + later.metric * later.scored) / totals["scored"]
        worst = largest(self.own_change, later.own_change)
        return self.model_copy(update=totals | {"own_change": worst, "metric": metric})


class Idleness(Evidence):
    """How much a loop does, and how much of the input is left in its state.

    `later_steps` is the largest distance of a sample's f(z0) from f's later results. `spread` is
    how far the samples' returned states lie apart, against how far they did early on: 0 if only
    rounding parts them, and 1 if they stay apart. It is `None` where there are no two different
    inputs to compare. Both are relative.
    """

    later_steps: Annotated[Number, LARGEST]
    spread: Annotated[Number, LARGEST]
    starts_at_rest: Annotated[bool, _BOTH] = False
    """Whether no step moves the state. `later_steps` is then from a disturbed start."""
    is_identity: Annotated[bool, _BOTH] = False
    """Whether f leaves a disturbed state as it is, too."""
    damping: Annotated[Number, LARGEST] = None
    """The a of an f that is (1 - a) z + a c. `later_steps` is then of the c that it aims at."""
