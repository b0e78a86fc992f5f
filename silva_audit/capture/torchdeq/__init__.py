"""Solves that a TorchDEQ core runs. Its solver call shows the closure, the start and the result."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import nn

from ..adapter import Adapter
from ..recorder import Recorder
from ..taps import Original, Tap, defining_class, tapping
from .following import Follower
from .noting import run_and_note, run_custom


def _reset_norms_and_masks(model: nn.Module) -> None:
    """Recompute normalised weights, which are stale after loading, and forget old masks."""
    if "torchdeq" in sys.modules:
        sys.modules["torchdeq"].core.reset_deq(model)


@contextmanager
def listen(recorder: Recorder) -> Iterator[None]:
    """Tell `recorder` of every solve of the model's TorchDEQ cores in the block."""
    library = sys.modules.get("torchdeq")
    cores = recorder.subject.modules_of(library.core.DEQBase) if library else []
    followers = {id(core): Follower(recorder, core) for core in cores}

    def hear(owner: type, forward: Original, core: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if id(core) not in followers or not recorder.is_active or recorder.is_solving:
            return forward(core, *args, **kwargs)
        if owner is not stock_class(core):
            return run_custom(recorder, forward, core, args, kwargs)
        if not recorder.wants_equilibrium:
            return run_and_note(recorder, forward, core, args, kwargs)
        return followers[id(core)].run(partial(forward, core), *args, **kwargs)

    # A user's `forward` may well go on to call TorchDEQ's.
    owners = {defining_class(type(core), "forward") for core in cores}
    owners.update(filter(None, map(stock_class, cores)))
    with ExitStack() as stack:
        for owner in owners:
            stack.enter_context(tapping(owner, "forward", Tap(partial(hear, owner))))
        yield


def stock_class(core: nn.Module) -> type | None:
    """Return the class of TorchDEQ's whose way to call its solver a core has kept, if it has."""
    library, owner = sys.modules["torchdeq"].core, defining_class(type(core), "_solve_fixed_point")
    return owner if owner in (library.DEQSliced, library.DEQIndexing) else None


ADAPTER = Adapter("torchdeq", listen, prepare=_reset_norms_and_masks, distribution="torchdeq")
