"""Finding what a call of f changes in the model."""

import math
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..runtime.isolation import own_randomness
from ..runtime.snapshot import held_tensors, same_values
from ..runtime.variables import Place, copied_variables, is_same, variables_of
from . import tolerances as tol
from .blame import culprits, module_calls, paths_of, relative_gap
from .lasting import never_settling
from .probe import Probe, repeat_noise
from .rewinding import Rewinder

Values = dict[Place, Tensor]


class Memory(NamedTuple):
    """The tensors of one module that f changes, and by how much that moves f."""

    path: str | None
    names: list[str]
    size: float
    settles: bool
    """Whether they tend to values that do not depend on the state."""


def find_memory(probe: Probe, before: Rewinder, other: Tensor, is_random: bool) -> list[Memory]:
    """Return the modules that remember a call of f, at the probe's state or at `other`.

    Each trial starts from the model's state `before`. `is_random` says that f is known to be.
    `before` must have seen f at both states, or it could not yet tell whether f writes anything.
    """
    root = probe.subject.root

    def after(*states: Tensor) -> Tensor:
        before.restore()
        for z in states:
            with own_randomness(probe.targets.seed):
                fz = before.f(z)
        return fz

    def values() -> Values:
        return {} if before.is_untouched else _values(root)

    before.restore()
    start = values()
    fresh, here = after(probe.z), values()
    after(other)
    there = values()
    size = relative_gap(fresh, after(other, probe.z))
    changed_here = _differing(start, here)
    changed = changed_here | _differing(start, there)
    if changed:
        changed &= _saved_places(root)
    if not is_random:
        # A plain attribute that merely keeps the last activation is no part of the model's state.
        # One that changes when f is called on the same state again is.
        changed |= {p for p in changed_here if not _is_rounding(start[p], here[p])}
    # The solve may have changed a parameter until nothing was left, or do so only now and then.
    suspects = changed if before.is_untouched else changed | _moved_by_the_pass(probe)
    lasting = never_settling(probe, before, suspects) if suspects else set()
    changed |= lasting
    if not changed and not is_random and size > repeat_noise(probe.z):
        return [
            Memory(path, [], size, False)
            for path in _paths_with_hidden_memory(probe, before, other)
        ]
    drifting = _differing(here, there) | lasting
    by_module: dict[str, list[str]] = defaultdict(list)
    for path, name in sorted(changed):
        by_module[path].append(name)
    found = [
        Memory(path, names, size, settles=drifting.isdisjoint((path, name) for name in names))
        for path, names in by_module.items()
    ]
    if not before.is_untouched and not is_random and all(each.settles for each in found):
        found += _slow_counters(probe, before, after)
    return found


def find_running_extremes(probe: Probe, before: Rewinder, other: Tensor) -> list[Memory]:
    """Return the variables that only a much larger state changes, if that then moves f.

    Such a running maximum has seen all the solve's states, so those no longer move it.
    """
    root = probe.subject.root
    if not may_take_a_large_state(probe):
        return []
    with suppress(Exception), own_randomness(probe.targets.seed):  # f may refuse such a state.
        before.restore()
        before.f(tol.LARGER_STATE * other)
        if before.is_untouched:
            return []
        later, there = before.f(probe.z), copied_variables(root)
        before.restore()
        size = relative_gap(before.f(probe.z), later)
        if size > repeat_noise(probe.z):
            here = copied_variables(root)
            moved = [p for p in here.keys() & there.keys() if not is_same(here[p], there[p])]
            return [Memory(path, [name], size, settles=False) for path, name in sorted(moved)]
    return []


def may_take_a_large_state(probe: Probe) -> bool:
    """Return whether to try f far out. An inner solve might never meet its tolerance there."""
    solves = probe.reruns.original.equilibria if probe.reruns else ()
    has_inner_solves = probe.equilibrium.may_hold_a_loop and any(each.nested for each in solves)
    return not has_inner_solves or bool(probe.subject.changed_places())


def _paths_with_hidden_memory(probe: Probe, before: Rewinder, other: Tensor) -> list[str | None]:
    """Return the modules whose results change after a call on `other`, unseen in any tensor."""
    before.restore()
    first = module_calls(probe.subject, lambda: probe.f(probe.z))
    probe.f(other)
    second = module_calls(probe.subject, lambda: probe.f(probe.z))
    return paths_of(probe.subject, list(culprits(first, second).values()))


def _slow_counters(probe: Probe, before: Rewinder, after: Callable[..., Tensor]) -> list[Memory]:
    """Return the single numbers that each call of f moves, and that in the long run move f.

    `after(*states)` rewinds the model, and returns the last of f's results at some states.
    """
    root, readings = probe.subject.root, []
    for calls in (3, 2, 1):
        fz = after(*[probe.z] * calls)
        readings.append(_single_numbers(root))
    before.restore()
    found = []
    for path, name in sorted(set(_single_numbers(root)).intersection(*readings)):
        third, second, first = (each[path, name] for each in readings)
        if second == first or not (third - second) / (second - first) > tol.SETTLED_PACE:
            continue
        before.restore()
        # A limit on the calls, or a table with a row for each, says nothing about f.
        with suppress(Exception), own_randomness(probe.targets.seed):
            value, assign = variables_of(root)[path, name]
            assign(value + tol.DISTANT_CALLS * (third - second))
            if (gap := relative_gap(fz, probe.f(probe.z))) > repeat_noise(probe.z):
                found.append(Memory(path, [name], gap / tol.DISTANT_CALLS, settles=False))
    return found


def _single_numbers(root: nn.Module) -> dict[Place, float]:
    """Return the model's real numbers, and its tensors and arrays of one, as Python's numbers.

    A module's own tensors are left out, since any lasting change of theirs is found anyway.
    """
    own = {(path, name) for path, name, _ in held_tensors(root)}
    numbers = {
        place: value.item() if hasattr(value, "item") else value
        for place, (value, _) in variables_of(root).items()
        if place not in own and math.prod(getattr(value, "shape", ())) == 1
    }
    return {place: each for place, each in numbers.items() if isinstance(each, int | float)}


def _moved_by_the_pass(probe: Probe) -> set[Place]:
    """Return the places of the parameters that no longer have the values that the user gave."""
    moved = {id(parameter) for parameter, _ in probe.subject.moved_parameters()}
    return {(path, name) for path, name, t in held_tensors(probe.subject.root) if id(t) in moved}


def _values(root: nn.Module) -> Values:
    """Return a copy of every dense tensor that the model holds."""
    return {
        (path, name): tensor.detach().clone()
        for path, name, tensor in held_tensors(root)
        if tensor.layout == torch.strided
    }


def _saved_places(root: nn.Module) -> set[Place]:
    """Return the places of the model's buffers and parameters."""
    return {
        (path, name)
        for path, module in root.named_modules()
        for name in dict((*module._buffers.items(), *module._parameters.items()))
    }


def _differing(a: Values, b: Values) -> set[Place]:
    return {place for place in a.keys() & b.keys() if not same_values(a[place], b[place])}


def _is_rounding(a: Tensor, b: Tensor) -> bool:
    """Return whether two values differ only as a GPU's sums do from one call to the next."""
    return not a.is_cpu and a.is_floating_point() and relative_gap(a, b) <= repeat_noise(a)
