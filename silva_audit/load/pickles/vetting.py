"""Checks on what a file built, so that calling the model later is as safe as loading it.

A file may give attributes to the listed classes, store a listed activation function, and carry the
hooks of spectral and weight normalisation. It may hold dense and sparse tensors, and NumPy arrays
of numbers. It may not replace a method, carry any other hook, or hold an array of objects. Whatever
else it names is a placeholder, which may not be part of the model or its inputs. Solver settings
are validated again.
"""

import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from torch import Tensor, nn

from silva_networks.solvers import SolverConfig

from ...errors import describe
from ...runtime.quoting import quoted
from ...settings import Limits
from ..files import UNTRUSTED, FileFault, UntrustedPart, past_limit
from ..tolerances import MOST_REPEATS
from .allowed import HOOKS
from .placeholders import Placeholder, parts_of
from .standins import ArrayType, Name, Storage, expect

# Attributes of allowed classes that set the length of a loop.
_LOOPS = (
    "max_iter",
    "backward_max_iter",
    "history",
    "phantom_steps",
    "neumann_terms",
    "shine_refine_steps",
    "local_depth",
    "n_power_iterations",
    "num_layers",
)
_HOOK_TABLES = tuple(name for name in vars(nn.Module()) if name.endswith("_hooks"))
_MEMBERS = {"_modules": nn.Module, "_parameters": Tensor, "_buffers": Tensor}


def check_loops(attributes: Mapping[str, Any], limits: Limits) -> None:
    """Refuse attributes that would make a loop run for more than `limits.iterations`."""
    for name in _LOOPS:
        count = attributes.get(name)
        if isinstance(count, Tensor | np.ndarray | np.generic) and math.prod(count.shape) == 1:
            count = count.item()
        if isinstance(count, int | float) and count > limits.iterations:
            raise past_limit(f"sets {name} to {count:,}", "iterations", limits)


def runs_code(cls: type) -> bool:
    """Return whether restoring an instance reads its attributes, and does not just store them."""
    usual = nn.Module.__setstate__
    return cls is SolverConfig or getattr(cls, "__setstate__", usual) is not usual


def restore(instance: Any, state: Mapping[Any, Any], limits: Limits) -> None:
    """Give a new instance its saved attributes, none of which may replace a method."""
    cls = type(instance)
    for name, value in state.items():
        expect(isinstance(name, str), "an attribute without a name")
        compiled = name == "_compiled_call_impl" and value is not None
        if compiled or name.startswith("__") or inspect.isroutine(getattr(cls, name, None)):
            raise UntrustedPart(f"replaces {quoted(name)} of a {cls.__name__}; {UNTRUSTED}")
    if cls.__module__.startswith(("torch.", "silva_networks.")):
        check_loops(state, limits)
        # Such as a pooling or a weight that is looked up by its name.
        special = any(isinstance(it, str) and it.startswith("__") for it in state.values())
        expect(not special, f"a {cls.__name__} that names a special method")
    if cls is SolverConfig:
        vars(instance).update(vars(_checked_config(state)))
    elif hasattr(cls, "__setstate__"):
        instance.__setstate__(dict(state))
    else:
        vars(instance).update(state)


def _checked_config(state: Mapping[str, Any]) -> SolverConfig:
    """Return the settings from their constructor, whose checks unpickling would skip."""
    try:
        return SolverConfig(**state)
    except (TypeError, ValueError) as error:
        raise FileFault(
            f"holds invalid solver settings ({describe(error)}); correct them and save it again"
        ) from None


def check_structure(
    root: Any, limits: Limits, check: Callable[[Any], None] = lambda _: None
) -> int:
    """Return the number of values in `root`, after passing each container and object to `check`.

    Refuses cycles, deep nesting, and sharing that multiplies the work of whoever walks `root`:
    forty lists that each hold the previous one twice take 200 bytes and have 2**40 values.
    """
    # The height and size of each value met so far, or None while the walk is inside it.
    known: dict[int, tuple[int, int] | None] = {}
    repeats = 0

    def visit(value: Any, depth: int) -> tuple[int, int]:
        """Return the height of `value`, and its size with a shared part counted at each use."""
        nonlocal repeats
        if value is None or isinstance(value, str | int | float):
            return 0, 1
        if id(value) in known:
            if (seen := known[id(value)]) is None:
                raise FileFault(f"holds a {type(value).__name__} that contains itself; {UNTRUSTED}")
            height, size = seen
            repeats += size - 1
        else:
            height, size = 1, 1
            known[id(value)] = None
            check(value)
            if depth < limits.nesting:
                for part in parts_of(value):
                    below, count = visit(part, depth + 1)
                    height, size = max(height, below + 1), size + count
            known[id(value)] = height, size
        if depth + height > limits.nesting:
            raise past_limit("is nested too deeply", "nesting", limits)
        if repeats > MOST_REPEATS:
            raise FileFault(f"repeats shared parts past the limit of {MOST_REPEATS:,}; {UNTRUSTED}")
        return height, size

    return visit(root, 0)[1]


def vet(root: Any, is_own: Callable[[Any], bool], limits: Limits) -> None:
    """Refuse a model, weights or inputs that hold anything which is not safe to use.

    `is_own` tells the user's own classes and functions, which may serve as hooks.
    """

    def check(value: Any) -> None:
        if isinstance(value, Placeholder):
            raise value.fault
        if isinstance(value, Name):
            raise FileFault(f"uses {quoted(value.path)} in the model or its inputs; {UNTRUSTED}")
        expect(not isinstance(value, Storage | ArrayType), "a storage outside a tensor")
        if isinstance(value, nn.Module):
            _check_module(value, is_own)

    check_structure(root, limits, check)


def _check_module(module: nn.Module, is_own: Callable[[Any], bool]) -> None:
    """Refuse a module whose tables are not those of `nn.Module`, or that has a foreign hook.

    A placeholder is let through, for the walk to refuse it by its name.
    """
    attributes, name = vars(module), type(module).__name__
    expect(type(attributes.get("training")) is bool, f"a {name} without its attributes")
    for table in (*_MEMBERS, *_HOOK_TABLES):
        expect(isinstance(attributes.get(table), dict), f"a {name} without {table}")
    for table, kind in _MEMBERS.items():
        for key, member in attributes[table].items():
            fits = isinstance(key, str) and (
                member is None or isinstance(member, kind | Placeholder)
            )
            expect(fits, f"a {name} with a stray entry in {table}")
    for table in _HOOK_TABLES:
        for hook in attributes[table].values():
            inner = getattr(hook, "hook", hook) if type(hook) in HOOKS else hook
            if type(inner) not in (*HOOKS, Placeholder) and not is_own(inner):
                raise FileFault(
                    f"has a hook in {table} of a {name} that is not spectral or weight "
                    f"normalisation; remove it before saving, or, {UNTRUSTED}"
                )
