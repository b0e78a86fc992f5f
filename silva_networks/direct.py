"""A transition whose plain modules are replaced by `stages`, for the length of one solve.

On a small state, calling a module costs as much as its arithmetic. The values there are the same,
bit for bit. A large state gets the quicker `kernels`, and the same values to rounding.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from . import stages, tolerances
from .field import Chain, Field, Map, Term, chained
from .independence import runs_as_written

_ACTIVATIONS = (
    (nn.ReLU, torch.relu, stages.RELU),
    (nn.Sigmoid, torch.sigmoid, stages.SIGMOID),
    (nn.SiLU, functional.silu, stages.SILU),
    (nn.GELU, functional.gelu, stages.GELU),
)


def with_direct_calls(field: Field) -> Field:
    """Return the same map, but one that no later hook, weight or change of grad mode reaches."""
    stimulus = field.stimulus
    if stimulus.ndim != 2:
        return field
    is_large = stimulus.is_cpu and stimulus.numel() >= tolerances.LEAST_ONEDNN_TANH

    def direct(term: Term) -> Term:
        calls = list(_direct_calls(term.call, is_large))
        return Term(term.role, term.path, term.sources, chained(calls))

    activation = field.activation and direct(field.activation)
    branches, outer = list(map(direct, field.branches)), list(map(direct, field.outer))
    return type(field)(field.encoder, stimulus, activation, branches, outer)


def ends_in_a_stage(field: Field) -> bool:
    """Return whether the last thing that a transition calls is plain enough to have a stage."""
    calls = list(_direct_calls(field.outer[-1].call, False)) if field.outer else []
    return bool(calls) and isinstance(calls[-1], stages.Stage)


def _direct_calls(call: Any, is_large: bool) -> Iterator[Map]:
    """Yield the calls that `call` makes, in order, and in place of each plain one its stage."""
    kind = type(call)
    if isinstance(call, nn.Module) and not runs_as_written(call):
        yield call
    elif kind is Chain or kind is nn.Sequential:
        for part in call:
            yield from _direct_calls(part, is_large)
    elif child := vars(kind).get("only_calls"):
        yield from _direct_calls(getattr(call, child), is_large)
    elif kind is partial and _only_calls_prepared(call):
        yield from _direct_calls(call.keywords["prepared"], is_large)
    elif kind is not nn.Identity:
        yield _stage(call, is_large) or call


def _only_calls_prepared(bound: partial[Any]) -> bool:
    """Return whether a graph branch that is bound to its context does no more than `prepared`."""
    branch: Any = bound.func
    is_declared = "prepared" in bound.keywords and vars(type(branch)).get("only_calls_prepared")
    return bool(is_declared) and runs_as_written(branch)


def _stage(call: Any, is_large: bool) -> stages.Stage | None:
    """Return the stage that computes what this function or module does, if there is one."""
    kind = type(call)
    if kind is nn.Linear and _has_usual_parameters(call):
        return stages.Linear(call) if is_large else stages.SmallLinear(call)
    if kind is nn.LayerNorm and type(call.weight) is type(call.bias) is nn.Parameter:
        return stages.LayerNorm(call)
    if kind is nn.Tanh or call is torch.tanh:
        return stages.LARGE_TANH if is_large else stages.SMALL_TANH
    for module_type, function, stage in _ACTIVATIONS:
        if call is function or (kind is module_type and _has_default_options(call)):
            return stage
    return None


def _has_usual_parameters(linear: nn.Linear) -> bool:
    """Return whether the weight is a plain matrix, and the bias is not one that broadcasts."""
    weight, bias = linear.weight, linear.bias
    is_matrix = type(weight) is nn.Parameter and weight.ndim == 2
    return is_matrix and (bias is None or bias.shape == weight.shape[:1])


def _has_default_options(activation: nn.Module) -> bool:
    options = vars(activation)
    return not options.get("inplace") and options.get("approximate", "none") == "none"
