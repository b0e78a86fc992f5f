"""What happened along a run, in words: to its convergence, its stability and its metrics."""

import numpy as np

from ...report.wording import count, listed, metric_text
from ..answers import Answer
from ..phrases import capitalised
from .record import CONVERGENCE, STABILITY, Record
from .run import Indices, Run

_MOST_METRICS = 4


class Story:
    """A run's answers to three questions. Rows that have no place in time are only counted.

    Attributes:
        is_ordered: Whether the rows follow each other in time, so that "when" has a meaning.
        records: Those of convergence and of stability.
        metrics: The rows of each metric that is told and plotted, by its name.
    """

    def __init__(self, run: Run) -> None:
        self.run, self.is_ordered = run, bool(run.in_run.any())
        self._is_told = run.in_run if self.is_ordered else ~run.in_run
        members = np.flatnonzero(self._is_told)
        self.records = [Record.of(run, trait, members) for trait in (CONVERGENCE, STABILITY)]
        self.metrics = dict(list(run.metrics.items())[:_MOST_METRICS])

    @property
    def losses(self) -> dict[str, int]:
        """The row at which the run "stopped converging" or "became unstable", earliest first."""
        rows = {each.trait.lost: each.loss for each in self.records if each.loss is not None}
        return dict(sorted(rows.items(), key=lambda item: item[1])) if self.is_ordered else {}

    @property
    def ends_badly(self) -> bool:
        """Whether the run's solves do not converge, or are unstable, up to its end."""
        return any(record.lasting_spell is not None for record in self.records)

    @property
    def headline(self) -> str:
        """A sentence on when the solves went wrong, or "" if they did not or there is no "when"."""
        troubled = [each for each in self.records if not each.holds.all()]
        if not troubled or not self.is_ordered:
            return ""
        troubled.sort(key=lambda each: each.loss or each.rows[~each.holds][0])
        return f"{capitalised(', and '.join(map(_clause, troubled)))}."

    @property
    def answers(self) -> list[Answer]:
        """An answer for convergence, for stability, and for each metric."""
        told = [self._trait(record) for record in self.records]
        for name, members in self.metrics.items():
            if len(members := members[self._is_told[members]]):
                told.append(self._metric(name, members))
        return told

    def _trait(self, record: Record) -> Answer:
        run, trait, judged = self.run, record.trait, len(record.rows)
        lapses = record.rows[~record.holds]
        if not judged:
            short, details = ("Not judged" if record.undecided else "Not measured"), []
        elif not len(lapses):
            short = "Yes, where it was judged" if record.undecided else "Yes"
            details = [
                f"It {trait.held} at {_share(judged, judged, run.x)}.",
                f"The worst {_noun(record)} was {record.figure(record.rows)}.",
            ]
        elif self.is_ordered:
            short, details = _course(record)
        else:
            short = f"At {judged - len(lapses):,} of {count(judged, run.x)}"
            details = [f"It {trait.lacked} at {listed(map(run.label, lapses), 4)}."]
        if len(lapses) and len(run.points) > 1:
            details.append(f"The worst point: {_quoted_points(run, lapses)}.")
        if record.undecided:
            details.append(f"It was not judged at {count(record.undecided, run.x)}.")
        return Answer(trait.question, short, " ".join(details))

    def _metric(self, name: str, members: Indices) -> Answer:
        run, values = self.run, self.run.column("metric")
        known = members[~np.isnan(values[members])]
        question = f"What did the {name} do?" if self.is_ordered else f"What was the {name}?"
        if not len(known):
            return Answer(question, "It was not finite", "")
        lowest, highest = known[values[known].argmin()], known[values[known].argmax()]

        def figure(k: int) -> str:
            return "NaN or Inf" if np.isnan(values[k]) else metric_text(name, values[k])

        details = [
            f"It was {word} at {run.label(k)}: {figure(k)}."
            for word, k in (("highest", highest), ("lowest", lowest))
            if not self.is_ordered or values[k] not in values[members[[0, -1]]]
        ]
        if lowest == highest and len(known) == len(members):
            return Answer(question, f"It was {figure(lowest)} throughout", "")
        if not self.is_ordered:
            short = f"Between {figure(lowest)} and {figure(highest)}"
            return Answer(question, short, " ".join(details))
        for event, row in list(self.losses.items())[:1]:
            after = np.searchsorted(run.positions[members], run.positions[row])
            if 0 < after < len(members):
                earlier, later = members[after - 1], members[after]
                details.append(
                    f"When the model {event}, it went from {figure(earlier)} at "
                    f"{run.label(earlier)} to {figure(later)} at {run.label(later)}."
                )
        short = f"It began at {figure(members[0])} and ended at {figure(members[-1])}"
        return Answer(question, short, " ".join(details))


def _quoted_points(run: Run, rows: Indices) -> str:
    """Return the points of some rows. Quotes keep a name such as 0 from reading as a figure."""
    return listed((f'"{run.rows[k].get("point")}"' for k in rows), 3)


def _clause(record: Record) -> str:
    """Return a clause such as "became unstable at step 500", for a record that has lapses."""
    spell, run, trait = record.lasting_spell, record.run, record.trait
    if spell is None:
        first, *later = (run.label(k) for k in record.rows[~record.holds])
        if not later:
            return f"{trait.lacked} at {first}"
        now_and_then = "" if len(later) == np.ptp(np.flatnonzero(~record.holds)) else "at times "
        return f"{trait.lacked} {now_and_then}from {first} to {later[-1]}"
    if record.loss is None:
        return f"{trait.lacked} from the start"
    # A radius is taken only now and then, so the change may lie anywhere since the last one.
    since, until = run.positions[record.rows[[spell[0] - 1, spell[0]]]]
    return f"{trait.lost} {'at' if until - since <= 1 else 'by'} {run.label(record.loss)}"


def _course(record: Record) -> tuple[str, list[str]]:
    """Return the short answer and its details, for an ordered run that has lapses."""
    run, rows, spell = record.run, record.rows, record.lasting_spell
    lapses = np.flatnonzero(~record.holds)
    short = f"{'Not always' if spell is None else 'No'}: it {_clause(record)}"
    if spell is None or record.loss is None:
        return short, [
            f"That is {_share(len(lapses), len(rows), run.x)}.",
            f"The worst {_noun(record)} was {record.figure(rows)}.",
        ]
    start = spell[0]
    before, after = rows[[start - 1]], rows[[start]]
    details = [
        f"The worst {_noun(record)} was {record.figure(before)} at {run.label(before[0])}, and "
        f"{record.figure(after)} at {run.label(after[0])}.",
    ]
    if (rest := len(rows) - start) > 1:
        share = f"{len(spell):,} of {rest:,} measured {run.x}s"
        details.append(f"From there on it {record.trait.lacked} at {share}.")
    if earlier := len(lapses) - len(spell):
        first = run.label(rows[lapses[0]])
        details.append(f"It had recovered from {count(earlier, 'lapse')}, the first at {first}.")
    return short, details


def _noun(record: Record) -> str:
    return record.trait.field.replace("_", " ")


def _share(part: int, whole: int, noun: str) -> str:
    if whole == 1:
        return f"the one {noun} that was measured"
    return f"{'all' if part == whole else f'{part:,} of the'} {whole:,} measured {noun}s"
