"""Standing in for a method of some modules, in a way that neither they nor a compiler notice.

The stand-in is set on the class. So a module that is pickled, copied or replicated meanwhile takes
nothing of ours with it.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial, update_wrapper
from types import FunctionType
from typing import Any

import torch
from torch._C._dynamo.eval_frame import set_eval_frame

Listener = Callable[..., Any]
"""Is given the `Original`, the module and the call's arguments, and returns the call's result."""


@dataclass(eq=False)
class Tap:
    """A listener. While it is paused, calls pass it by at next to no cost."""

    listener: Listener
    is_paused: bool = False


class Original:
    """The function that a listener stands in for. It runs compiled if it would have."""

    def __init__(self, function: Callable[..., Any], compiler: Any) -> None:
        self._function, self._compiler = function, compiler
        self.is_compiled = compiler is not None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        set_eval_frame(self._compiler)
        try:
            return self._function(*args, **kwargs)
        finally:
            set_eval_frame(None)


def outside_compiler(
    listener: Listener, function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Return `listener(Original(function), *args, **kwargs)`, which `torch.compile` never sees."""
    compiler = set_eval_frame(None)
    try:
        return listener(Original(function, compiler), *args, **kwargs)
    finally:
        set_eval_frame(compiler)


def keep_compiler_out(*functions: Callable[..., Any]) -> None:
    """Have `torch.compile`, if it is loaded, run these functions and our stand-ins as they are.

    It may still trace through one as part of a graph, and then finds a stand-in's plain method.
    """
    if dynamo := sys.modules.get("torch._dynamo"):
        dynamo.decorators.skip(outside_compiler)
        for code in (_STAND_IN, *(function.__code__ for function in functions)):
            dynamo.eval_frame.skip_code(code)


def is_stand_in(function: object) -> bool:
    """Return whether a function stands in for a method, or once did."""
    return getattr(function, "__code__", None) is _STAND_IN


_tapped: dict[tuple[type, str], tuple[list[Tap], Any]] = {}
"""The taps on each class's method, with what the class itself had under that name."""
_changing = threading.Lock()


@contextmanager
def tapping(owner: type, name: str, tap: Tap) -> Iterator[None]:
    """Send each call of a class's method through a tap in the block. Blocks may overlap."""
    keep_compiler_out()
    with _changing:
        if (owner, name) not in _tapped:
            _tapped[owner, name] = [], vars(owner).get(name)
            setattr(owner, name, _stand_in(getattr(owner, name), _tapped[owner, name][0]))
        taps, own = _tapped[owner, name]
        taps.append(tap)
    try:
        yield
    finally:
        with _changing:
            taps.remove(tap)
            if not taps:
                del _tapped[owner, name]
                if own is None:
                    delattr(owner, name)
                else:
                    setattr(owner, name, own)


def defining_class(kind: type, name: str) -> type:
    """Return the class from which `kind` has an attribute."""
    return next(each for each in kind.__mro__ if name in vars(each))


def _stand_in(_method: Callable[..., Any], _taps: list[Tap]) -> Callable[..., Any]:
    """Return a function that sends a method's calls through the taps.

    TorchScript reads the method's source, but looks its names up in the stand-in's scope. So that
    has the method's globals, and keeps all that it uses itself under names that shadow none.
    """
    _is_compiling, _partial, _reversed = torch.compiler.is_dynamo_compiling, partial, reversed
    _outside_compiler = outside_compiler

    def stand_in(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = _method
        # A break in the graph would change what the compiler fuses, and so the rounding.
        if not _is_compiling():
            for tap in _reversed(_taps):  # The first is the outermost.
                if not tap.is_paused:
                    call = _partial(_outside_compiler, tap.listener, call)
        return call(module, *args, **kwargs)

    scope = getattr(_method, "__globals__", {})
    function = FunctionType(stand_in.__code__, scope, closure=stand_in.__closure__)
    return update_wrapper(function, _method)


_STAND_IN = _stand_in(len, []).__code__
"""The code that all stand-ins share."""
