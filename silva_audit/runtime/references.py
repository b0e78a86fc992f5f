"""Finding what a callable refers to: its closure, its defaults and the globals that it names."""

import contextlib
import dis
import functools
import types
from collections.abc import Iterator
from typing import Any

from torch import nn

from .belongings import LONGEST_SEARCHED


def reachable(function: Any) -> Iterator[tuple[str, Any]]:
    """Yield the closure cells and objects that a callable holds or names, to any depth.

    Each comes with the name under which it was found. Modules are yielded, but not entered.
    """
    pending, seen = [("", function)], set()
    while pending:
        name, value = pending.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        yield name, value
        if isinstance(value, types.CellType):
            with contextlib.suppress(ValueError):  # An empty cell.
                pending.append((name, value.cell_contents))
        elif isinstance(value, types.MethodType):
            pending += [(name, value.__self__), (name, value.__func__)]
        elif isinstance(value, functools.partial):
            pending += [(name, held) for held in (value.func, *value.args)]
            pending += value.keywords.items()
        elif isinstance(value, types.FunctionType):
            pending += zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
            pending += [(name, default) for default in value.__defaults__ or ()]
            pending += _globals_of(value)
        elif isinstance(value, list | tuple | dict) and len(value) <= LONGEST_SEARCHED:
            items = value.items() if isinstance(value, dict) else enumerate(value)
            pending += [(f"{name}_{key}", item) for key, item in items if callable(item)]
        elif not isinstance(value, nn.Module | type | types.ModuleType):
            held = getattr(value, "__dict__", {}).items()
            pending += [
                (n, v) for n, v in held if callable(v) or isinstance(v, list | tuple | dict)
            ]


def _globals_of(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    """Yield the globals that a function or its lambdas name, but for other files' functions."""
    known = function.__globals__
    for name in _global_names(function.__code__):
        value = known.get(name)
        if not isinstance(value, types.FunctionType) or value.__globals__ is known:
            yield name, value


@functools.lru_cache(maxsize=1024)
def _global_names(code: types.CodeType) -> list[str]:
    """Return the global names that this code, or code nested in it, reads."""
    inner = [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    own = [step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"]
    return own + [name for nested in inner for name in _global_names(nested)]
