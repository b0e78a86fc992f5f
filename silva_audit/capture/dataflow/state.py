"""Which of the values that a loop carries are its state, and in what shape."""

from dataclasses import dataclass
from typing import NamedTuple

from .geometry import Geometry
from .log import NO_VALUE, Log, draws
from .loops import Loop
from .operators import operator_of
from .step import Link, Port, Source, Step, value_in

_WEIGHTING = frozenset(["add", "sub", "mul", "div", "lerp", "addcmul", "clone"])
"""The operators of a weighted sum."""


class Carried(NamedTuple):
    """The part of a source's value that later rounds read, and how many rounds back they do."""

    geometry: Geometry
    offset: int
    lags: int


@dataclass(frozen=True)
class Carriage:
    """All that a loop hands from round to round."""

    carried: dict[Source, Carried]
    state: list[Source]
    """The floating-point values that follow from the inputs."""
    memory: list[Source]
    """The model's own buffers that the step updates on the side, as running statistics are."""

    # The rest are counters, masks, schedules and noisy readouts. A replay holds them still, and if
    # that changes its results, the loop's step is not fixed.


def carriage_of(log: Log, loop: Loop, step: Step) -> Carriage:
    """Return what a steady loop carries."""
    last, first = loop.rounds[-1], loop.rounds[step.start]
    ports: dict[Source, list[Port]] = {source: [] for source in step.lags}
    for port in step.ports:
        ports[port.link.source].append(port)
    carried = {
        source: Carried(*_part_that_is_read(log, last, step, source), lags)
        for source, lags in step.lags.items()
    }
    inexact = [
        s for s, each in carried.items() if each.geometry.is_inexact and each.geometry.elements
    ]
    largest = max((carried[source].geometry.elements for source in inexact), default=0)

    def is_memory(source: Source) -> bool:
        starts = (log.reads(first[port.position])[port.argument] for port in ports[source])
        was_held = any(read.value != NO_VALUE and read.value in log.held for read in starts)
        return was_held and carried[source].geometry.elements < largest

    memory = [source for source in carried if is_memory(source)]
    readouts = _noisy_readouts(log, last, step)
    others = [source for source in inexact if source not in memory and source not in readouts]
    driven = [source for source in others if log.from_inputs[value_in(log, last, source)]]
    return Carriage(carried, driven or others, memory)


def _noisy_readouts(log: Log, ops: list[int], step: Step) -> set[Source]:
    """Return the weighted sums of a random head, such as a discounted loss, beside a real state.

    No layer is applied to them, and nothing but other such sums depends on them.
    """
    inputs: list[set[Source]] = []  # For each position, the carried values that it depends on.
    is_noisy: list[bool] = []
    transformed: set[Source] = set()
    for op, wiring in zip(ops, step.wiring, strict=True):
        links = [link for link in wiring if isinstance(link, Link)]
        own = [link.source.position for link in links if link.lag == 0]
        inputs.append({link.source for link in links if link.lag}.union(*(inputs[k] for k in own)))
        is_noisy.append(draws(log.form(op)) or any(is_noisy[k] for k in own))
        if log.form(op).name not in _WEIGHTING:
            transformed |= inputs[-1]
    state = set(transformed)
    while feeding := set().union(*(inputs[source.position] for source in state)) - state:
        state |= feeding
    if not state:
        return set()
    return {source for source in step.lags if source not in state and is_noisy[source.position]}


def _part_that_is_read(
    log: Log, ops: list[int], step: Step, source: Source
) -> tuple[Geometry, int]:
    """Return the geometry and offset of the one slice of a value that is read, or else of all."""
    whole = log.geometry(value_in(log, ops, source))
    views = set()
    # What a round changes in place goes on as another value, whose readers count too.
    slots = {(source, lag) for lag in range(1, step.lags[source] + 1)}
    for position, links in enumerate(step.wiring):
        for link in links:
            if isinstance(link, Link) and (link.source, link.lag) in slots:
                views.add((link.geometry, link.offset))
                if operator_of(log.form(ops[position]).func).written:
                    slots.add((Source(position, 0), 0))
    if len(views) == 1:
        number, offset = views.pop()
        view = log.geometries[number]
        if view.elements < whole.elements and not view.overlaps:
            return view, offset
    return whole, 0
