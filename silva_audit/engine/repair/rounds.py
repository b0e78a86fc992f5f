"""Rounds of fine-tuning, until the training samples pass with room to spare.

A round is 300 steps of Adam in eval mode, aimed at 3% of `max-residual`. The penalty's weight rises
after a round that does not converge, and falls after one that loses answers. The best round is
kept. An accelerated solver is trained as plain steps damped by 0.7, and judged as itself.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from ...report.wording import listed
from . import tolerances as tol
from .checkpoint import Checkpoint, digest_of
from .checks import Check, Checker
from .parameters import Weights, weights_by_point
from .request import Request
from .tuning import Aim, Lesson, Untrainable, aim_of, fine_tune


@dataclass(frozen=True)
class Tuned:
    """What the fine-tuning did. By default nothing, since none was needed."""

    weights: dict[str, Tensor] = field(default_factory=dict)
    """The new values of the tuned parameters, on the CPU."""
    steps: int = 0
    passes: bool = True
    """Whether the training samples pass with them."""
    notes: list[str] = field(default_factory=list)


def tune_in_rounds(checker: Checker, points: Collection[str], request: Request) -> Tuned:
    """Fine-tune these points, and any that fail later, and leave the best weights in the model."""
    rounds = _Rounds(checker, request)
    state = rounds.state
    notes = []
    if state.weights:
        notes.append("It went on from the checkpoint of an interrupted repair.")
    if fixed := [name for name in points if not rounds.can_tune(name)]:
        notes.append(f"The f of {listed(sorted(fixed))} has no parameter that a gradient reaches.")
    rounds.include(points)
    try:
        while state.points and state.rounds < request.rounds and not state.is_finished:
            rounds.run_one()
            state.save(request.checkpoint)
    except Untrainable as error:
        notes.append(f"The fine-tuning stopped, as the model failed under autograd: {error}.")
    except BaseException:
        state.save(request.checkpoint)
        raise
    root = checker.runner.subject.root
    set_weights(root, rounds.originals | state.best_weights)
    passes = state.best_rank is not None and not state.best_rank[0]
    return Tuned(state.best_weights, state.rounds * tol.ROUND_STEPS, passes, notes)


def set_weights(root: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Copy these values into the parameters of the same names."""
    parameters = dict(root.named_parameters())
    with torch.no_grad():
        for name, value in weights.items():
            parameters[name].copy_(value)


class _Rounds:
    """The fine-tuning of one model. Its `state` may come from an interrupted run."""

    def __init__(self, checker: Checker, request: Request) -> None:
        self._checker, self._request = checker, request
        self._root = checker.runner.subject.root
        self._solves = {name: s for each in checker.latest for name, s in each.solves.items()}
        self._weights: dict[str, Weights] = {}
        for each in checker.first:
            if not each.solves.keys() <= self._weights.keys():
                self._weights = weights_by_point(checker.runner, each.call) | self._weights
        names = {name for weights in self._weights.values() for name in weights.names}
        self.originals = self._copies(names)
        tensors = [*self._root.parameters(), *(t for o in checker.first for t in o.call.tensors)]
        settings = checker.plan.settings.model_dump_json(exclude={"timeout"})
        choices = (sorted(checker.budgets.items()), settings, request.allowed_loss)
        self.state = Checkpoint.load(request.checkpoint, digest_of(tensors, choices))
        set_weights(self._root, self.state.weights)

    def can_tune(self, point: str) -> bool:
        """Return whether a point's f has parameters."""
        return point in self._solves and point in self._weights and bool(self._weights[point].names)

    def include(self, points: Collection[str]) -> None:
        """Tune these points too from now on, as far as they can be."""
        self.state.points = sorted({*self.state.points, *filter(self.can_tune, points)})

    def run_one(self) -> None:
        """Run a round, or the rest of one, and check the result."""
        state, checker = self.state, self._checker
        aims = {name: self._aim(name) for name in state.points}
        names = {name for aim in aims.values() for name in aim.weights.names}
        is_captured_once = any(not self._solves[name].shortcut for name in aims)
        if state.weights and len(self._solves) > 1 and is_captured_once:
            checker.refresh()  # Such an f holds its stimulus, which a tuned point may have fed.
        lessons = [
            Lesson(first, latest)
            for first, latest in zip(checker.first, checker.latest, strict=True)
            if aims.keys() & latest.solves.keys()  # A point may be solved for some batches only.
        ]
        stage = f"Fine-tuning, round {state.rounds + 1} of at most {self._request.rounds}"
        steps = fine_tune(checker.runner, lessons, aims, state.penalty_weight, state.steps)
        try:
            for done in steps:
                state.steps = done
                checker.progress(stage, done, tol.ROUND_STEPS)
        finally:
            state.weights = self._copies(names)
        self._conclude(checker.check())

    def _conclude(self, check: Check) -> None:
        """Keep the round's weights if they are the best so far, and set up the next round."""
        state = self.state
        if state.best_rank is None or check.rank < state.best_rank:
            state.best_weights, state.best_rank = state.weights, check.rank
        unsafe = list(
            filter(self.can_tune, (check.failing - check.stopping_early) | check.marginal)
        )
        self.include(unsafe)
        if not unsafe and check.keeps_answers_safely:
            state.is_finished = True
        elif unsafe:
            state.penalty_weight *= tol.PENALTY_GROWTH
        else:
            state.penalty_weight /= tol.PENALTY_FALL
        state.rounds, state.steps = state.rounds + 1, 0

    def _aim(self, point: str) -> Aim:
        return aim_of(self._solves[point], self._checker.budgets[point], self._weights[point])

    def _copies(self, names: Collection[str]) -> dict[str, Tensor]:
        tuned = ((name, value) for name, value in self._root.named_parameters() if name in names)
        return {name: value.detach().to("cpu", copy=True) for name, value in tuned}
