"""The calls through which a training loop enters the model."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import MethodType

from torch import nn
from torch._dynamo.eval_frame import OptimizedModule

from ...capture.own_code import may_loop
from ...capture.taps import Tap, defining_class, is_stand_in, tapping
from ...runtime.subject import Subject


def unwrapped(model: nn.Module) -> nn.Module:
    """Return the module inside the wrappers that compile it or spread it over devices."""
    while True:
        if isinstance(model, OptimizedModule):
            model = model._orig_mod
        elif isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
            model = model.module
        else:
            return model


class Entries:
    """The model, and those of its modules that may hold a loop.

    A training loop may call any of them: Lightning's `training_step` seldom calls its own module.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model, self._forward = model, _own_forward(model)
        modules = [each for each in model.modules() if unwrapped(each) is each]
        self._looping = {id(each): each for each in modules if may_loop(Subject(each))}

    def __contains__(self, module: nn.Module) -> bool:
        return module is self._model or self.may_loop(module)

    def may_loop(self, module: nn.Module) -> bool:
        """Return whether a module is one of the model's, and may hold a hand-written loop."""
        return id(module) in self._looping

    @property
    def has_loops(self) -> bool:
        """Whether any module may hold a hand-written loop."""
        return bool(self._looping)

    def is_redirected(self, module: nn.Module) -> bool:
        """Return whether the model's `forward` is for now something else, which must not be rerun.

        Lightning sends a whole `training_step` through it, so that DDP takes part.
        """
        return module is self._model and _own_forward(module) is not self._forward

    @contextmanager
    def tapped(self, forwards: Tap, calls: Tap) -> Iterator[None]:
        """Send the entries' `forward` through one tap, and some whole calls through another.

        Those are the calls of which a class's `forward` would show only a part, or nothing.
        """
        kinds = {type(each) for each in (self._model, *self._looping.values())}
        owners = {defining_class(kind, "forward") for kind in kinds} - {nn.Module}
        wrappers: set[type] = {OptimizedModule}
        # Accelerate binds its own `forward` for mixed precision, and an adapter may use a hook.
        if self._forward is not None or self._model._forward_hooks:
            wrappers.add(type(self._model))
        self._unbind_forward()
        with ExitStack() as stack:
            stack.callback(self._unbind_forward)
            for owner in owners:
                if inspect.isfunction(vars(owner)["forward"]):
                    stack.enter_context(tapping(owner, "forward", forwards))
            for wrapper in wrappers:
                stack.enter_context(tapping(wrapper, "__call__", calls))
            yield

    def _unbind_forward(self) -> None:
        """Drop an attribute that only repeats the class's `forward`, and so would pass its tap."""
        if _own_forward(self._model) is None:
            vars(self._model).pop("forward", None)


def _own_forward(module: nn.Module) -> object:
    """Return the `forward` that a module has in place of its class's, if it has one."""
    forward = vars(module).get("forward")
    if isinstance(forward, MethodType) and forward.__self__ is module:
        function = forward.__func__
        if function is type(module).forward or is_stand_in(function):
            return None
    return forward
