"""Capturing one loop: as a replay and as the calls of each candidate, of which the best is kept."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from silva_networks.packing import is_inexact

from ...report.loops import STEP_CHANGES
from ...report.point import Solver
from ...runtime.isolation import generator_states, own_randomness
from ...runtime.snapshot import Bindings, same_values
from ..loop_call import LoopCall
from ..recorder import Recorder
from . import tolerances as tol
from .call_tap import CallTap, parts_of
from .callees import Invocation, Leave, candidates_of
from .calls import Callee, callee_behind, is_users
from .captured import Captured
from .compare import repeats, size
from .early_ends import feeds_every_round
from .log import OUTSIDE, Log
from .look_alikes import makers_of_the_state
from .loops import Loop
from .noise import has_random_operator
from .operators import OPAQUE
from .recording import Event, Recording
from .replay_tap import ReplayTap
from .retiring_tap import retiring_tap
from .steering import overwrites_of

_SELECTING = ("clone", "copy", "_to_copy", "stack", "cat", "mean", "index", "gather", "where")
"""The operators with which a solver may pick its answer from its iterates."""


class LoopTap:
    """Listens to one loop over a `window` of operations, which may hold calls of f around it."""

    def __init__(
        self,
        log: Log,
        needed: bytearray,
        loop: Loop,
        window: range,
        recorder: Recorder,
        recording: Recording,
    ) -> None:
        """`log` and `needed` are of the first pass, and `recording` is of this one."""
        self.loop, self.window = loop, window
        self._log, self._needed, self._recorder, self._recording = log, needed, recorder, recording
        self._holds_a_solve = any(log.form(op).name == OPAQUE for op in loop.rounds[-1])
        self.replay_tap = None
        if loop.step and not self._holds_a_solve:
            self.replay_tap = ReplayTap(log, loop, loop.step, recorder)
        self._retiring_tap = None if self._holds_a_solve else retiring_tap(log, loop, recorder)
        taps = (tap for tap in (self.replay_tap, self._retiring_tap) if tap)
        self._replaying = [(tap, set(tap.wanted())) for tap in taps]
        self._makers = makers_of_the_state(log, loop.rounds, loop.step)
        self.wanted = self._makers.union(*(wanted for _, wanted in self._replaying))
        self.is_finite = True
        """Whether its states were finite, as far as no replay of it has seen them."""
        self._ends = min(self._makers, default=None), max(self._makers, default=None)
        self._generators: list[object] = []
        second = min((loop.step.start if loop.step else 0) + 1, len(loop.rounds) - 1)
        self.call_taps = {
            candidate.callee: CallTap(
                candidate,
                recorder,
                recording,
                range(loop.rounds[second][-1] + 1, loop.end + 1),
                self._values_of_the_step.__contains__,
                self._is_needed,
            )
            for candidate in candidates_of(log, loop)
        }
        self.owner_call: Invocation | None = None
        """The call that loops, as it began."""
        self._passed: dict[Callee | None, Any] = {}
        self._returned: list[tuple[Tensor, Any]] = []

    def hear(self, event: Event) -> None:
        """Take one of the `wanted` operations, as it runs."""
        for each, wanted in self._replaying:
            if event.op in wanted:
                each.hear(event)
        if event.op in self._ends:
            self._generators.append(generator_states(event.values[0].tensor.device))
        tap = self.replay_tap
        is_watched = tap is None or tap.failure or event.op >= self.loop.rounds[-1][0]
        if is_watched and self.is_finite and event.op in self._makers:
            tensors = (value.tensor for value in event.values if is_inexact(value.tensor))
            self.is_finite = all(tensor.isfinite().all() for tensor in tensors)

    def draws_random_numbers(self) -> bool:
        """Return whether a generator was used while the loop ran, once the pass has ended."""
        has_moved = self._generators[:1] != self._generators[-1:]
        return has_moved or has_random_operator(self._log, self.loop.start, self.loop.end)

    @cached_property
    def _values_of_the_step(self) -> set[int]:
        """The values that the step's operations read as the loop begins, also before its rounds."""
        log, rounds = self._log, self.loop.rounds
        forms = {log.forms[op] for ops in rounds[:2] + rounds[-2:] for op in ops}
        start = self.loop.step.start if self.loop.step else 0
        early = range(self.window.start, rounds[min(start + 3, len(rounds) - 1)][-1] + 1)
        return {value for op in early if log.forms[op] in forms for value in log.values_read(op)}

    def _is_needed(self, value: int) -> bool:
        writer = self._log.writers[value] if value < len(self._log.writers) else OUTSIDE
        return writer != OUTSIDE and bool(self._needed[writer])

    def enter_owner(self, call: Invocation) -> Leave:
        """Take the call that loops as it begins. Returns what to tell of its result."""
        self._passed = {callee_behind(each): each for each in (*call.args, *call.kwargs.values())}
        if self._is_handed_f:  # It may be run again, and may change its arguments.
            self.owner_call = call.with_copies()
        return self._leave_owner

    @property
    def _is_handed_f(self) -> bool:
        return not self._passed.keys().isdisjoint(self.call_taps)

    def _leave_owner(self, result: Any) -> None:
        """Keep those of a solver function's results that it only picked from its iterates."""
        if not self._is_handed_f or len(self._recording.log) <= self.loop.end:
            return
        shapes = {s for t in self.call_taps.values() if t.pairing for s in t.pairing.packing.shapes}
        for tensor in parts_of(result).values():
            view = self._recording.view_of(tensor)
            if tensor.shape in shapes and view and self._is_picked(view[0]):
                self._returned.append((tensor.detach().clone(), view))

    def _is_picked(self, value: int) -> bool:
        """Return whether a value is one of the loop's, but for copies and a choice among them."""
        log = self._recording.log
        # The loop may have broken off a last round, which is not among its `rounds`.
        own_keys = {log.keys[op] for op in self.loop.rounds[-1]}
        pending = [log.writers[value]]
        while pending:
            op = pending.pop()
            if op > self.loop.end and log.keys[op] not in own_keys:
                if log.form(op).name not in _SELECTING:
                    return False
                pending += log.sources(op)
        return True

    def captured(self) -> Captured | str:
        """Return the loop's solve, once the pass has ended, or why it could not be captured."""
        retiring = self._retiring_tap
        if retiring and retiring.retires and isinstance(whole := retiring.captured(), Captured):
            return replace(whole, loop_call=self._loop_call(None))
        replayed: Captured | str = STEP_CHANGES
        if self.replay_tap:
            replayed = self.replay_tap.captured()
        elif self._holds_a_solve:
            replayed = "its step holds another solve, and no one callable is all of it"
        for tap in self._choices(isinstance(replayed, Captured)):
            if self._is_a_function(tap, strictly=self._is_pure(replayed)):
                return self._by_callable(tap)
        if replayed == STEP_CHANGES and not self.is_finite:
            return f"{STEP_CHANGES}, and its state is not finite"
        if isinstance(replayed, Captured):
            return replace(replayed, loop_call=self._loop_call(None))
        return replayed

    def _loop_call(self, transition: Any) -> LoopCall | None:
        """Return the call that holds the loop, and that was handed `transition` if anything."""
        log, loop = self._log, self.loop
        if self.owner_call is None or not is_users(log.calls.code(loop.owner)):
            return None
        # A solver function that was handed f is steered at its answer, however it came by that.
        combines = transition is None and feeds_every_round(log, loop, self._needed)
        return LoopCall(*self.owner_call, transition, loop.has_stop_test(log), combines)

    def _fitting(self) -> list[CallTap]:
        """Return the callables whose calls obeyed a law to the end, the likeliest f first.

        That is the outermost module or callable that the solver was handed, or else the innermost
        function, since those around it may add the damping.
        """
        fewest = min(tol.FEWEST_ROUNDS, len(self.loop.rounds))

        def rank(tap: CallTap) -> tuple[bool, int]:
            callee, depth, *_ = tap.candidate
            is_declared = callee in self._passed or callee[1] != 0
            return not is_declared, depth if is_declared else -depth

        taps = self.call_taps.values()
        return sorted((t for t in taps if not t.is_ruled_out and t.calls >= fewest), key=rank)

    def _choices(self, is_replayed: bool) -> list[CallTap]:
        """Return the callables that would stand for the loop better than a replay does."""
        fitting, log, loop = self._fitting(), self._log, self.loop
        damped = [tap for tap in fitting if tap.alpha is not None and self._covers(tap)]
        if is_replayed and any(log.form(op).in_backward for op in loop.rounds[-1]):
            damped = []  # Only a replay can differentiate a gradient taken without a graph.
        is_passed = any(tap.candidate.callee in self._passed for tap in fitting)
        branches = len({tuple(log.keys[op] for op in ops) for ops in loop.rounds[1:]}) > 1
        has_history = not loop.step or sum(loop.step.lags.values()) > 1
        accelerated = []
        for tap in fitting:
            adapts = tap.rejects_trials or (tap.candidate.mixes and has_history)
            is_the_only_way = not is_replayed and (is_passed or branches)
            if tap.alpha is None and (adapts or is_the_only_way) and not self._rests_elsewhere(tap):
                accelerated.append(tap)
        return damped + accelerated

    def _covers(self, tap: CallTap) -> bool:
        """Return whether a callable's arguments hold all of the state, where that is known."""
        assert tap.pairing is not None
        if self.replay_tap is None:
            return True
        carriage, replay = self.replay_tap.carriage, self.replay_tap.replay
        if replay and replay.frozen:
            return False
        slots = replay.slots if replay else [(source, 1) for source in carriage.state]
        elements = sum(carriage.carried[source].geometry.elements for source, _ in slots)
        return sum(shape.numel() for shape in tap.pairing.packing.shapes) >= elements

    def _rests_elsewhere(self, tap: CallTap) -> bool:
        """Return whether the loop comes to rest where this callable has no fixed point.

        From a start at zero, f(z) - c z obeys an accelerated solver's law as well as f does. A
        solver that was handed the callable may simply have stalled, unless it drove it to zero.
        """
        assert tap.trace is not None and tap.trace.last_call is not None
        z, fz = tap.trace.last_call
        if tap.candidate.callee in self._passed:
            return size(fz) < tol.RESTING_SHARE * size(z)
        return size(fz - z) > max(tol.RESTING_STEPS * tap.last_step, tol.RESTING_SHARE * size(z))

    def _is_pure(self, replayed: Captured | str) -> bool:
        """Return whether the loop's step is known to be a function of the state alone."""
        tap = self.replay_tap
        return isinstance(replayed, Captured) and tap is not None and tap.is_pure

    def _is_a_function(self, tap: CallTap, strictly: bool) -> bool:
        """Return whether a callable's first call, on the last state, gives the last result again.

        Unless `strictly`, one that is random or has a memory counts too, for the rules to judge.
        """
        assert tap.trace is not None and tap.trace.last_call is not None
        z, fz = tap.trace.last_call
        after = Bindings(self._recorder.model, tap.function)
        try:
            with torch.no_grad(), own_randomness():
                tap.bindings.restore()
                states, f = generator_states(z.device), tap.transition()
                first, second = f(z).clone(), f(z)
                varies = generator_states(z.device) != states or not same_values(first, second)
        except Exception:  # It may need a cache or a context that the loop has since used up.
            return False
        finally:
            after.restore()
        return (repeats(first, fz) and repeats(second, fz)) or (varies and not strictly)

    def _by_callable(self, tap: CallTap) -> Captured:
        assert tap.trace and tap.trace.last_call and tap.pairing
        z, fz = tap.trace.last_call
        state = fz if tap.alpha in (None, 1) else torch.lerp(z, fz, tap.alpha or 1.0)
        log = self._recording.log
        overwrites = overwrites_of(log, enumerate(tap.last_given), is_read=True)
        overwrites += overwrites_of(log, enumerate(tap.last_made))
        owner = self._log.calls.code(self.loop.owner)
        is_passed = tap.candidate.callee in self._passed
        if is_passed and (answer := self._answer(tap.pairing.packing.unpack(state))):
            state = tap.pairing.packing.pack([tensor for tensor, _ in answer])
            ending = self._log.calls.last_op[self.loop.owner]
            overwrites = overwrites_of(log, enumerate(view for _, view in answer), ending)
        solver = Solver(name="picard", alpha=tap.alpha or 1.0, iterations=tap.steps)
        if tap.alpha is None:
            known = [name for name in ("anderson", "broyden") if name in owner.co_name.lower()]
            name = known[0] if known else "accelerated"
            solver = solver.model_copy(update={"name": name, "accelerated": True})
        name = self._name(tap)
        how = "passed to" if is_passed else "called in a loop in"
        return Captured(
            name=name,
            description=f"{name}, {how} {owner.co_name}",
            f=tap.transition(),
            z0=tap.z0.clone(),
            z=state.clone(),
            packing=tap.pairing.packing,
            solver=solver,
            trace=tap.trace,
            bindings=tap.bindings,
            overwrites=overwrites,
            loop_call=self._loop_call(self._passed.get(tap.candidate.callee)),
            transition=tap.function,
        )

    def _answer(self, last: Sequence[Tensor]) -> list[tuple[Tensor, Any]]:
        """Return what the solver function gave back in the state's shapes, nearest to `last`."""
        free, answer = list(self._returned), []
        for part in last:
            gaps = [size(t - part) if t.shape == part.shape else math.inf for t, _ in free]
            if min(gaps, default=math.inf) == math.inf:
                return []
            answer.append(free.pop(gaps.index(min(gaps))))
        return answer

    def _name(self, tap: CallTap) -> str:
        """Return a module's path, a method's after its module's, or for a lambda what it calls."""
        name_of, function = self._recorder.name_of, tap.function
        if isinstance(function, nn.Module):
            return name_of(function, "model")
        if function.__name__ != "<lambda>":
            host = tap.first_argument if isinstance(tap.first_argument, nn.Module) else None
            return ".".join(filter(None, (name_of(host, ""), function.__name__)))
        if len(tap.candidate.modules) == 1:
            return name_of(tap.candidate.modules[0], "model")
        return name_of(self._log.calls.module_around(self.loop.owner), "model")
