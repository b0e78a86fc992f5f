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

from ..capture.modes import noting_mode_reads
from ..report.evidence import Hazard
from ..report.record import UNION, Merge, largest
from . import tolerances as tol
from .lineup import are_all_safe, pushed_state
from .measurement import Measurement, PointFields, Records
from .memory import find_memory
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
    """Return the hazards of f in train mode, and those of the solves `only_in_training`."""
    if is_safe_in_any_mode(probe):
        return TrainHazards(hazards=[])
    hazards, origins = _train_trials(in_train_mode(probe)), []
    for further in only_in_training(probe):
        origins.append(further.equilibrium.origin)
        found = [each.model_copy(update={"solve": origins[-1]}) for each in _train_trials(further)]
        hazards = joined_hazards(hazards, found)
    untried = probe.require_reruns().untried_loops if _is_first(probe) else []
    return TrainHazards(
        hazards=hazards,
        training_solves=list(dict.fromkeys(origins)),
        untried_loops=list(dict.fromkeys(filter(None, untried))),
    )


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
    before.restore()
    return hazards


def _hazards_in_trials(probe: Probe, mode: Mode, before: Rewinder, other: Tensor) -> list[Hazard]:
    """Return the hazards that calls of f show, at the probe's state and at `other`."""
    size, paths = find_randomness(probe, before, other)
    hazards = [_hazard(probe, path, mode, kind="random", size=size) for path in paths]
    for memory in find_memory(probe, before, other, is_random=bool(paths)):
        kind = "settling" if memory.settles else "stateful"
        hazards.append(
            _hazard(probe, memory.path, mode, kind=kind, changed=memory.names, size=memory.size)
        )
    return hazards


def _hazard(probe: Probe, path: str | None, mode: Mode, **fields: Any) -> Hazard:
    """Return a hazard of the module at `path`, or for `None` of the module that solves."""
    if path is None:
        return Hazard(modes=[mode], where=probe.equilibrium.path or None, module=None, **fields)
    module = dict(probe.subject.root.named_modules())[path]
    where = probe.subject.paths[id(module)] or None
    return Hazard(modes=[mode], where=where, module=type(module).__name__, **fields)
