"""Solves that the main search cannot see: of two rounds, or with their rounds written out.

Any network repeats some operations, so these count only if their rounds look like a solver's. Each
reads the one before it, and all read the same inputs or apply the same weight matrix.

Two rounds in a loop, or three or more that are written out, are a point if the step has weights and
reads the same input each time, or else if it applies a weight matrix. Three written-out rounds that
read the same input also count if the step has more than two operations. Two written-out rounds
count only if they have weights and read the same input.

Such steps are no point inside another solve's f, or if they only start or continue another solve of
the same map, as the steps that attach a gradient do.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby, pairwise

from . import tolerances as tol
from .calls import is_our_library
from .log import Log
from .look_alikes import MATRIX_PRODUCTS, why_no_solve
from .loops import UNUSED, Finder, Loop
from .operators import OPAQUE
from .repeats import repeats_among
from .rounds import recurrence
from .step import Rounds


def find_short_loops(finder: Finder, known: Sequence[Loop]) -> list[Loop]:
    """Return the short and the written-out loops of a pass, beside the `known` ones.

    Those inside a solve are not sought: they are part of its f, which is audited whole.
    """
    log = finder.log
    solves = [range(loop.start, loop.end + 1) for loop in known if not loop.excuse]
    solves += [range(op, op + 1) for op in range(len(log)) if log.form(op).name == OPAQUE]
    is_free = bytearray([True]) * len(log)
    for solve in solves:
        is_free[solve.start : solve.stop] = bytes(len(solve))
    search = _Search(finder, solves, is_free)
    others = [loop for loop in known if loop.excuse and not loop.nested]
    return list(search.within(range(len(log)), others))


@dataclass(frozen=True)
class _Search:
    finder: Finder
    solves: Sequence[range]
    """The operations of each loop that may be a solve, and of each adapter's solve."""
    is_free: bytearray
    """Whether each operation is outside all of those."""

    def within(self, ops: range, others: Sequence[Loop]) -> Iterator[Loop]:
        """Yield the loops among some operations, around `others` or inside their rounds."""
        taken: set[int] = set()
        for loop in sorted(self._proposed(ops, others), key=lambda each: each.start - each.end):
            if taken.isdisjoint(span := range(loop.start, loop.end + 1)):
                taken.update(span)
                yield loop
        for outer, inner in _outermost(others):
            if outer.start not in taken:
                starts = [each[0] for each in outer.rounds]
                by_round = defaultdict(list)
                for each in inner:
                    by_round[bisect_right(starts, each.start) - 1].append(each)
                for k, bounds in enumerate(pairwise([*starts, outer.end + 1])):
                    for loop in self.within(range(*bounds), by_round[k]):
                        yield replace(loop, repeated=True)

    def _proposed(self, ops: range, others: Sequence[Loop]) -> Iterator[Loop]:
        """Yield the loops among some operations, which may overlap each other."""
        log, needed = self.finder.log, self.finder.needed
        skipped = {op for loop, _ in _outermost(others) for op in range(loop.start, loop.end + 1)}
        for is_free, group in groupby(ops, self.is_free.__getitem__):
            stretch = list(group) if is_free else []
            # Logs and stop tests need not be in every round, so they are searched apart.
            for is_needed in (True, False):
                some = [op for op in stretch if needed[op] == is_needed]
                for bounds in repeats_among(log, some, skipped):
                    rounds = [some[a:b] for a, b in pairwise(bounds)]
                    if not _cuts_through(rounds, others) and (loop := self._judged(rounds)):
                        yield loop

    def _judged(self, rounds: Rounds) -> Loop | None:
        """Return like rounds as a loop, if they may be a solve that is not yet known."""
        finder, log = self.finder, self.finder.log
        keys: dict[int, int] = defaultdict(int)
        keys.update({op: position for ops in rounds for position, op in enumerate(ops, 1)})
        core, unused, _ = recurrence(log, [op for ops in rounds for op in ops], finder.needed, keys)
        cycle = set(core or unused)
        kept = [[op for op in ops if op in cycle] for ops in rounds]
        if not cycle or not self._looks_like_a_solver(kept):
            return None
        loop = finder.with_step(finder.loop_of(kept))
        if loop.step is None and (len(kept) < tol.FEWEST_ROUNDS or self._are_stages(kept)):
            return None
        if is_our_library(log.calls.code(loop.owner)) or self._serves_a_solve(loop):
            return None
        if why_no_solve(log, loop.rounds, loop.step, loop.owner, finder.used_outside(loop)):
            return None
        return loop if core else replace(loop, excuse=UNUSED)

    def _looks_like_a_solver(self, rounds: Rounds) -> bool:
        """Return whether rounds that feed each other do more than any network's layers might."""
        log, last = self.finder.log, rounds[-1]
        is_a_loop = len({log.keys[ops[0]] for ops in rounds}) == 1
        is_short = len(rounds) < tol.FEWEST_ROUNDS
        if (is_a_loop and not is_short) or not log.from_inputs[log.first_value[last[-1]]]:
            return False  # The main search has seen it, or it only transforms a weight.
        shared = _shared_values(log, rounds)
        fixed = {value for value in shared if not log.from_inputs[value]}
        products = [op for op in last if log.form(op).name in MATRIX_PRODUCTS]
        matrices = fixed.intersection(value for op in products for value in log.values_read(op))
        if not any(_is_injected(log, value) for value in shared):
            return any(map(self._is_a_weight, matrices)) and (is_a_loop or not is_short)
        has_weights = bool(matrices) or any(map(self._is_a_weight, fixed))
        return has_weights or (not is_short and len(last) > tol.LONGEST_POLYNOMIAL_STEP)

    def _are_stages(self, rounds: Rounds) -> bool:
        """Return whether every round is also read beyond the next, as a Runge-Kutta stage is."""
        log, needed = self.finder.log, self.finder.needed
        later = (op for op in range(rounds[0][0], len(log)) if needed[op])
        last_reader = {source: op for op in later for source in log.sources(op)}
        return all(
            any(last_reader.get(op, op) > following[-1] for op in ops)
            for ops, following in pairwise(rounds)
        )

    def _is_a_weight(self, value: int) -> bool:
        return value in self._weights

    @cached_property
    def _weights(self) -> set[int]:
        """The parameters, and what is computed from them without the inputs."""
        log = self.finder.log
        weights = {value for value, is_parameter in log.held.items() if is_parameter}
        for value, op in enumerate(log.writers):
            is_derived = 0 <= op < len(log) and not log.from_inputs[value]
            if is_derived and not weights.isdisjoint(log.values_read(op)):
                weights.add(value)
        return weights

    def _serves_a_solve(self, loop: Loop) -> bool:
        """Return whether a loop only starts another solve of its own map, or goes on from one.

        A few such steps are taken to warm a solver up, or to attach a gradient to its answer.
        """
        log, own = self.finder.log, loop.operations()
        shared = _shared_values(log, loop.rounds)
        source = max(
            (op for each in loop.rounds[0] for op in log.sources(each) if op not in own), default=-1
        )
        for solve in self.solves:
            is_after = solve.start <= source and solve.start < loop.start
            if not (is_after or solve.start > loop.end):
                continue
            if not shared <= {value for op in solve for value in log.values_read(op)}:
                continue
            later = (op for op in range(solve.stop, len(log)) if self.finder.needed[op])
            is_used_later = any(not own.isdisjoint(log.sources(op)) for op in later)
            if is_after or (not is_used_later and own.isdisjoint(self.finder.wanted)):
                return True
        return False


def _shared_values(log: Log, rounds: Rounds) -> set[int]:
    """Return the values from before a loop that all of its rounds read alike."""
    reads = [{read for op in ops for read in log.reads(op)} for ops in rounds]
    values = {read.value for read in set.intersection(*reads) if read.value >= 0}
    return {value for value in values if log.writers[value] < rounds[0][0]}


def _is_injected(log: Log, value: int) -> bool:
    """Return whether a value could be the x of z = f(z, x)."""
    dtype = log.geometry(value).dtype
    return bool(log.from_inputs[value]) and (dtype.is_floating_point or dtype.is_complex)


def _outermost(loops: Sequence[Loop]) -> list[tuple[Loop, list[Loop]]]:
    """Return each of some loops that lies in no other, with those that lie in it."""
    nests: list[tuple[Loop, list[Loop]]] = []
    for loop in sorted(loops, key=lambda each: (each.start, -each.end)):
        if nests and loop.start <= nests[-1][0].end:
            nests[-1][1].append(loop)
        else:
            nests.append((loop, []))
    return nests


def _cuts_through(rounds: Rounds, loops: Sequence[Loop]) -> bool:
    """Return whether one of these loops lies in several of the rounds."""
    return any(loop.start < ops[0] <= loop.end for ops in rounds[1:] for loop in loops)
