"""Whether f is a function of the state alone: no randomness, and no memory.

f is called repeatedly in eval mode and in train mode, while its results, buffers and parameters are
watched. There are up to 100 calls for each batch, so rarer randomness can be missed. In train mode
f is tried with gradients off and on, and so is that of any solve that only training runs. A model
that never reads its mode is tried in one mode only.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial, reduce
from typing import Annotated, Any, Literal, NamedTuple

import torch
from torch import Tensor

from ..capture.forward_pass import ForwardPass
from ..capture.modes import noting_mode_reads
from ..report.evidence import Hazard
from ..report.record import UNION, Merge, largest
from . import tolerances as tol
from .around_f import memory_around, noise_around
from .lineup import are_all_safe, pushed_state
from .measurement import Measurement, PointFields, Records, Unmeasurable
from .memory import Memory, find_memory, find_running_extremes
from .probe import Probe, Result
from .randomness import find_randomness
from .rewinding import Rewinder

Mode = Literal["train", "eval"]


def joined_hazards(earlier: list[Hazard], later: list[Hazard]) -> list[Hazard]:
    """Return one hazard for each kind and module, with every mode in which it shows."""
    by_culprit: dict[tuple[str, str | None], Hazard] = {}
    for hazard in earlier + later:
        first = by_culprit.setdefault((hazard.kind, hazard.where), hazard)
        modes, size = sorted({*first.modes, *hazard.modes}), largest(first.size, hazard.size)
        both = first.model_copy(update={"modes": modes, "size": size})
        by_culprit[hazard.kind, hazard.where] = both
    return list(by_culprit.values())


class Hazards(PointFields):
    """The ways in which f is not a function of the state alone; none for a safe one."""

    hazards: Annotated[list[Hazard], Merge(joined_hazards)]


class TrainHazards(Hazards):
    """The hazards in train mode, and how each further solve that was tried there was found."""

    training_solves: Annotated[list[str], UNION] = []
    untried_loops: Annotated[list[str], UNION] = []


def measure_hazards(probe: Probe, records: Records) -> Hazards:
    """Return the hazards of f in eval mode."""
    return Hazards(hazards=probe.shared(_eval_trials).hazards)


def measure_train_hazards(probe: Probe, records: Records) -> TrainHazards:
    """Return the hazards that take further passes to find, which are mostly those of training."""
    reruns, origins = probe.require_reruns(), []
    is_safe = is_safe_in_any_mode(probe)
    hazards = _around_f(probe, probe, reruns.original, "eval", probe.shared(_eval_trials).hazards)
    if is_safe:
        return TrainHazards(hazards=hazards)
    twin = in_train_mode(probe)
    in_training = _train_trials(twin)
    in_training += _around_f(probe, twin, reruns.in_train_mode, "train", in_training)
    hazards = joined_hazards(hazards, in_training)
    if not _fails(hazards):
        hazards = joined_hazards(hazards, _with_other_tosses(probe))
    for further in only_in_training(probe):
        origins.append(further.equilibrium.origin)
        found = [each.model_copy(update={"solve": origins[-1]}) for each in _train_trials(further)]
        hazards = joined_hazards(hazards, found)
    untried = reruns.untried_loops if _is_first(probe) else []
    return TrainHazards(
        hazards=hazards,
        training_solves=list(dict.fromkeys(origins)),
        untried_loops=list(dict.fromkeys(filter(None, untried))),
    )


def _fails(hazards: list[Hazard]) -> bool:
    return any(each.is_a_fault for each in hazards)


def _with_other_tosses(probe: Probe) -> list[Hazard]:
    """Return the hazards of a solve in training, where the model's coins fall otherwise."""
    reruns, place = probe.require_reruns(), probe.equilibrium.place
    hazards: list[Hazard] = []
    for other in reruns.with_other_tosses:
        if solve := other.counterpart(probe.equilibrium, reruns.original):
            solve.bindings.restore()
            twin = probe.of(solve)
            hazards = joined_hazards(hazards, _train_trials(twin))
            if _fails(hazards):
                return hazards
            if noise := _noise_around(probe, twin, other):
                return hazards + noise
    loops = (loop for other in reruns.with_other_tosses for loop in other.loops)
    if any(loop.place == place and loop.has_a_changing_step for loop in loops):
        raise Unmeasurable(
            "in train mode a coin changes this loop's step from round to round; "
            "name its transition with silva_audit.mark(f, z0, z)"
        )
    return hazards


def _noise_around(probe: Probe, twin: Probe, of_pass: ForwardPass) -> list[Hazard]:
    """Return the hazard of a loop's own draws in training, if they keep it from its fixed point."""
    if residual := noise_around(twin, of_pass):
        return [_hazard(probe, None, "train", kind="random", size=residual, outside_f=True)]
    return []


def _around_f(
    probe: Probe, twin: Probe, of_pass: ForwardPass, mode: Mode, known: list[Hazard]
) -> list[Hazard]:
    """Return the hazards of the loop that ran `twin` in a pass, beyond those `known` of its f."""
    if _fails(known):
        return []
    # In eval mode such noise leaves a residual, which is judged itself.
    hazards = _noise_around(probe, twin, of_pass) if mode == "train" else []
    settling = {each.where or "" for each in known}
    places = memory_around(probe, twin.equilibrium, of_pass, settling)
    for path in dict.fromkeys(path for path, _ in places):
        names = [name for owner, name in places if owner == path]
        hazards.append(_hazard(probe, path, mode, kind="stateful", changed=names, outside_f=True))
    return hazards


def _line_up(probe: Probe) -> None:
    """Try the points of a long chain together, once the last of them has come."""
    original = probe.require_reruns().original
    lineup = original.shared.setdefault(_line_up, [])
    lineup.append(probe)
    if len(lineup) < len(original.equilibria):
        return
    del original.shared[_line_up]
    with noting_mode_reads(probe.subject) as reads:
        are_safe = len(lineup) > tol.SHORT_CHAIN and are_all_safe(lineup)
    for each in lineup if are_safe else ():
        original.shared[_Trials, each.equilibrium.key] = _Trials([], not reads.happened)


HAZARDS = Measurement("hazards", measure_hazards, always=True, prepare=_line_up)
TRAIN_HAZARDS = Measurement("train_hazards", measure_train_hazards, runs_model=True)


def is_safe_in_any_mode(probe: Probe) -> bool:
    """Return whether f has no hazard in eval mode, and is known to be the same in train mode."""
    if not probe.require_reruns().original.transitions_ignore_mode:
        return False
    trials = probe.shared(_eval_trials)
    return trials.ignore_mode and not trials.hazards


def in_train_mode(probe: Probe) -> Probe:
    """Return the probe of the same solve as a pass in train mode runs it."""
    reruns = probe.require_reruns()
    return probe.of(reruns.in_training(probe.equilibrium, reruns.in_train_mode))


def only_in_training(probe: Probe) -> Iterator[Probe]:
    """Yield a probe of each solve that only training runs, ready for use.

    Such a solve is no point of the report, so the first point alone answers for it.
    """
    for solve in probe.require_reruns().only_in_training if _is_first(probe) else ():
        solve.bindings.restore()
        yield probe.of(solve)


def _is_first(probe: Probe) -> bool:
    return probe.equilibrium is probe.require_reruns().original.equilibria[0]


def in_both_grad_modes(probe: Probe, work: Callable[[Probe], Result]) -> list[Result]:
    """Return what `work` finds with gradients off and on. A solver in training may do either."""

    def with_gradients(z: Tensor) -> Tensor:
        with torch.enable_grad():
            return probe.f(z.detach().requires_grad_().clone()).detach()

    results = [work(probe)]
    probe.equilibrium.bindings.restore()
    with suppress(RuntimeError):  # If autograd refuses this f, training cannot call it so either.
        results.append(work(probe.at(probe.returned, with_gradients)))
    return results


def _train_trials(probe: Probe) -> list[Hazard]:
    return reduce(joined_hazards, in_both_grad_modes(probe, partial(_find_hazards, mode="train")))


class _Trials(NamedTuple):
    """The hazards that calls of f showed, and whether those calls are known to ignore the mode."""

    hazards: list[Hazard]
    ignore_mode: bool


def _eval_trials(probe: Probe) -> _Trials:
    """Return the trials of f in eval mode. They may reach a rare branch that the solve did not."""
    if probe.reruns is None:
        return _Trials(_find_hazards(probe, "eval"), ignore_mode=False)
    trials: _Trials | None = probe.reruns.original.shared.pop(
        (_Trials, probe.equilibrium.key), None
    )
    if trials is not None:
        return trials
    with noting_mode_reads(probe.subject) as reads:
        hazards = _find_hazards(probe, "eval")
    return _Trials(hazards, ignore_mode=not reads.happened)


def _find_hazards(probe: Probe, mode: Mode) -> list[Hazard]:
    """Return the randomness and the memory of f, in the mode that the model is in."""
    before = Rewinder(probe)
    other = pushed_state(probe)
    hazards = _hazards_in_trials(probe, mode, before, other)
    if before.has_missed_a_write():
        hazards = _hazards_in_trials(probe, mode, before, other) or hazards
    if not hazards:
        extremes = find_running_extremes(probe, before, other)
        hazards = [_hazard_of(probe, memory, mode) for memory in extremes]
    before.restore()
    return hazards


def _hazards_in_trials(probe: Probe, mode: Mode, before: Rewinder, other: Tensor) -> list[Hazard]:
    """Return the hazards that calls of f show, at the probe's state and at `other`."""
    size, paths = find_randomness(probe, before, other)
    hazards = [_hazard(probe, path, mode, kind="random", size=size) for path in paths]
    memories = find_memory(probe, before, other, is_random=bool(paths))
    return hazards + [_hazard_of(probe, memory, mode) for memory in memories]


def _hazard_of(probe: Probe, memory: Memory, mode: Mode) -> Hazard:
    kind = "settling" if memory.settles else "stateful"
    return _hazard(probe, memory.path, mode, kind=kind, changed=memory.names, size=memory.size)


def _hazard(probe: Probe, path: str | None, mode: Mode, **fields: Any) -> Hazard:
    """Return a hazard of the module at `path`, or for `None` of the module that solves."""
    if path is None:
        return Hazard(modes=[mode], where=probe.equilibrium.path or None, module=None, **fields)
    module = dict(probe.subject.root.named_modules())[path]
    where = probe.subject.paths[id(module)] or None
    return Hazard(modes=[mode], where=where, module=type(module).__name__, **fields)
