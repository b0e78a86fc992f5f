"""What a steered pass need not compute: the rounds whose results it is about to overwrite.

Until its first overwrite, a steered pass is the recorded one over again. So the log says which of
those operations anything later reads, and what the loop's stop test was told.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence

from .blanks import only_computes
from .log import OUTSIDE, Log
from .operators import INSERTION
from .steering import Overwrite, Spared


def spared_by(log: Log, outputs: Sequence[int], overwrites: Sequence[Overwrite]) -> Spared | None:
    """Return what some overwrites spare a pass that returned the values `outputs`, if anything."""
    if not overwrites:
        return None
    last_tick = _last_spared_tick(log, overwrites)
    first_op = bisect_right(log.ticks, last_tick)
    replaced = dict(_whole_values(log, overwrites))
    is_needed = bytearray(len(log))

    def need(value: int, tick: float) -> None:
        if log.writers[value] != OUTSIDE and tick <= replaced.get(value, math.inf):
            is_needed[log.writers[value]] = True

    for value in (*outputs, *log.survivors):
        need(value, math.inf)
    for value in log.converted:
        need(value, 0)
    operations, answers = {}, {}
    for tick, (number, values) in log.answers.items():
        if tick <= last_tick:
            answers[tick] = number
        else:
            for value in values:
                need(value, tick)
    for op in reversed(range(len(log))):
        func = log.form(op).func
        if is_needed[op] or op >= first_op or not (func == INSERTION or only_computes(func)):
            for value in log.values_read(op):
                need(value, log.ticks[op])
        elif func != INSERTION:
            operations[log.ticks[op]] = func, log.site(op)
    return Spared(operations, answers) if operations else None


def _last_spared_tick(log: Log, overwrites: Sequence[Overwrite]) -> int:
    """Return the tick after which a pass computes with the state that it is given.

    If the last round is handed that state, the stop test before that round is still spared.
    """
    handed = [each.moment for each in overwrites if each.is_read]
    if not handed:
        return min(each.moment for each in overwrites)
    made = _whole_values(log, [each for each in overwrites if not each.is_read])
    steps = log.needed_for(value for value, _ in made)
    last_round = steps.find(True, bisect_right(log.ticks, max(handed)))
    return max(handed) if last_round < 0 else log.ticks[last_round] - 1


def _whole_values(log: Log, overwrites: Sequence[Overwrite]) -> Iterator[tuple[int, int]]:
    """Yield each value that is overwritten whole, and the tick after which it is."""
    for spot, _, moment, _ in overwrites:
        op = bisect_left(log.ticks, spot.tick)
        value = log.first_value[op] + spot.result
        is_whole = spot.offset == log.value_offset[value] and spot.geometry.covers(
            log.geometry(value)
        )
        if log.form(op).func == spot.func and is_whole:
            yield value, moment
