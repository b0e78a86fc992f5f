"""Whether a model has code of its own, in which a loop could be."""

import inspect
from pathlib import Path

from torch import nn

from silva_networks.independence import runs_as_written

from ..runtime.subject import Subject
from .dataflow.calls import is_users

_LOOP_FREE = ("torch.nn.", "silva_networks.")


def may_loop(subject: Subject) -> bool:
    """Return False for a model that is only torch's and our layers, each used once."""
    if not isinstance(subject.model, nn.Module):
        return True
    root = subject.root
    if repeats_a_part(root):
        return True
    for module in root.modules():
        if not type(module).__module__.startswith(_LOOP_FREE):
            return True
        hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
        for value in (*vars(module).values(), *hooks):
            if inspect.isfunction(value) and is_users(value.__code__):
                return True
    return False


def repeats_a_part(root: nn.Module) -> bool:
    """Return whether a module holds some module or parameter in several places."""
    if len(list(root.named_modules(remove_duplicate=False))) > len(list(root.modules())):
        return True
    return len(list(root.named_parameters(remove_duplicate=False))) > len(list(root.parameters()))


def is_stock(root: nn.Module) -> bool:
    """Return whether it is certain that calling a module runs only torch's code and ours."""
    for module in root.modules():
        if not type(module).__module__.startswith(_LOOP_FREE) or not runs_as_written(module):
            return False
        for value in vars(module).values():
            items = value if isinstance(value, list | tuple) else (value,)
            if any(callable(item) and not _is_a_stock_function(item) for item in items):
                return False
    return True


def _is_a_stock_function(function: object) -> bool:
    package = (getattr(function, "__module__", None) or "").partition(".")[0]
    return inspect.isroutine(function) and package in ("torch", "silva_networks")


def definition_place(subject: Subject) -> str:
    """Return "file:line" of the model's `forward`, or its class's name if it is not the user's."""
    code = getattr(subject.forward, "__code__", None)
    if code is None or not is_users(code):
        return f"a {type(subject.model).__name__}"
    return f"{Path(code.co_filename).name}:{code.co_firstlineno}"
