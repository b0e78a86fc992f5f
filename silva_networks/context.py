"""Keyword context: a branch gets, of the tensors on offer, those that its `forward` names."""

import inspect
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from .field import Map


class GraphBranch(nn.Module):
    """A branch whose rows interact, and which does its work on the graph once a solve.

    `prepare(z, **context)` returns the branch as a map of the state alone. A point passes that map
    back to `forward` as `prepared`, so hooks fire as usual. A subclass whose `forward` does not
    name `prepared` is called in the ordinary way.
    """

    pools: ClassVar[bool] = False
    """Whether the branch joins all the rows of a graph, with no need for edges."""

    prepare: Callable[..., Map]


class ZeroTerm(nn.Module):
    """The absent branch."""

    def forward(self, z: Tensor, *args: Any, **context: Any) -> Tensor:
        return z.new_zeros(z.shape)


class IdentityTerm(nn.Module):
    """The branch that returns the activated state."""

    def forward(self, z: Tensor, *args: Any, **context: Any) -> Tensor:
        return z


def _parameters(function: Callable[..., Any]) -> tuple[tuple[str, ...], bool]:
    """The names of a function's parameters, and whether it takes any other keyword too."""
    parameters = inspect.signature(function).parameters
    return tuple(parameters), any(p.kind is p.VAR_KEYWORD for p in parameters.values())


# Only a class's own `forward` is remembered: a closure set on an instance would keep it alive.
_method_parameters = lru_cache(maxsize=1024)(_parameters)


def bind(module: nn.Module, z: Tensor, context: Mapping[str, Tensor]) -> tuple[Map, set[str]]:
    """`module` as a map of states shaped like `z`, and the names of the context that it gets."""
    # A compiled module takes any keyword, and hands it to the module inside.
    forward = getattr(module, "_orig_mod", module).forward
    if type(module) is IdentityTerm or isinstance(forward, torch.ScriptMethod):
        return module, set()
    # The state goes by position, after `self`, even if it is called `x`.
    if inspect.ismethod(forward):
        taken, (names, takes_any) = 2, _method_parameters(forward.__func__)
    else:
        taken, (names, takes_any) = 1, _parameters(forward)
    used = {key for key in context if (takes_any or key in names) and key not in names[:taken]}
    given: dict[str, Any] = {key: context[key] for key in used}
    # A pre-hook may replace the graph or the weights at each call.
    if isinstance(module, GraphBranch) and "prepared" in names and not module._forward_pre_hooks:
        given["prepared"] = module.prepare(z, **given)
    return (partial(module, **given) if given else module), used
