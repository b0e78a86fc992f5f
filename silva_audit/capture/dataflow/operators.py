"""What an operator does with its arguments, from its schema."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .geometry import has_storage

OPAQUE = "opaque"
"""The name of an operation that stands for many: an adapter's solve, or a loop of torch's own."""
INSERTION = "insertion"
"""What stands for the operator of the copy of an overwritten part into its storage."""
LIFT = "lift_fresh"
"""The operator through which Python's and NumPy's numbers become a tensor."""
_ATTENTION_WITHOUT_DROPOUT = "_scaled_dot_product_flash_attention_for_cpu"

# Written out with `|`, these would be built anew for each argument of each operation.
_SEQUENCES = (list, tuple)
_SCALARS = (int, float, complex, str, torch.dtype)

Place = int | str
"""An argument's position, or its keyword."""


class Operator(NamedTuple):
    """The facts about one overload of an ATen operator."""

    name: str
    """Without the underscore of an in-place one."""
    written: frozenset[Place] = frozenset()
    """The arguments that it changes."""
    outs: frozenset[str] = frozenset()
    """Those of them that only receive a result, as `out=` does."""
    overwrites: bool = False
    """Whether it ignores what the changed arguments held."""
    takes_shape_only: bool = False
    """Whether it ignores its arguments' values, as `zeros_like` does."""
    is_view: bool = False
    """Whether it only changes the geometry of its argument, in place."""
    is_counted: bool = True
    """Whether a log's clock counts it. Views are left out, since autograd adds some of its own."""
    draws: bool = False
    """Whether it may draw random numbers."""


@cache
def operator_of(func: Any) -> Operator:
    """Return the facts about an operator."""
    if not isinstance(func, torch._ops.OpOverload):
        return Operator(OPAQUE)
    name = func.overloadpacket.__name__.removesuffix("_")
    written: set[Place] = set()
    for position, argument in enumerate(func._schema.arguments):
        if argument.alias_info is not None and argument.alias_info.is_write:
            written.add(argument.name if argument.kwarg_only else position)
    outs = frozenset(argument.name for argument in func._schema.arguments if argument.is_out)
    return Operator(
        name=name,
        written=frozenset(written),
        outs=outs,
        draws=torch.Tag.nondeterministic_seeded in func.tags and name != _ATTENTION_WITHOUT_DROPOUT,
        overwrites=bool(outs) or name in ("copy", "fill", "zero"),
        takes_shape_only=name.endswith("_like") or name.startswith("new_"),
        is_view=torch.Tag.inplace_view in func.tags,
        is_counted=name == LIFT or not (func.is_view or torch.Tag.inplace_view in func.tags),
    )


def split_arguments(
    args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[list[Tensor], list[Place], tuple[Any, ...]]:
    """Return a call's tensors, the place of each, and its other arguments in a form that hashes."""
    tensors: list[Tensor] = []
    places: list[Place] = []
    scalars: list[tuple[Place, Any]] = []
    given: list[tuple[Place, Any]] = [*enumerate(args), *kwargs.items()]
    for place, argument in given:
        for item in argument if isinstance(argument, _SEQUENCES) else (argument,):
            if isinstance(item, Tensor):
                tensors.append(item)
                places.append(place)
            elif isinstance(item, _SCALARS):
                scalars.append((place, item if item == item else "nan"))
    return tensors, places, tuple(scalars)


def map_tensors(
    change: Callable[[Any], Any], args: Any, kwargs: dict[str, Any], kind: type = Tensor
) -> tuple[list[Any], dict[str, Any]]:
    """Return a call's arguments with each item of a `kind` changed, in `split_arguments`' order."""

    def visit(argument: Any) -> Any:
        if isinstance(argument, _SEQUENCES):
            return [change(item) if isinstance(item, kind) else item for item in argument]
        return change(argument) if isinstance(argument, kind) else argument

    return [visit(argument) for argument in args], {k: visit(v) for k, v in kwargs.items()}


def results_of(result: Any) -> list[Any]:
    """Return what an operator returned, as a flat list."""
    if not isinstance(result, _SEQUENCES):
        return [result]
    return [item for part in result for item in results_of(part)]


def new_among(results: list[Any], tensors: list[Tensor]) -> list[int]:
    """Return the positions of the results that are not views of the arguments."""
    new = []
    for k, result in enumerate(results):
        if isinstance(result, Tensor) and not _is_view(result, tensors):
            new.append(k)
    return new


def _is_view(result: Tensor, arguments: list[Tensor]) -> bool:
    """Return whether a result reads the same storage as an argument, and in the same way."""
    if not has_storage(result):
        return any(result is each for each in arguments)
    storage = result.untyped_storage()
    for each in arguments:
        is_shared = has_storage(each) and each.untyped_storage() is storage
        if is_shared and (result.dtype, result.is_conj()) == (each.dtype, each.is_conj()):
            return True
    return False
