"""The numbers, tensors and arrays in a model, by name, wherever among its belongings they lie."""

import operator
import types
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from .belongings import CELL, TORCHS_OWN, Belongings, cells_of, is_data, slot_value
from .snapshot import same_values

Place = tuple[str, str]
"""A variable of the model: its module's path, and its name there, such as `config.gain`."""
_NUMBERS: Any = (int, float, np.number)


class Variable(NamedTuple):
    """What a place holds, and how to put something else there."""

    value: Any
    assign: Callable[[Any], None]


def is_number(value: Any) -> bool:
    """Return whether a value is one of Python's or NumPy's numbers."""
    return isinstance(value, _NUMBERS) and not isinstance(value, bool)


def variables_of(root: nn.Module) -> dict[Place, Variable]:
    """Return the variables that a `Snapshot` of the model would put back, those at `None` too."""
    search, found = _Search(Belongings(root)), {}
    for path, module in root.named_modules():
        for name, variable in search.within(module):
            found[path, name] = variable
    return found


def copy_of(value: Any) -> Any:
    """Return a variable's value in a form that later writes leave as it is."""
    if isinstance(value, nn.Parameter):
        return nn.Parameter(value.detach().clone(), value.requires_grad)
    if isinstance(value, Tensor):
        return value.detach().clone()
    return value.copy() if isinstance(value, np.ndarray) else value


def copied_variables(root: nn.Module) -> dict[Place, Any]:
    """Return a copy of each variable's value."""
    return {place: copy_of(value) for place, (value, _) in variables_of(root).items()}


def is_same(a: Any, b: Any) -> bool:
    """Return whether two values of a variable are equal."""
    if isinstance(a, Tensor) or isinstance(b, Tensor):
        return isinstance(a, Tensor) and isinstance(b, Tensor) and same_values(a, b)
    return a is b or bool(np.array_equal(a, b))


class _Search:
    """Names what is in a model's belongings. An object that is held twice gets its first name."""

    def __init__(self, belongings: Belongings) -> None:
        self._containers = {id(each) for each in belongings.containers if not is_data(each)}
        arrays = [each for each in belongings.arrays if np.issubdtype(each.dtype, np.number)]
        self._small = set(map(id, (*belongings.tensors, *arrays)))
        self._slots = defaultdict(list)
        for slot, owner in belongings.slots:
            self._slots[id(owner)].append(slot)
        self._entered = belongings.entered - belongings.registered

    def within(self, module: nn.Module) -> Iterator[tuple[str, Variable]]:
        """Yield the variables of one module, without those of its registered children."""
        pending: deque[tuple[str, Any]] = deque([("", module)])
        while pending:
            prefix, holder = pending.popleft()
            for suffix, value, assign in self._held_by(holder):
                name = (prefix + suffix).removeprefix(".")
                if assign and self._is_a_variable(value, holder):
                    yield name, Variable(value, assign)
                elif id(value) in self._entered:
                    self._entered.remove(id(value))
                    pending.append((name, value))

    def _is_a_variable(self, value: Any, holder: Any) -> bool:
        if isinstance(value, Tensor) and isinstance(holder, nn.Module):
            return value.layout == torch.strided and not nn.parameter.is_lazy(value)
        return value is None or is_number(value) or id(value) in self._small

    def _held_by(self, holder: Any) -> Iterator[tuple[str, Any, Callable[[Any], None] | None]]:
        """Yield what an object holds: the end of its name, its value, and how to replace it."""
        if isinstance(holder, nn.Module):
            attributes = {k: v for k, v in vars(holder).items() if k not in TORCHS_OWN}
            for table in (attributes, holder._parameters, holder._buffers, holder._modules):
                for name, value in table.items():
                    yield f".{name}", value, partial(setattr, holder, name)
        elif isinstance(holder, types.FunctionType):
            for name, cell in cells_of(holder).items():
                yield f".{name}", slot_value(CELL, cell), partial(CELL.__set__, cell)
        elif isinstance(holder, tuple) and not is_data(holder):
            for index, value in enumerate(holder):
                yield f"[{index}]", value, None
        elif id(holder) in self._containers and not isinstance(holder, set):
            items = dict.items(holder) if isinstance(holder, dict) else enumerate(holder)
            for key, value in items:
                if isinstance(key, str | int):
                    yield f"[{key!r}]", value, partial(operator.setitem, holder, key)
        if id(attributes := getattr(holder, "__dict__", {})) in self._containers:
            for name, value in attributes.items():
                yield f".{name}", value, partial(operator.setitem, attributes, name)
        for slot in self._slots.get(id(holder), ()):
            yield f".{slot.__name__}", slot_value(slot, holder), partial(slot.__set__, holder)
