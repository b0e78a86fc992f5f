"""The context of a branch: the tensors, such as `edge_index`, that it gets beside the state.

A point offers the same context to all its branches. Each gets what its `forward` names.
"""

import inspect
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from .field import Map
from .independence import keeps_rows_apart


class GraphBranch(nn.Module):
    """A branch whose rows interact, and which does its work on the graph once a solve.

    `prepare(z, **context)` returns the branch as a map of the state alone. A point passes that map
    back to `forward` as `prepared`, so hooks fire as usual. A subclass whose `forward` does not
    name `prepared` is called in the ordinary way.
    """

    pools: ClassVar[bool] = False
    """Whether the branch joins all the rows of a graph, with no need for edges."""

    only_calls_prepared: ClassVar[bool] = False
    """Whether a solve may call that map in the module's place. A subclass does not inherit it."""

    prepare: Callable[..., Map]


@keeps_rows_apart
class ZeroTerm(nn.Module):
    """The branch that is always zero. A point leaves it out of the transition."""

    def forward(self, z: Tensor, *args: Any, **context: Any) -> Tensor:
        """Return zeros of the shape of `z`."""
        return z.new_zeros(z.shape)


@keeps_rows_apart
class IdentityTerm(nn.Module):
    """The branch that returns the activated state."""

    def forward(self, z: Tensor, *args: Any, **context: Any) -> Tensor:
        """Return `z` itself."""
        return z


def _parameter_names(function: Callable[..., Any]) -> tuple[tuple[str, ...], bool]:
    """Return the names of a function's parameters, and whether it also takes `**kwargs`."""
    parameters = inspect.signature(function).parameters
    return tuple(parameters), any(p.kind is p.VAR_KEYWORD for p in parameters.values())


# Only a class's own `forward` is remembered: a closure set on an instance would keep it alive.
_method_parameter_names = lru_cache(maxsize=1024)(_parameter_names)


def bind_context(
    module: nn.Module, z: Tensor, context: Mapping[str, Tensor]
) -> tuple[Map, set[str]]:
    """Return `module` as a map of the state alone, and the names of the context that it gets.

    It gets each item of `context` that its `forward` names, or all if that takes `**kwargs`. A
    `GraphBranch` also prepares its graph here, for states of the shape and dtype of `z`.
    """
    # A compiled module takes any keyword, and hands it to the module inside.
    forward = getattr(module, "_orig_mod", module).forward
    if type(module) is IdentityTerm or isinstance(forward, torch.ScriptMethod):
        return module, set()
    # The state goes by position, after `self`, even if it is called `x`.
    if inspect.ismethod(forward):
        names, takes_any = _method_parameter_names(forward.__func__)
        positional = names[:2]
    else:
        names, takes_any = _parameter_names(forward)
        positional = names[:1]
    used = {key for key in context if (takes_any or key in names) and key not in positional}
    given: dict[str, Any] = {key: context[key] for key in used}
    # A pre-hook may replace the graph or the weights at each call.
    if isinstance(module, GraphBranch) and "prepared" in names and not module._forward_pre_hooks:
        given["prepared"] = module.prepare(z, **given)
    if not given:
        return module, used
    return partial(module, **given), used
