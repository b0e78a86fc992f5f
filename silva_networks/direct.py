"""A transition whose plain modules are called directly, for the length of one solve.

On a small state, calling a module costs as much as its arithmetic. A Linear also transposes its
weight at every step, and autograd undoes each transpose. The values are the same, bit for bit.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .field import Field, Map, Term, chained
from .independence import runs_as_written

_ONLY_THEIR_FORWARD = (nn.ReLU, nn.GELU, nn.SiLU, nn.Sigmoid, nn.LayerNorm, nn.Identity)


def with_direct_calls(field: Field) -> Field:
    """Return the same map, but one that no later hook, weight or change of grad mode reaches."""
    if field.stimulus.ndim != 2:
        return field
    return replace(
        field,
        activation=field.activation and _direct_term(field.activation),
        branches=[_direct_term(branch) for branch in field.branches],
        outer=[_direct_term(stage) for stage in field.outer],
    )


def _direct_term(term: Term) -> Term:
    """Return the term with its modules called directly, if all are plain, or else as it is."""
    if term.call is not term.bare_call:
        return term
    calls = [call for source in term.sources for call in _direct_calls(source)]
    known = [call for call in calls if call is not None]
    if not known or len(known) < len(calls):
        return term
    return replace(term, call=chained(known))


def _direct_calls(source: Any) -> Iterator[Map | None]:
    """Yield the calls that `source` makes on a matrix, in order, with None for an unknown one."""
    if not isinstance(source, nn.Module) or not runs_as_written(source):
        yield None
    elif type(source) is nn.Sequential:
        for module in source:
            yield from _direct_calls(module)
    elif type(source) is nn.Linear and type(source.weight) is nn.Parameter:
        yield partial(_linear, source.weight.T, source.bias)
    elif type(source) is nn.Tanh:
        yield torch.tanh
    elif type(source) in _ONLY_THEIR_FORWARD:
        yield source.forward
    else:
        yield None


def _linear(transposed: Tensor, bias: Tensor | None, z: Tensor) -> Tensor:
    """Return z W^T + b. An earlier stage of the outer map may have given z more axes."""
    if z.ndim != 2:
        return nn.functional.linear(z, transposed.T, bias)
    return z.mm(transposed) if bias is None else torch.addmm(bias, z, transposed)
