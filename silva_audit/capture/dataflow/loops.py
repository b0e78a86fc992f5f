"""Every loop of a recorded pass, and which of them may be solves.

A loop of three or more rounds that each apply the same step is a solve. Its state is every
floating-point tensor that one round hands to later ones, velocities and earlier iterates included.
A logged cost, a running sum, a counter, a stop test and a prefill cache are no part of the state.
Nor is a weighted sum of readouts with dropout. Harder cases are read as follows:

- If no tensor of a damped round is f(z), as in `(z + a + b) / 2`, the whole step is f.
- A module or function whose result, damped or not, is its next argument is taken as f, and names
  the point. A `detach` or `no_grad` inside it fails `wrong-jacobian`. Elsewhere in the loop those
  are ignored.
- Under Anderson's method, Broyden's or a line search, f is the callable and the state is what the
  solver returns. Three calls are enough for a solver that is handed f.
- If the loop stops updating finished samples, f is the step of its first two rounds.
- After other first rounds, such as a warm-up, f is the later step if at least half of the rounds
  take it.
- An inner loop that goes on from where it was is part of the outer step, and two outer rounds are
  then enough. One that starts afresh is a point of its own, in its run of the last round.
- Of a loop's many runs, as inside an RNN, the one that is furthest off is the point, and one whose
  radius may reach `max-radius` is a second. If all have converged, the least stable is the point.
- An exception while the state diverges gives a failed audit, with the curve up to then.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, reduce
from itertools import pairwise

from . import tolerances as tol
from .calls import is_our_library, is_users
from .log import OUTSIDE, Log
from .look_alikes import READS_A_SEQUENCE, carried_reads, why_no_solve
from .operators import LIFT
from .rounds import Ops, cut_into_rounds, joined, next_round, passes_on, recurrence, repeating_spans
from .step import Step, steady_step

UNUSED = "the outputs do not depend on it"


@dataclass(frozen=True, eq=False)
class Loop:
    """One run of a loop. Its rounds hold only the operations that its state depends on."""

    rounds: list[list[int]]
    owner: int
    """The call in which it loops."""
    step: Step | None = None
    """The one map that its rounds apply, if they do."""
    excuse: str | None = None
    """Why it is not a point, or `None` if it may be a solve."""
    last: int = -1
    """The last round that the outputs depend on."""
    nested: bool = False
    """Whether it runs inside a round of a loop that may be a solve."""
    repeated: bool = False
    """Whether it runs inside a loop of three or more rounds, so that its runs are listed as one."""

    @property
    def start(self) -> int:
        """Its first operation."""
        return self.rounds[0][0]

    @property
    def end(self) -> int:
        """Its last operation."""
        return self.rounds[-1][-1]

    def operations(self) -> set[int]:
        """Return the operations of all its rounds."""
        return {op for ops in self.rounds for op in ops}

    def stretches(self, log: Log) -> list[range]:
        """Return all the operations of each round, with the readouts and sums after its step."""
        keys, stop = set(log.keys[self.start : self.end + 1]), self.end + 1
        while stop < len(log) and log.keys[stop] in keys:
            stop += 1
        return [range(*ends) for ends in pairwise([*(ops[0] for ops in self.rounds), stop])]

    def has_stop_test(self, log: Log) -> bool:
        """Return whether Python reads what the last two rounds compute, within the loop."""
        first, stop = self.rounds[-2][0], self.stretches(log)[-1].stop
        readings = [*log.last_seen.items(), *(read[:2] for read in log.float_reads())]
        return any(first <= log.writers[value] < moment <= stop for value, moment in readings)

    def last_stretch(self) -> range:
        """Return all the operations of the last round that the outputs depend on."""
        start = self.rounds[self.last - 1][-1] + 1 if self.last > 0 else self.start
        return range(start, self.rounds[self.last][-1] + 1)


def find_loops(finder: "Finder") -> list[Loop]:
    """Return the loops of a pass that come round to the same code, outer ones first."""
    loops = list(finder.within(range(len(finder.log))))
    outer = [k for k, loop in enumerate(loops) if not loop.excuse and not loop.nested]
    for k, later in pairwise(outer):
        if finder.is_warm_up(loops[k], loops[later]):
            loops[k] = replace(loops[k], excuse="it is a warm-up, which only starts the next loop")
    return loops


@dataclass(frozen=True)
class Finder:
    """Finds the loops of a pass. `needed` marks the operations that its outputs depend on."""

    log: Log
    needed: bytearray
    wanted: set[int]
    """The operations that make the outputs themselves."""

    def within(self, ops: range) -> Iterator[Loop]:
        """Yield the loops among some operations, each before those inside it."""
        outermost = list(self._outermost(ops))
        k = 0
        while k < len(outermost):
            loop = outermost[k]
            if not loop.excuse:
                following = outermost[k + 1] if k + 1 < len(outermost) else None
                loop = self._with_later_rounds(self._with_outer_loop(loop, following), ops)
            yield from self._judged(loop)
            while k < len(outermost) and outermost[k].start <= loop.end:
                k += 1

    def is_warm_up(self, loop: Loop, later: Loop) -> bool:
        """Return whether a loop gives only the start of a longer one in the same call."""
        log = self.log
        if loop.owner != later.owner or len(loop.rounds) >= len(later.rounds) or not later.step:
            return False
        own = loop.operations()
        readers = {op for op in self._needed_beside(loop) if not own.isdisjoint(log.sources(op))}
        ports = {port.position for port in later.step.ports}
        starts = {op for position, op in enumerate(later.rounds[0]) if position in ports}
        return bool(readers) and readers <= starts and own.isdisjoint(self.wanted)

    def _outermost(self, ops: range) -> Iterator[Loop]:
        """Yield the outermost loops among some operations, with their rounds and nothing else."""
        log = self.log
        for span in repeating_spans(log, ops):
            core, unused, sums = recurrence(log, span, self.needed, log.keys)
            parts = list(repeating_spans(log, core))
            for part in parts:
                if len(parts) > 1:  # Separate loops, which only something around them joined.
                    yield from self._outermost(range(part[0], part[-1] + 1))
                else:
                    yield self.loop_of(self._complete(cut_into_rounds(log, part)))
            if unused and not core:
                yield replace(self.loop_of(cut_into_rounds(log, unused)), excuse=UNUSED)
            elif sums and not core:
                excuse = "it only keeps a running sum or a log"
                yield replace(self.loop_of(cut_into_rounds(log, sums)), excuse=excuse)

    def loop_of(self, rounds: list[list[int]]) -> Loop:
        """Return some rounds as a loop in the innermost call that holds them all."""
        calls, call_of = self.log.calls, self.log.call_of
        ends = (rounds[0][0], rounds[0][-1], rounds[-1][0], rounds[-1][-1])
        return Loop(rounds, reduce(calls.common, (call_of[op] for op in ends)))

    def _complete(self, rounds: list[list[int]]) -> list[list[int]]:
        """Return the rounds without a last one that was broken off."""
        if len(rounds) > tol.FEWEST_ROUNDS and len(rounds[-1]) < len(rounds[-2]) == len(rounds[-3]):
            return rounds[:-1]
        return rounds

    def _with_later_rounds(self, loop: Loop, ops: range) -> Loop:
        """Return a loop with the rounds that are written out after it."""
        rounds = loop.rounds
        while later := next_round(self.log, rounds[-1], range(rounds[-1][-1] + 1, ops.stop)):
            step = steady_step(self.log, [*rounds[-tol.LONGEST_LAG - 1 :], later])
            if step is None or not step.ports:
                break
            rounds = [*rounds, later]
        return replace(loop, rounds=rounds)

    def _with_outer_loop(self, loop: Loop, following: Loop | None) -> Loop:
        """Return two runs of one inner loop as the two rounds of an outer one, if they are.

        A recursion is often written as some rounds without a gradient, and then one with.
        """
        log = self.log
        if following is None or following.excuse or not self._continues(following):
            return loop
        first = [op for op in ancestors_of(log, following, loop.start) if op < following.start]
        second = next_round(log, first, range(following.start, len(log))) if first else None
        if second is None or len(first) <= sum(map(len, loop.rounds)):
            return loop
        return self.loop_of([first, second])

    def _judged(self, loop: Loop) -> Iterator[Loop]:
        """Yield a loop with its step or its excuse, unless it is too short, then those in it."""
        log, count = self.log, len(loop.rounds)
        carries = count > 1 and bool(carried_reads(log, loop.rounds[-1], loop.start))
        ours = is_our_library(log.calls.code(loop.owner))
        if loop.excuse or not carries or ours:
            if carries and not ours and count >= tol.FEWEST_ROUNDS:
                yield loop
            elif loop.excuse in (None, UNUSED):
                yield from self._in_every_round(loop)
            return
        loop = self.with_step(loop)
        excuse = why_no_solve(log, loop.rounds, loop.step, loop.owner, self.used_outside(loop))
        inner = [] if excuse or count < 2 else self._in_last_round(loop)
        is_recursion = loop.step is not None and any(map(self._continues, inner))
        if not loop.step and excuse != READS_A_SEQUENCE and _is_one_operator(log, loop):
            return
        if count < tol.FEWEST_ROUNDS and not is_recursion:
            yield from self._in_every_round(loop)
        elif excuse:
            yield replace(loop, excuse=excuse)
            yield from self._in_every_round(loop)
        else:
            yield loop
            for each in inner:
                if not each.excuse and self._continues(each):
                    each = replace(each, excuse="it goes on from where it was, in the outer step")
                yield replace(each, nested=True, repeated=True)

    def with_step(self, loop: Loop) -> Loop:
        """Return a loop with the step that it settles on, if any, and its last needed round."""
        for period in range(1, tol.LONGEST_PERIOD + 1):
            count = len(loop.rounds) // period
            if period > 1 and count < tol.FEWEST_ROUNDS:
                break
            rounds = joined(loop.rounds[: count * period], range(0, count * period, period))
            step = steady_step(self.log, rounds)
            if step and step.ports and self._is_settled(rounds, step):
                loop = replace(loop, rounds=rounds, step=step)
                break
        needed = [k for k, ops in enumerate(loop.rounds) if any(self.needed[op] for op in ops)]
        return replace(loop, last=max(needed, default=len(loop.rounds) - 1))

    def _is_settled(self, rounds: Sequence[Ops], step: Step) -> bool:
        """Return whether a step stands for its loop, whatever the rounds before it did."""
        log = self.log
        if len(rounds) - step.start < tol.STEADY_SHARE * len(rounds):
            return False
        if step.start < 2:
            return True
        before, after = rounds[step.start - 1], rounds[step.start]
        if [log.keys[op] for op in before] != [log.keys[op] for op in after]:
            return True
        # The same code ran with other numbers. If those follow from the state, they stop changing
        # as it converges. The step then looks fixed, and yet its Jacobian would lack that path.
        escapes = bisect_right(log.escapes, rounds[-1][-1]) - bisect_left(log.escapes, rounds[1][0])
        forms = [log.forms[op] for op in after]
        came_and_went = any(
            [log.forms[op] for op in ops] == forms for ops in rounds[: step.start - 1]
        )
        return not (escapes or came_and_went or any(log.form(op).name == LIFT for op in after))

    def _in_last_round(self, loop: Loop) -> list[Loop]:
        stretch = loop.last_stretch()
        return list(self.within(stretch)) if len(stretch) < loop.end + 1 - loop.start else []

    def _in_every_round(self, loop: Loop) -> Iterator[Loop]:
        if len(loop.rounds) < 2:
            return
        starts = [ops[0] for ops in loop.rounds]
        for start, stop in zip(starts, [*starts[1:], loop.end + 1], strict=True):
            for inner in self.within(range(start, stop)):
                repeated = inner.repeated or len(loop.rounds) >= tol.FEWEST_ROUNDS
                yield replace(inner, repeated=repeated)

    def _continues(self, loop: Loop) -> bool:
        """Return whether a loop starts from what an earlier run of its own step left."""
        log = self.log
        step = loop.step or steady_step(log, loop.rounds)
        if step is None or len(loop.rounds[0]) != len(loop.rounds[-1]):
            return False
        last = loop.rounds[-1]
        own_forms = {log.forms[last[source.position]] for source in step.lags}
        own_weights = {v for op in last for v in log.values_read(op) if log.held.get(v)}
        reads = (log.reads(loop.rounds[0][port.position])[port.argument] for port in step.ports)
        pending = [log.writers[read.value] for read in reads]
        seen = set()
        while pending:
            op = pending.pop()
            if op == OUTSIDE or op in seen or op >= loop.start:
                continue
            seen.add(op)
            if log.forms[op] in own_forms and _is_made_with(log, op, own_weights, len(last)):
                return True
            if passes_on(log, op):
                pending += log.sources(op)
        return False

    def _needed_beside(self, loop: Loop) -> list[int]:
        """Return the operations from a loop's start on that the outputs need, without its own."""
        own = loop.operations()
        return [op for op in range(loop.start, len(self.log)) if self.needed[op] and op not in own]

    def used_outside(self, loop: Loop) -> Callable[[int], bool]:
        """Return a test of whether the outputs read a round's results from outside the loop."""
        log = self.log

        @cache
        def sources_of_others() -> set[int]:
            return {source for op in self._needed_beside(loop) for source in log.sources(op)}

        return lambda k: not sources_of_others().isdisjoint(loop.rounds[k])


def _is_one_operator(log: Log, loop: Loop) -> bool:
    """Return whether a loop's rounds are parts of one operator that a layer of torch's calls.

    An LSTM cell writes its gates one after another into the same tensor, and a backward pass adds
    up a tensor's gradients in the same way.
    """
    code = log.calls.code(loop.owner)
    is_one_site = len({log.site(op) for ops in loop.rounds for op in ops}) == 1
    is_backward = all(log.form(op).in_backward for op in loop.operations())
    return is_one_site and (is_backward or (not is_users(code) and code.co_name == "forward"))


def ancestors_of(log: Log, loop: Loop, since: int) -> list[int]:
    """Return the operations from `since` on that a loop's rounds depend on, in order."""
    ancestors = loop.operations()
    for op in range(loop.end, since - 1, -1):
        if op in ancestors:
            ancestors.update(source for source in log.sources(op) if source >= since)
    return sorted(ancestors)


def _is_made_with(log: Log, op: int, weights: set[int], reach: int) -> bool:
    """Return whether the `reach` nearest ancestors of an operation read all of these weights."""
    pending, seen, missing = [op], {op}, set(weights)
    for _ in range(reach):
        if not pending:
            break
        pending.sort()
        latest = pending.pop()
        missing.difference_update(log.values_read(latest))
        new = set(log.sources(latest)) - seen
        seen |= new
        pending += new
    return not missing
