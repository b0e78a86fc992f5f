"""Changes to a model's solver: the one that is advised, and those that were tried."""

from .depth import Setting
from .record import Number, Record
from .wording import count, metric_change, number


class Advice(Record):
    """The smallest change found under which the solve is sound, as run on every audited sample.

    `solver`, `alpha` and `max_iter` describe the solver after the change. `residual` and
    `damped_radius` are then the worst, and `curve` is the worst sample's residual at each call.
    """

    solver: str
    alpha: float
    max_iter: int
    verified: bool
    config: str
    """A `SolverConfig` with these settings. For a solver not ours, its nearest equivalent."""
    residual: Number
    damped_radius: Number
    curve: list[Number]
    change: dict[str, Setting] = {}
    """The settings that differ, by the names of the model's own solver."""
    edit: str = ""
    """How to make the change, in words and `code`."""
    budget: str | None = None
    """The name of the setting that limits the steps, whether or not it changes."""
    attributes: dict[str, str] = {}
    """The dotted path in the model of each changed setting that is an attribute there."""
    replaces_solver: bool = False
    """Whether hand-written code must give way to `fixed_point`. `change` then fills its config."""
    holds_step: bool = False
    """Whether the budget was changed from outside, so that f could not follow it."""
    cause: str = ""
    """Why the solve fell short, where its stopping test is to blame."""
    missed: int = 0
    """How many samples stay unsound, within `allowed-share`."""
    metric_name: str | None = None
    metric: Number = None
    own_metric: Number = None
    agreement: Number = None
    """The share of the predictions that stay the model's own, where they are classes."""
    calls: Number = None
    own_calls: Number = None
    """The calls of f in a solve, after the change and before it, as means over the batches."""

    @property
    def instruction(self) -> str:
        """The sentence that says what to do."""
        edit = self.edit or f"use `{self.config}`"
        return f"{edit[0].upper()}{edit[1:]}."

    @property
    def effect(self) -> str:
        """The sentences that say what the change did when it was tried."""
        but = f" but {self.missed:,}, within the allowed share" if self.missed else ""
        held = " and the step held fixed" if self.holds_step else ""
        text = f"With that{held}, the solve converged and was stable on every audited sample{but}"
        if self.calls is not None and self.own_calls is not None:
            text += f", in {count(round(self.calls), 'call')} of f against {self.own_calls:.0f} now"
        if self.metric is not None:
            return f"{text}. The {metric_change(self.metric_name, self.own_metric, self.metric)}."
        if self.agreement is None:
            return f"{text}."
        if self.agreement == 1:
            return f"{text}. No prediction changes."
        changed = f"{number(100 * (1 - self.agreement), digits=2)}% of the predictions change"
        return f"{text}. {changed}; give labels to see whether for the better."

    @property
    def remedy(self) -> str:
        """The cause, the instruction and the effect, as findings give them."""
        return f"{self.cause} {self.instruction} {self.effect}".strip()


class Trial(Record):
    """One solver and damping that was tried on the worst batch, with a growing budget.

    `iterations` is `None` unless it converged there. `missed` counts the samples that did not.
    """

    solver: str
    alpha: float
    iterations: int | None
    residual: Number
    missed: int | None = None
    unsound: int | None = None
    """How many of all the audited samples stayed unsound, if it was run on them all."""
