"""The depth curve of a loop whose step changes. It is no point, and can only be cut short."""

from ...answers import Scorer
from ...capture.forward_pass import ForwardPass
from ...capture.runner import Runner
from ...errors import AuditError
from ...report.loops import ConsideredLoop
from .scores import Scores, depths_up_to, outcome_of


class EarlyEndScores:
    """Gathers, batch by batch, the answers after each round of the loops whose steps change."""

    def __init__(self, runner: Runner, scorer: Scorer) -> None:
        self._runner, self._scorer = runner, scorer
        self._by_place: dict[str, Scores] | None = None

    def add(self, forward_pass: ForwardPass) -> None:
        """Take a batch. A loop that it has no curve for gets none at all."""
        new, known = self._scores_in(forward_pass), self._by_place
        if known is not None:
            new = {place: known[place].merged(new[place]) for place in known.keys() & new.keys()}
        self._by_place = new

    def added_to(self, loop: ConsideredLoop) -> ConsideredLoop:
        """Return a loop with its curve, if it has one."""
        scores = (self._by_place or {}).get(loop.place)
        if scores is None or loop.outcome == "point":
            return loop
        return loop.model_copy(update={"depth": scores.summary()})

    def _scores_in(self, like: ForwardPass) -> dict[str, Scores]:
        if not like.early_ends:
            return {}
        states = [equilibrium.z for equilibrium in like.equilibria]
        answers = self._scorer.answers(self._runner.subject, like.call, like.output, states)
        if answers is None:
            return {}
        by_place = {}
        for place, ends in like.early_ends.items():
            earlier = sorted(set(depths_up_to(ends.depth)) & set(ends.spots))
            try:
                by_depth = {
                    rounds: outcome_of(answers, self._runner.output_after(like, place, rounds))
                    for rounds in earlier
                }
            except AuditError:  # The model cannot go on from an earlier round.
                continue
            by_depth[ends.depth] = outcome_of(answers, like.output)
            by_place[place] = Scores(ends.depth, by_depth, answers.are_classes, holds_step=True)
        return by_place
