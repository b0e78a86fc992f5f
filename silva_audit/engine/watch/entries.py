"""The calls through which a training loop enters the model."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch import nn
from torch._dynamo.eval_frame import OptimizedModule

from ...capture.own_code import may_loop
from ...capture.taps import Tap, defining_class, tapping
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
        self._model = model
        modules = [each for each in model.modules() if unwrapped(each) is each]
        self._looping = {id(each): each for each in modules if may_loop(Subject(each))}

    def __contains__(self, module: nn.Module) -> bool:
        return module is self._model or self.may_loop(module)

    def may_loop(self, module: nn.Module) -> bool:
        """Return whether a module is one of the model's, and may hold a hand-written loop."""
        return id(module) in self._looping

    @contextmanager
    def tapped(self, forwards: Tap, calls: Tap) -> Iterator[None]:
        """Send the entries' `forward` through one tap, and some whole calls through another.

        Those are the calls of which a class's `forward` would show only a part, or nothing.
        """
        kinds = {type(each) for each in (self._model, *self._looping.values())}
        owners = {defining_class(kind, "forward") for kind in kinds} - {nn.Module}
        wrappers: set[type] = {OptimizedModule}
        # Accelerate binds its own `forward` for mixed precision, and an adapter may use a hook.
        if "forward" in vars(self._model) or self._model._forward_hooks:
            wrappers.add(type(self._model))
        with ExitStack() as stack:
            for owner in owners:
                if inspect.isfunction(vars(owner)["forward"]):
                    stack.enter_context(tapping(owner, "forward", forwards))
            for wrapper in wrappers:
                stack.enter_context(tapping(wrapper, "__call__", calls))
            yield
