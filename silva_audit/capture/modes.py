"""Whether some code runs in train mode just as it does in eval mode.

`train()` only sets each module's `training` flag, and training also turns gradients on. Code that
asks about neither does the same in both modes, so it need not be run in both.
"""

import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import FrameType, ModuleType
from typing import Any, ClassVar

import torch
from torch import nn

from ..runtime.subject import Subject
from .dataflow.calls import is_users
from .equilibrium import Equilibrium
from .recorder import active_recorder
from .taps import defining_class

_TORCHS_LAYERS = "torch.nn.modules."
_TORCHDEQS_CORES = "torchdeq.core"
_DROPOUT_RATES: dict[type, str] = {
    **dict.fromkeys((nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d), "p"),
    **dict.fromkeys((nn.MultiheadAttention, nn.RNN, nn.GRU, nn.LSTM), "dropout"),
}
"""The layers whose mode only turns dropout on, with the attribute that holds its rate."""
_ABOUT_GRADIENTS = frozenset(("is_grad_enabled", "requires_grad", "grad_fn"))


class ModeReads:
    """When some module's `training` attribute, or torch's grad mode, was first read."""

    def __init__(self, subject: Subject) -> None:
        self._frozen = set(map(id, subject.frozen))
        self._first = math.inf
        """When a read first mattered, on the clock of a pass. At 0, it may bear on any solve."""
        self.chose_a_solver = False
        """Whether a TorchDEQ core read its own mode, which sets its steps and leaves f as it is."""
        self.asked_about_gradients = False
        """Whether the user's code may go otherwise with gradients on."""
        self.may_add_a_loop = False
        """Whether the user's code read a mode outside the solves that adapters know about."""

    @property
    def happened(self) -> bool:
        """Whether anything but a solver might have gone otherwise in train mode."""
        return self._first < math.inf

    def may_bear_on(self, solves: Sequence[Equilibrium]) -> bool:
        """Return whether the f of one of a pass's solves might be another in train mode."""
        return any(
            self.happened if solve.is_one_of_many else self._first <= solve.time for solve in solves
        )

    def note(self, module: nn.Module, name: str, reader: FrameType) -> None:
        """Note that some code has read a module's `training`, or the `__dict__` that holds it."""
        if name == "__dict__":
            if is_users(reader.f_code):
                self._note_users_read(reader)
            return
        rate = _DROPOUT_RATES.get(type(module))
        drops_nothing = rate and getattr(module, rate) == 0 and not is_users(reader.f_code)
        source = reader.f_globals.get("__name__", "")
        if source == _TORCHDEQS_CORES:
            self.chose_a_solver = True
        elif id(module) not in self._frozen and is_users(reader.f_code):
            self._note_users_read(reader)
        elif id(module) not in self._frozen and not drops_nothing:
            # One of torch's layers only changes what comes after it. Other code may go on solving.
            is_a_layer = source.startswith(_TORCHS_LAYERS)
            recorder = active_recorder()
            self._first = min(self._first, recorder.now if recorder and is_a_layer else 0)

    def note_grad_mode(self, reader: FrameType) -> None:
        """Note that some code has looked up `torch.is_grad_enabled`."""
        if is_users(reader.f_code):
            self._note_users_read(reader)

    def _note_users_read(self, reader: FrameType) -> None:
        self._first, recorder = 0, active_recorder()
        self.may_add_a_loop |= recorder is None or not recorder.is_solving
        # A read of a tensor's `requires_grad` cannot be seen, but the code that makes it names it.
        self.asked_about_gradients |= not _ABOUT_GRADIENTS.isdisjoint(reader.f_code.co_names)


class _WatchedTorch(ModuleType):
    """The class of the module `torch` while reads are noted.

    A wrapper of the function would outlive the block in whatever is imported or scripted in it.
    """

    reads: ClassVar[list[ModeReads]] = []

    @property
    def is_grad_enabled(self) -> Any:
        for each in self.reads:
            each.note_grad_mode(sys._getframe(1))
        return vars(self)["is_grad_enabled"]

    def __getattr__(self, name: str) -> Any:
        # Without a lookup of its own, Python 3.14 may read a module's dict past the property.
        return super().__getattribute__(name)


def has_plain_modes(subject: Subject) -> bool:
    """Return whether `train()` only sets flags, and `ModeReads` sees every read of those.

    That is not so under TorchScript, or where a module has a `train` method of its own.
    """
    modules = list(subject.root.modules())
    if any("train" in vars(module) for module in modules):
        return False
    return all(
        not hasattr(kind, "training")
        and defining_class(kind, "train") is nn.Module
        and defining_class(kind, "__getattribute__") in (nn.Module, object)
        and defining_class(kind, "__setattr__").__module__.startswith(_TORCHS_LAYERS)
        for kind in set(map(type, modules))
    )


@contextmanager
def noting_mode_reads(subject: Subject) -> Iterator[ModeReads]:
    """Yield what notes the block's reads of any module's mode, and of the grad mode."""
    reads = ModeReads(subject)
    # A watch may search while an audit runs the model.
    outer = nn.Module.__getattribute__

    def get_attribute(module: nn.Module, name: str) -> Any:
        if name in ("training", "__dict__"):
            reads.note(module, name, sys._getframe(1))
        return outer(module, name)

    base: Any = nn.Module
    base.__getattribute__ = get_attribute
    outer_class, torch.__class__ = type(torch), _WatchedTorch
    _WatchedTorch.reads.append(reads)
    try:
        yield reads
    finally:
        _WatchedTorch.reads.remove(reads)
        torch.__class__ = outer_class
        if outer is object.__getattribute__:
            del base.__getattribute__
        else:
            base.__getattribute__ = outer
