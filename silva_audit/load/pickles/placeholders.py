"""What a file gets in place of anything that the reader does not build.

A training script saves schedulers, settings and callbacks beside its weights. Each becomes a
placeholder: nothing is imported or called for it, and it has no behaviour. It is an error only in
the part of the file that is used, which is the chosen model or weights, and the inputs.
"""

import inspect
from collections.abc import Iterable, Iterator, Mapping
from enum import Enum
from typing import Any

from torch import Tensor, nn

from ...runtime.quoting import quoted
from ..files import UNTRUSTED, FileFault, ModuleFault
from .standins import Name


class Placeholder(Name):
    """An unknown class or function, or whatever the file made of one.

    It has slots and no `__dict__`, so no walk through a file's content enters it.

    Attributes:
        fault: why the file is refused if this is used.
        state: the attributes that the file gave it, as plain data.
        holds_module: whether it stands for a module, or for an object that wraps one.
    """

    __slots__ = ("_holds_tensor", "fault", "holds_module", "state")

    def __init__(self, path: str, fault: FileFault, items: Iterable[Any] = ()) -> None:
        super().__init__(path)
        self.fault = fault
        self.state: Any = None
        self.holds_module = self._holds_tensor = False
        self.add(items)

    def add(self, items: Iterable[Any]) -> None:
        """Note what kind of values it was called with or filled with. They are not kept."""
        for item in items:
            is_unread_module = isinstance(item, Placeholder) and _is_module_state(item.state)
            self.holds_module |= is_unread_module or isinstance(item, nn.Module)
            # A state dict is known by its first value, which keeps this quick for any file.
            first = next(iter(item.values()), None) if isinstance(item, Mapping) else item
            self._holds_tensor |= isinstance(first, Tensor)

    def set_state(self, state: Any) -> None:
        """Keep the attributes that the file gives it."""
        self.state = state
        self.holds_module |= _is_module_state(state)
        self.add(state.values() if isinstance(state, Mapping) else ())

    @property
    def is_tensor(self) -> bool:
        """Whether it stands for a tensor, such as a quantised one or one of a subclass."""
        return self.path.startswith(("torch._utils._rebuild", "torch._tensor._rebuild"))

    @property
    def may_hold_weights(self) -> bool:
        """Whether it stands for a module, a tensor, or something with tensors in it."""
        return self.holds_module or self.is_tensor or self._holds_tensor


def _is_module_state(state: Any) -> bool:
    return isinstance(state, Mapping) and "_modules" in state


class UnlistedName(ModuleFault):
    """The fault of a file that needs a global which is not allowed, at the dotted `path`."""

    def __init__(self, path: str) -> None:
        package, name = path.partition(".")[0], quoted(path)
        if package == "silva_networks":
            cause = (
                f"needs {name}, a part of silva-networks that silva-audit does not have; where "
                "that package is installed, save the state_dict(), for a definition of your own"
            )
        elif package == "torch_geometric":
            cause = (
                f"holds {name}, which is not on the allow-list; save a graph as a dict of tensors, "
                f"and a model as its state_dict(), or, {UNTRUSTED}"
            )
        else:
            cause = (
                f"names {name}, which is not on the allow-list; if it is your own, pass the file "
                f"that defines it with --import FILE.py, or save a state_dict(), or, {UNTRUSTED}"
            )
        super().__init__(cause)
        self.path = path


def parts_of(value: Any) -> Iterable[Any]:
    """Return the values that a container or an object holds directly, with any unusual keys."""
    if isinstance(value, dict):
        keys = (key for key in value if not isinstance(key, str | int))
        return [*keys, *value.values(), *getattr(value, "__dict__", {}).values()]
    if isinstance(value, list | tuple | set | frozenset):
        return value
    if isinstance(value, type | Enum) or inspect.isroutine(value):
        return ()
    return getattr(value, "__dict__", {}).values()


def values_in(root: Any) -> Iterator[Any]:
    """Yield `root` and all that it holds, at any depth. A shared part is entered only once."""
    waiting, entered = [root], set()
    while waiting:
        yield (value := waiting.pop())
        if id(value) not in entered:
            entered.add(id(value))
            waiting += parts_of(value)
