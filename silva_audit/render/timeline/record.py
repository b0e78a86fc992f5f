"""When the solves of a run converged and were stable, and when they were not."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...report.wording import number
from ..digest import Values
from .run import Indices, Run

# Lapses are one spell unless more than this share of the run holds between them. So a solve that
# flickers around its limit makes one row of the table, and no run makes more than 20.
_LEAST_RECOVERY = 0.05


class Trait(NamedTuple):
    """Something that every solve should be, and the words for it.

    Attributes:
        field, limit: The rows' keys for the figure that decides it, and for that figure's limit.
        judged: The rows' key for an audit's judgement of it, which outranks the figure.
        judge: Returns the judgement of the figures, for rows without one, as in `Record.of`.
        held, lacked: What is said of a solve that has it, and of one that does not.
        lost: What is said of a run that had it and lost it.
    """

    question: str
    field: str
    limit: str
    judged: str
    judge: Callable[[Run], Values]
    held: str
    lacked: str
    lost: str


def _converged(run: Run) -> Values:
    residual = run.column("residual")
    not_finite = np.where(run.verdicts == "fail", 0.0, np.nan)
    return np.where(np.isnan(residual), not_finite, residual <= run.column("max_residual"))


def _stable(run: Run) -> Values:
    radius = run.column("damped_radius")
    is_below = radius < run.column("max_radius")
    # An accelerated solver can be stable beyond the limit, so there the radius decides nothing.
    is_open = np.isnan(radius) | (~is_below & (run.column("accelerated") == 1))
    return np.where(is_open, np.nan, is_below)


CONVERGENCE = Trait(
    question="Did it converge?",
    field="residual",
    limit="max_residual",
    judged="reached_fixed_point",
    judge=_converged,
    held="converged",
    lacked="did not converge",
    lost="stopped converging",
)
STABILITY = Trait(
    question="Was it stable?",
    field="damped_radius",
    limit="max_radius",
    judged="stable",
    judge=_stable,
    held="was stable",
    lacked="was unstable",
    lost="became unstable",
)


class Record(NamedTuple):
    """A trait at each checkpoint or step where it was judged.

    Attributes:
        rows: The worst row at each of those, in order, (judged,).
        holds: Whether the trait holds there for every solve that was judged, (judged,).
        undecided: How many further checkpoints or steps were measured without an answer.
    """

    run: Run
    trait: Trait
    rows: Indices
    holds: NDArray[np.bool_]
    undecided: int

    @classmethod
    def of(cls, run: Run, trait: Trait, members: Indices) -> "Record":
        """Return the record of some rows. A row's judgement is 1, 0, or NaN for none."""
        figures = run.column(trait.field)
        if any(trait.judged in row for row in run.rows):
            judgements, is_asked = run.column(trait.judged), np.full(len(figures), True)
        else:
            judgements, is_asked = trait.judge(run), ~np.isnan(figures)
        is_open = np.isnan(judgements[members])
        open_at = run.positions[members[is_open & is_asked[members]]]
        judged = members[~is_open]
        sizes = np.nan_to_num(figures[judged], nan=np.inf)
        worst_first = judged[np.lexsort((-sizes, judgements[judged], run.positions[judged]))]
        rows = worst_first[np.unique(run.positions[worst_first], return_index=True)[1]]
        holds = judgements[rows] == 1
        # One point that lacks the trait decides, but one that has it does not speak for the rest.
        is_decided = ~holds | ~np.isin(run.positions[rows], open_at)
        rows, holds = rows[is_decided], holds[is_decided]
        return cls(run, trait, rows, holds, len(np.setdiff1d(open_at, run.positions[rows])))

    @property
    def spells(self) -> list[Indices]:
        """The lapses, as indices into `rows`, in groups between which the run recovered."""
        lapses = np.flatnonzero(~self.holds)
        recoveries = np.flatnonzero(np.diff(lapses) - 1 > _LEAST_RECOVERY * len(self.rows))
        return np.split(lapses, recoveries + 1) if len(lapses) else []

    @property
    def lasting_spell(self) -> Indices | None:
        """The lapses with which the run ends, from where on most of its solves lack the trait.

        A solve that flickers all along has none, though its last step may happen to be a lapse.
        """
        judged, spells = len(self.rows), self.spells
        if not spells or judged - 1 - spells[-1][-1] > _LEAST_RECOVERY * judged:
            return None
        last = spells[-1]
        lapses_left = np.arange(len(last), 0, -1)
        starts = np.flatnonzero(2 * lapses_left > judged - last)
        lasting = last[starts[0] :] if len(starts) else last[:0]
        earlier = sum(map(len, spells)) - len(lasting)
        return lasting if len(lasting) > min(earlier, _LEAST_RECOVERY * judged) else None

    @property
    def loss(self) -> int | None:
        """The row at which a run that had the trait lost it for good."""
        spell = self.lasting_spell
        return None if spell is None or spell[0] == 0 else int(self.rows[spell[0]])

    def figure(self, rows: Indices) -> str:
        """Return the worst of the deciding figure over some rows."""
        values = self.run.column(self.trait.field)[rows]
        worst = np.nan_to_num(values, nan=np.inf).argmax()
        if np.isnan(values[worst]):
            return "not finite" if self.trait is CONVERGENCE else "not measured"
        return number(values[worst], self.run.column(self.trait.limit)[rows[worst]])
