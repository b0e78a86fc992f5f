"""Rounds of fine-tuning, until the training samples pass with room to spare.

A round is 300 steps of Adam in eval mode, on the training samples and on new blends of them. The
model's own solver is then checked, also on blends that were never trained on. The next round takes
smaller steps, and aims lower if the margin is too small. The best round is kept.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from ...report.wording import listed
from ...runtime.exact_digest import exact_digest
from . import tolerances as tol
from .checkpoint import Checkpoint
from .checks import Check, Checker
from .loss import Aim, aim_of
from .parameters import Weights, weights_by_point
from .request import Request
from .steering import Steering
from .tuning import Round, Untrainable


@dataclass(frozen=True)
class Tuned:
    """What the fine-tuning did. By default nothing, since none was needed."""

    weights: dict[str, Tensor] = field(default_factory=dict)
    """The new values of the tuned parameters, on the CPU."""
    steps: int = 0
    passes: bool = True
    """Whether the training samples pass with them."""
    is_marginal: bool = False
    """Whether they, or blends of them, come so near the limit that unseen samples may miss it."""
    notes: list[str] = field(default_factory=list)


def tune_in_rounds(checker: Checker, points: Collection[str], request: Request) -> Tuned:
    """Fine-tune these points, and any that fail later, and leave the best weights in the model."""
    rounds = _Rounds(checker, request)
    notes = []
    if rounds.state.rounds or rounds.state.unfinished:
        notes.append("It went on from the checkpoint of an interrupted repair.")
    else:
        rounds.state = replace(rounds.state, points=rounds.tunable(points))
    if fixed := set(points).difference(rounds.tunable(points)):
        notes.append(f"The f of {listed(sorted(fixed))} has no parameter that a gradient reaches.")
    try:
        while rounds.goes_on:
            rounds.run_one()
            rounds.state.save(request.checkpoint)
    except Untrainable as error:
        notes.append(f"The fine-tuning stopped, as the model failed under autograd: {error}.")
    except BaseException:
        rounds.state.save(request.checkpoint)
        raise
    state = rounds.state
    set_weights(checker.runner.subject.root, rounds.originals | state.best_weights)
    fails, _, is_marginal, _ = map(bool, state.best_rank or (True,) * 4)
    return Tuned(state.best_weights, state.rounds * tol.ROUND_STEPS, not fails, is_marginal, notes)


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
        choices = (sorted(checker.budgets.items()), settings, request.allowed_loss, request.factory)
        self.state = Checkpoint.load(request.checkpoint, exact_digest([*tensors, choices]))
        set_weights(self._root, self.state.weights)

    @property
    def goes_on(self) -> bool:
        """Whether another round is needed, and allowed."""
        state = self.state
        return bool(state.points) and not state.is_finished and state.rounds < self._request.rounds

    def tunable(self, points: Collection[str]) -> tuple[str, ...]:
        """Return those of the points whose f has parameters."""
        known = self._solves.keys() & self._weights.keys() & set(points)
        return tuple(sorted(name for name in known if self._weights[name].names))

    def run_one(self) -> None:
        """Run a round, or the rest of one, and check the result."""
        state, checker = self.state, self._checker
        aims = {name: self._aim(name) for name in state.points}
        # An f that is captured once holds its stimulus, which a tuned point may have fed.
        is_captured_once = any(not self._solves[name].shortcut for name in aims)
        is_stale = bool(state.weights) and len(self._solves) > 1 and is_captured_once
        seed = checker.seed_of_round(state.rounds)
        lessons = [
            lesson
            for lesson in checker.lessons(seed, is_stale)
            if aims.keys() & lesson.latest.solves.keys()  # Some batches may not solve a point.
        ]
        tuning = Round(checker.runner, aims, state.steering)
        if state.unfinished:
            tuning.resume(state.unfinished)
        stage = f"Fine-tuning, round {state.rounds + 1} of at most {self._request.rounds}"
        for done in tuning.run(lessons, seed):
            if done % tol.STEPS_BETWEEN_SAVES == 0:
                self.state = replace(state, unfinished=tuning.saved())
            checker.progress(stage, done, tol.ROUND_STEPS)
        weights = self._copies({name for aim in aims.values() for name in aim.weights.names})
        self.state = self._concluded(weights, tuning.steering, checker.check(with_blends=True))

    def _concluded(
        self, weights: dict[str, Tensor], steering: Steering, check: Check
    ) -> Checkpoint:
        """Return the state after a round that ended on these weights."""
        state = self.state
        if state.best_rank is None or check.rank < state.best_rank:
            state = replace(state, best_weights=weights, best_rank=check.rank)
        unsafe = self.tunable((check.failing - check.stopping_early) | check.marginal)
        # More margin would cost yet more answers, so a pass that has lost them gets none.
        needs_margin = bool(unsafe) and (bool(check.failing) or check.answers.held)
        return replace(
            state,
            rounds=state.rounds + 1,
            steering=steering.for_next_round(needs_margin),
            points=self.tunable({*state.points, *unsafe}),
            weights=weights,
            unfinished=None,
            is_finished=not unsafe and check.keeps_answers_safely,
        )

    def _aim(self, point: str) -> Aim:
        return aim_of(self._solves[point], self._checker.budgets[point], self._weights[point])

    def _copies(self, names: Collection[str]) -> dict[str, Tensor]:
        tuned = ((name, value) for name, value in self._root.named_parameters() if name in names)
        return {name: value.detach().to("cpu", copy=True) for name, value in tuned}
