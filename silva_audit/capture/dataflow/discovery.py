"""A model's solves, from a pass that finds its loops and one that captures them."""

import traceback
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from ...errors import describe
from ...report.loops import NOISY, STEP_CHANGES, ConsideredLoop
from ..equilibrium import Equilibrium, Key
from . import tolerances as tol
from .captured import Captured
from .early_ends import EarlyEnds, early_ends_of
from .loop_tap import LoopTap
from .loops import Loop
from .marks import marked_loop
from .memory import buffers_read
from .noise import has_random_operator, redraws, tosses_a_coin
from .passes import Staging, plain_pass, recorded_pass
from .rewrites import Rewrites
from .runs import worst_runs
from .settling import NEVER_SETTLES
from .spared import spared_by
from .steering import Overwrite, Spared
from .strangers import find_steering_export, find_strangers
from .survey import Capture, Survey
from .switchboard import runs_key
from .trials import TrialResults, Trials

_SOURCE = "discovered"


@dataclass(frozen=True)
class Discovery:
    """One call of a model, with its solves and every loop that was considered."""

    equilibria: Sequence[Equilibrium]
    output: Any
    error: BaseException | None
    loops: Sequence[ConsideredLoop] = ()
    overwrites: Mapping[Key, Sequence[Overwrite]] = field(default_factory=dict)
    """How to make each discovered solve end on another state."""
    strangers: Mapping[int, str] = field(default_factory=dict)
    """Where the outputs first draw on each tensor that has no recorded origin, by its checksum."""
    saw_threads: bool = False
    early_ends: Mapping[str, EarlyEnds] = field(default_factory=dict)
    """How to end each loop whose step changes after fewer rounds, by its place."""
    buffers: Mapping[str, set[int]] = field(default_factory=dict)
    """The buffers that each loop whose step changes reads, as a log's values, by its place."""
    steering_export: Callable[[], str | None] | None = None
    """Returns where floats leave torch and then steer the outputs, which may take more passes."""
    spared_by: Callable[[Sequence[Overwrite]], Spared | None] | None = None
    """Returns what a pass with some of the `overwrites` need not compute."""
    rewrites: Rewrites | None = None
    redraws: Mapping[Key, Callable[[], bool]] = field(default_factory=dict)
    tosses_a_coin: bool = False
    """Whether it is known to draw a single number, or one outside torch."""


def without_recording(staging: Staging) -> Discovery:
    """Return the solves that the adapters find, in a pass that looks for no other loop."""
    done = plain_pass(staging)
    recorder = done.recorder
    return Discovery(
        recorder.equilibria, done.output, done.error, tosses_a_coin=recorder.drew_outside_torch
    )


def discover(staging: Staging, max_radius: float) -> Discovery:
    """Return the solves that the adapters find, and those of the model's own loops."""
    return Surveys().discover(staging, (), False, max_radius)


class Surveys:
    """The loops of a model's latest passes, so that a pass like one of them need not be run twice.

    A new pass is tapped on the guess that it has the operations of an earlier one. That is checked
    afterwards, and if it was wrong the pass still serves as its own survey.
    """

    def __init__(self) -> None:
        self._known: deque[tuple[object, bool, Survey]] = deque(maxlen=tol.KEPT_SURVEYS)
        self._credit = tol.WRONG_GUESSES
        self._results = TrialResults()

    def discover(
        self, staging: Staging, shapes: object, train: bool, max_radius: float
    ) -> Discovery:
        """Return the solves of a pass in some mode, whose inputs have these `shapes`.

        Of a loop's many runs, one whose radius may reach `max_radius` is among them.
        """
        trials, survey = Trials(staging, self._results, train), None
        if guess := self._guess(shapes, train):
            capture = guess.capture(trials)
            if guess.stands_for(capture.done):
                self._credit += 1
                return _Outcome(guess, trials, capture, max_radius).discovery()
            self._credit -= 1
            if capture.done.error is None:
                survey = Survey(capture.done, trials)
        if survey is None or not survey.is_reusable:
            capture = Capture(recorded_pass(staging))
            survey = Survey(capture.done, trials)
        for _ in range(tol.MOST_CAPTURES):
            if not survey.needs_capture(trials):
                break
            capture = survey.capture(trials)
            # A first pass may fill a cache, after which the operations have other numbers.
            if survey.numbers_alike(capture.done):
                if survey.is_reusable:
                    self._known.appendleft((shapes, train, survey))
                discovery = _Outcome(survey, trials, capture, max_radius).discovery()
                return _unless_recording_failed(discovery, staging)
            survey = Survey(capture.done, trials)
        discovery = _Outcome(survey, trials, Capture(capture.done), max_radius).discovery()
        return _unless_recording_failed(discovery, staging)

    def _guess(self, shapes: object, train: bool) -> Survey | None:
        """Return the latest survey of such inputs, in the same mode if there is one."""
        fitting = [(mode, survey) for known, mode, survey in self._known if known == shapes]
        if not fitting or self._credit <= 0:
            return None
        return min(fitting, key=lambda pair: pair[0] != train)[1]


def _unless_recording_failed(discovery: Discovery, staging: Staging) -> Discovery:
    """Return a discovery, or the adapters' alone if only the recording made the model fail."""
    if discovery.error is None or any(each.raised for each in discovery.equilibria):
        return discovery
    plain = without_recording(staging)
    if plain.error is not None:
        return discovery
    reason = f"the model cannot run while it is recorded ({describe(discovery.error)})"
    return replace(plain, loops=[ConsideredLoop(place="", outcome="undecided", reason=reason)])


class _Outcome:
    """Assembles the discovery of a pass that has the same operations as the one surveyed."""

    def __init__(self, survey: Survey, trials: Trials, capture: Capture, max_radius: float) -> None:
        self._max_radius = max_radius
        self._survey, self._trials, self._done = survey, trials, capture.done
        log, adapted = survey.log, capture.done.recorder.equilibria
        trials.note_settling(capture.settling)
        self._runs: dict[object, list[LoopTap]] = defaultdict(list)
        for tap in capture.taps():
            self._runs[runs_key(log, tap.loop)].append(tap)
        self._marks = {
            runs_key(log, loop): each
            for each in adapted
            if each.time in log.marks and (loop := marked_loop(log, each.time, survey.loops))
        }
        self._equilibria = self._listed_once(adapted)
        self._overwrites: dict[Key, Sequence[Overwrite]] = {}
        self._buffers: dict[str, set[int]] = defaultdict(set)
        self._loops: dict[Key, Loop] = {}

    def discovery(self) -> Discovery:
        """Return the pass's solves and loops. Call it once."""
        survey, done = self._survey, self._done
        considered: dict[object, ConsideredLoop] = {}
        early_ends: dict[str, EarlyEnds] = {}
        for loop in survey.loops:
            never_settles = self._trials.never_settles(survey.must_settle.get(loop))
            key = runs_key(survey.log, loop), loop.excuse, never_settles
            if key in considered:
                continue
            entry = considered[key] = self._considered(loop, never_settles)
            is_outermost = entry.has_a_changing_step and not (loop.nested or loop.repeated)
            if is_outermost and (
                ends := early_ends_of(survey.log, loop, survey.needed, done.output_values)
            ):
                early_ends.setdefault(entry.place, ends)
        subject = done.recorder.subject
        # A variable that the pass has made, such as a new entry of a log, cannot be planted.
        changed = subject.changed_places() & subject.given.keys() if self._loops else set()
        return Discovery(
            equilibria=self._equilibria,
            output=done.output,
            error=done.error,
            loops=list(considered.values()),
            overwrites=self._overwrites,
            strangers=find_strangers(survey, done.threads),
            saw_threads=bool(done.threads),
            early_ends=early_ends,
            buffers=self._buffers,
            steering_export=partial(find_steering_export, survey, done.log, self._trials),
            spared_by=partial(spared_by, done.log, done.output_values),
            rewrites=Rewrites(self._trials.staging, self._loops, changed),
            redraws={
                key: partial(redraws, self._trials.staging, survey.log, loop)
                for key, loop in self._loops.items()
                if done.recorder.drew_outside_torch or has_random_operator(survey.log, 0, loop.end)
            },
            tosses_a_coin=done.recorder.drew_outside_torch or tosses_a_coin(done.log),
        )

    def _considered(self, loop: Loop, never_settles: bool) -> ConsideredLoop:
        """Return what becomes of a loop, and add the points that it gives."""
        key = runs_key(self._survey.log, loop)
        entry = partial(ConsideredLoop, place=self._survey.place(loop), rounds=len(loop.rounds))
        runs = [] if loop.excuse else self._runs[key]
        if marked := self._marks.get(key):
            seen = runs[-1].captured() if runs else None
            if marked in self._equilibria:
                informed = _informed(marked, seen) if isinstance(seen, Captured) else marked
                self._equilibria[self._equilibria.index(marked)] = informed
                # A loop with marks inside it, as an RNN's, may draw and update between its solves.
                if not any(loop.start < moment < loop.end for moment in self._survey.log.marks):
                    self._loops[marked.key] = loop
            return entry(outcome="point", reason="a mark stands for it", point=marked.name)
        if never_settles:
            return entry(outcome="undecided", reason=NEVER_SETTLES)
        if loop.excuse:
            return entry(outcome="not a solve", reason=loop.excuse)
        results = [run.captured() for run in runs] or ["it does not run the same way twice"]
        solves = [each for each in results if isinstance(each, Captured)]
        if failures := [each for each in results if isinstance(each, str)]:
            # A step that only changes may be accepted, so any other reason goes first.
            reason = min(failures, key=STEP_CHANGES.__eq__)
            if reason != STEP_CHANGES:
                return entry(outcome="undecided", reason=reason)
            self._buffers[self._survey.place(loop)] |= buffers_read(self._survey.log, loop)
            hazard = NOISY if self._is_noisy(runs) else None
            return entry(outcome="undecided", reason=reason, hazard=hazard)
        model, is_screened = self._done.recorder.model, not self._trials.train
        chosen = worst_runs(solves, model, self._max_radius, is_screened)
        for k in chosen:
            self._equilibria.append(self._equilibrium(runs[k].loop, solves[k]))
            self._overwrites[self._equilibria[-1].key] = solves[k].overwrites
            self._loops[self._equilibria[-1].key] = runs[k].loop
        reason = "its rounds apply one step"
        if solves[chosen[0]].solver.accelerated:
            reason = "it mixes the results of one function"
        return entry(outcome="point", reason=reason, point=solves[chosen[0]].name)

    def _is_noisy(self, runs: Sequence[LoopTap]) -> bool:
        """Return whether a loop draws random numbers that change its state, in eval mode."""
        survey = self._survey
        loop = next((run.loop for run in runs if run.draws_random_numbers()), None)
        return loop is not None and self._trials.is_noisy(survey.place(loop), survey.log, loop)

    def _listed_once(self, equilibria: Sequence[Equilibrium]) -> list[Equilibrium]:
        """Return the adapters' solves. Those inside a loop's rounds are taken from its last."""
        listed = []
        for equilibrium in equilibria:
            around = [
                each
                for each in self._survey.candidates
                if each.start <= equilibrium.time <= each.end
            ]
            if all(equilibrium.time in loop.last_stretch() for loop in around):
                listed.append(replace(equilibrium, nested=True) if around else equilibrium)
        return listed

    def _equilibrium(self, loop: Loop, captured: Captured) -> Equilibrium:
        log, done = self._survey.log, self._done
        calls, recorder = log.calls, done.recorder
        read = {value for op in loop.rounds[-1] for value in log.values_read(op)}
        raised, z = None, captured.z
        if done.error is not None and captured.trace.last_call and captured.trace.has_diverged():
            frames = traceback.walk_tb(done.error.__traceback__)
            if any(frame.f_code is calls.code(loop.owner) for frame, _ in frames):
                # f may raise again at any later state.
                raised, z = describe(done.error), captured.trace.last_call[0]
        return Equilibrium(
            name=captured.name,
            source=_SOURCE,
            origin=f"{captured.description} at {self._survey.place(loop)}",
            key=(recorder.scoped(_SOURCE), len(self._overwrites)),
            time=loop.end,
            f=captured.f,
            z0=captured.z0,
            z=z,
            packing=captured.packing,
            solver=captured.solver,
            trace=captured.trace,
            bindings=captured.bindings,
            path=recorder.name_of(calls.module_around(loop.owner), ""),
            place=self._survey.place(loop),
            loop_call=captured.loop_call,
            nested=loop.nested,
            is_one_of_many=loop.repeated and not loop.nested,
            has_derived_weights=log.depends_on_weights([v for v in read if not log.from_inputs[v]]),
            raised=raised,
        )


def _informed(marked: Equilibrium, seen: Captured) -> Equilibrium:
    """Return a marked solve with what its author left out and the loop itself showed."""
    observed: dict[str, Any] = {"iterations": marked.solver.iterations or seen.solver.iterations}
    if marked.solver_is_assumed and marked.z.numel() == seen.z.numel():
        observed |= seen.solver.model_dump(include={"name", "accelerated", "alpha"})
    solver = marked.solver.model_copy(update=observed)
    return replace(marked, solver=solver, loop_call=seen.loop_call)
