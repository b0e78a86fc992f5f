"""Ending a loop early, whatever its step: what follows it is given an earlier round's values."""

from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from .log import NO_VALUE, OUTSIDE, Log
from .loops import Loop
from .steering import Overwrite, Spot, Steerer, spot_of

_COLLECTING = ("clone", "copy", "_to_copy", "stack", "cat")


@dataclass(frozen=True)
class EarlyEnds:
    """How to steer a pass so that its outputs are those of a loop that ended early."""

    overwrites: Sequence[Overwrite]
    """What the code after the loop reads of its last round."""
    spots: Mapping[int, Sequence[Spot]]
    """Where an earlier round makes the same, by the number of rounds up to and including it."""
    depth: int
    """The number of rounds that the outputs depend on."""

    @property
    def depths(self) -> list[int]:
        """The numbers of rounds after which the loop can be ended, its own among them."""
        return [*self.spots, self.depth]

    def steerer(self, rounds: int) -> Steerer:
        """Return what steers a pass to the outputs after one of the `depths`."""
        if rounds == self.depth:
            return Steerer((), ())
        return Steerer(self.overwrites, self.spots[rounds])


def early_ends_of(
    log: Log, loop: Loop, needed: bytearray, outputs: Sequence[int]
) -> EarlyEnds | None:
    """Return how to end a loop early, or `None` if that cannot be done from outside it.

    `outputs` are the values that the model returns, and `needed` marks what they depend on.
    """
    stretches = loop.stretches(log)[: loop.last + 1]
    last = stretches[-1]
    after = [op for op in range(last.stop, len(log)) if needed[op]]
    read_later = {*outputs, *(value for op in after for value in log.values_read(op))}
    exits = sorted(value for value in read_later if log.writers[value] in last)
    if not exits or _are_combined(log, range(loop.start, last.start), after):
        return None
    targets = _spots(log, exits)
    if targets is None:
        return None
    spots = {}
    for rounds, stretch in enumerate(stretches[:-1], 1):
        twins = _twins(log, exits, last, stretch)
        if twins and (sources := _spots(log, twins)):
            spots[rounds] = sources
    # The loop's own stop test must not see the change, so it is made as the last round ends.
    moment = log.ticks[last[-1]]
    overwrites = [Overwrite(spot, part, moment) for part, spot in enumerate(targets)]
    return EarlyEnds(overwrites, spots, len(stretches)) if spots else None


def feeds_every_round(log: Log, loop: Loop, needed: bytearray) -> bool:
    """Return whether the outputs add up or combine several rounds, outside the loop's state."""
    last, own = loop.stretches(log)[loop.last], loop.operations()
    earlier = range(loop.start, last.start)
    for op in last:
        if needed[op] and op not in own and log.form(op).name == "add":
            sums = [each for each in log.sources(op) if log.keys[each] == log.keys[op]]
            if any(each in earlier for each in sums):
                return True
    after = (op for op in range(last.stop, len(log)) if needed[op])
    # A residual or an extrapolation reads the last few rounds, which is no sum over all.
    return _are_combined(log, range(loop.start, loop.rounds[loop.last // 2][0]), after)


def _are_combined(log: Log, earlier: range, after: Iterable[int]) -> bool:
    """Return whether later code computes with what `earlier` operations made, beyond collecting it.

    A mean over the rounds would still count those that a shorter loop never runs.
    """
    collections: set[int] = set()
    last_reader = max((log.last_readers[op] for op in earlier), default=-1)
    for op in after:
        if op > last_reader:
            break
        for read in log.reads(op):
            is_whole = read.value in collections and _reads_all(log, read.value, read.geometry)
            if is_whole or (read.value != NO_VALUE and log.writers[read.value] in earlier):
                if log.form(op).name not in _COLLECTING:
                    return True
                collections.add(log.first_value[op])
                last_reader = max(last_reader, log.last_readers[op])
    return False


def _reads_all(log: Log, value: int, geometry: int) -> bool:
    return log.geometries[geometry].elements > log.geometry(value).elements / 2


def _twins(log: Log, values: Sequence[int], last: range, stretch: range) -> list[int] | None:
    """Return the values that another round makes at the places where the `last` makes these."""
    twins = []
    for value in values:
        op = log.writers[value]
        own = [each for each in last if log.keys[each] == log.keys[op]]
        others = [each for each in stretch if log.keys[each] == log.keys[op]]
        from_the_end = len(own) - bisect_right(own, op) + 1
        if len(others) < from_the_end:
            return None
        twin = log.first_value[others[-from_the_end]] + value - log.first_value[op]
        if log.writers[twin] == OUTSIDE or log.geometry(twin).shape != log.geometry(value).shape:
            return None
        twins.append(twin)
    return twins


def _spots(log: Log, values: Sequence[int]) -> list[Spot] | None:
    """Return where each of some whole values is made, if that is known of all."""
    spots = [spot for value in values if (spot := spot_of(log, (value, log.geometry(value), 0)))]
    return spots if len(spots) == len(values) else None
