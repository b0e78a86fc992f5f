"""One recorded round, to be run again on any state.

Autograd differentiates the replay, backward operations and optimiser steps included. `detach` and
`no_grad` are not in it, since they shape a training gradient and not the iteration.
"""

from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..observed import replay_observer
from .geometry import Geometry, Placed, geometry_of, laid_out
from .log import NO_VALUE, OUTSIDE, Log, Read
from .operators import LIFT, map_tensors, operator_of, results_of
from .recording import Event
from .step import Link, Source

Slot = tuple[Source, int]
"""A value that a round can read: its source, and how many rounds ago it was made; 0 is its own."""
Values = dict[Slot, Placed]


class _Argument:
    """Stands for a tensor among an instruction's arguments."""

    def fetch(self, values: Values) -> Tensor:
        raise NotImplementedError


@dataclass(frozen=True)
class _Linked(_Argument):
    slot: Slot
    geometry: Geometry
    offset: int

    def fetch(self, values: Values) -> Tensor:
        return values[self.slot].view(self.geometry, self.offset)


@dataclass(frozen=True)
class _Constant(_Argument):
    """A view of a tensor, made anew each time so that a gradient reaches the tensor."""

    base: Placed
    geometry: Geometry
    offset: int

    def fetch(self, values: Values) -> Tensor:
        return self.base.view(self.geometry, self.offset)


@dataclass(frozen=True)
class _Blank(_Argument):
    """A tensor whose values do not matter."""

    geometry: Geometry
    device: torch.device

    def fetch(self, values: Values) -> Tensor:
        shape, stride, dtype = self.geometry
        if stride is None:
            return torch.zeros(shape, dtype=dtype, device=self.device)
        return torch.empty_strided(shape, stride, dtype=dtype, device=self.device)


class Instruction(NamedTuple):
    """One operation of the round."""

    position: int
    func: Any
    args: list[Any]
    kwargs: dict[str, Any]
    arguments: list[_Argument]
    written: list[int]
    created: list[tuple[int, Geometry]]
    module: nn.Module | None
    """The innermost module inside the loop that ran it."""


def instruction_of(
    event: Event, position: int, links: list[Link | Read], log: Log, module: nn.Module | None
) -> Instruction:
    """Return the instruction that repeats an operation, whose arguments are wired by `links`."""
    arguments: list[_Argument]
    if operator_of(event.func).name == LIFT:
        lifted = event.tensors[0].clone()
        func, arguments = torch.clone, [_Constant(Placed(lifted), geometry_of(lifted), 0)]
    else:
        pairs = zip(event.tensors, links, strict=True)
        func, arguments = event.func, [_argument(tensor, link, log) for tensor, link in pairs]
    pending = iter(arguments)
    args, kwargs = map_tensors(lambda _: next(pending), event.args, event.kwargs)
    new = event.values[len(event.written) :]
    created = [(k, geometry_of(value.tensor)) for k, value in zip(event.created, new, strict=True)]
    return Instruction(position, func, args, kwargs, arguments, event.written, created, module)


def constant_instruction(tensor: Tensor, position: int) -> Instruction:
    """Return an instruction that gives a tensor's present values, whatever the state is."""
    geometry = geometry_of(tensor)
    constant = _Constant(Placed(laid_out(tensor, geometry)), geometry, 0)
    return Instruction(position, torch.clone, [constant], {}, [constant], [], [(0, geometry)], None)


def _argument(tensor: Tensor, link: Link | Read, log: Log) -> _Argument:
    geometry = log.geometries[link.geometry]
    if isinstance(link, Link):
        return _Linked((link.source, link.lag), geometry, link.offset)
    if link.value == NO_VALUE:
        return _Blank(geometry, tensor.device)
    # A weight that the pass has rewritten, as a projection does, is put back when the pass ends.
    is_weight = isinstance(tensor if tensor._base is None else tensor._base, nn.Parameter)
    is_rewritten = is_weight and log.writers[link.value] != OUTSIDE
    if log.overwritten[link.value] or is_rewritten or tensor.is_inference():
        with torch.inference_mode(False):
            copy = tensor.clone()
        return _Constant(Placed(copy), geometry_of(copy), 0)
    base = tensor._base
    if base is None or base.dtype != tensor.dtype or geometry.stride is None:
        return _Constant(Placed(tensor), geometry, 0)
    offset = int(tensor.storage_offset()) - int(base.storage_offset())
    return _Constant(Placed(base), geometry, offset)


def last_uses(instructions: list[Instruction], kept: Container[Source]) -> dict[int, list[Slot]]:
    """Return the values that are not `kept`, by the position of the last to read or make each."""
    last: dict[Slot, int] = {}
    for each in instructions:
        made = range(len(each.written) + len(each.created))
        last |= {(Source(each.position, result), 0): each.position for result in made}
        last |= {a.slot: each.position for a in each.arguments if isinstance(a, _Linked)}
    uses = defaultdict(list)
    for slot, position in last.items():
        if slot[0] not in kept:
            uses[position].append(slot)
    return uses


def run(
    instructions: list[Instruction],
    carried: Mapping[Slot, Placed],
    dropped: Mapping[int, Sequence[Slot]],
) -> Values:
    """Return the values of a round that is handed these values of earlier rounds.

    Those `dropped` at each position are let go of there, so that their memory serves again.
    """
    values = dict(carried)
    observer = replay_observer()
    for instruction in instructions:
        tensors = [argument.fetch(values) for argument in instruction.arguments]
        made = _execute(instruction, list(tensors), values)
        for result, value in enumerate(made):
            values[Source(instruction.position, result), 0] = value
        if observer and instruction.module is not None:
            given = [t for t, a in zip(tensors, instruction.arguments, strict=True) if _is_read(a)]
            observer(instruction.module, given, [value.tensor for value in made])
        for slot in dropped.get(instruction.position, ()):
            del values[slot]
    return values


def _is_read(argument: _Argument) -> bool:
    return not isinstance(argument, _Blank)


def _execute(instruction: Instruction, tensors: list[Tensor], values: Values) -> list[Placed]:
    """Return an instruction's values. What it changes in place is a copy, as autograd needs."""
    operator, made = operator_of(instruction.func), []
    for k in instruction.written:
        argument = instruction.arguments[k]
        if isinstance(argument, _Linked):
            before = values[argument.slot]
            copy = Placed(laid_out(before.tensor, geometry_of(before.tensor)), before.offset)
            tensors[k] = copy.view(argument.geometry, argument.offset)
        else:
            copy = Placed(tensors[k] if isinstance(argument, _Blank) else tensors[k].clone())
            tensors[k] = copy.tensor
        made.append(copy)
    pending = iter(tensors)
    args, kwargs = map_tensors(
        lambda _: next(pending), instruction.args, instruction.kwargs, _Argument
    )
    if operator.outs:  # Autograd refuses `out=`.
        others = {name: value for name, value in kwargs.items() if name not in operator.outs}
        results = results_of(instruction.func.overloadpacket(*args, **others))
        for k, result in zip(instruction.written, results, strict=True):
            tensors[k].copy_(result)
    elif operator.name == "detach":  # Of a sparse tensor, which has no views.
        results = tensors
    else:
        results = results_of(instruction.func(*args, **kwargs))
    for k, geometry in instruction.created:
        result = results[k].zero_() if "empty" in operator.name else results[k]
        made.append(Placed(result if _lies_as(result, geometry) else laid_out(result, geometry)))
    return made


def _lies_as(tensor: Tensor, geometry: Geometry) -> bool:
    """Return whether a tensor's elements lie as they did when the round was recorded."""
    if geometry.stride is None or tensor.stride() == geometry.stride:
        return True
    if tensor.shape != geometry.shape:
        return True
    strides = zip(geometry.shape, tensor.stride(), geometry.stride, strict=True)
    return all(size == 1 or a == b for size, a, b in strides)
