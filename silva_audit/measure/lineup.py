"""The trials for hazards at many points, with the whole model compared three times in all.

By itself, each point compares the whole model after its first call of f at each of two states, and
after its last call. That grows with the square of the points. Here every point makes its calls
before the model is compared. At any sign of a hazard, each point is tried by itself.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from torch import Tensor

from . import tolerances as tol
from .memory import find_memory, may_take_a_large_state
from .probe import Probe
from .randomness import find_randomness
from .rewinding import Rewinder


def pushed_state(probe: Probe) -> Tensor:
    """Return the second state at which f is tried, since dropout of a zero state is zero."""
    return probe.z + probe.entry * probe.noise()


def are_all_safe(probes: Sequence[Probe]) -> bool:
    """Return whether it is certain that no f among these is random or changes the model."""
    subject, first = probes[0].subject, probes[0].equilibrium.bindings
    if any(each.equilibrium.bindings.model is not first.model for each in probes):
        return False
    if _share_a_module(probes):  # They might undo each other's writes.
        return False
    first.restore()
    if not _is_as_solved(probes[0]):
        return False
    try:
        return _pass_the_trials(probes)
    finally:
        subject.reset(train=False)
        first.restore()


def _is_as_solved(probe: Probe) -> bool:
    return probe.subject.has_its_parameters() and probe.equilibrium.bindings.model.is_unchanged()


def _pass_the_trials(probes: Sequence[Probe]) -> bool:
    for probe in _in_turn(probes):
        probe.f(probe.z)
    if not _is_as_solved(probes[0]):
        return False
    others = [pushed_state(probe) for probe in probes]
    for probe, other in zip(_in_turn(probes), others, strict=True):
        probe.f(other)
        if may_take_a_large_state(probe):
            with suppress(Exception):  # f may refuse such a state.
                probe.f(tol.LARGER_STATE * other)
    if not _is_as_solved(probes[0]):
        return False
    for probe, other in zip(_in_turn(probes), others, strict=True):
        # This calls f at its state once more. A memory outside the model shows only between a
        # call that follows that one and a call that follows `other`.
        before = _Unwatched(probe)
        _, random_paths = find_randomness(probe, before, other)
        if random_paths or find_memory(probe, before, other, is_random=False):
            return False
    return _is_as_solved(probes[0])


class _Unwatched(Rewinder):
    """Takes it for granted that f changes nothing, which `are_all_safe` sees to."""

    def _is_as_solved(self) -> bool:
        return True


def _in_turn(probes: Sequence[Probe]) -> Iterator[Probe]:
    """Yield each probe with its f ready to be called, and whatever f has written left in place."""
    for probe in probes:
        probe.equilibrium.bindings.rebind_variables()
        yield probe


def _share_a_module(probes: Sequence[Probe]) -> bool:
    """Return whether the transitions of two points refer to the same module."""
    seen: set[int] = set()
    for probe in probes:
        modules = probe.equilibrium.bindings.modules
        own = {id(inner) for module in modules for inner in module.modules()}
        if not seen.isdisjoint(own):
            return True
        seen |= own
    return False
