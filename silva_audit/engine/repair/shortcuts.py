"""Standing in for the solvers of SILVA points and TorchDEQ cores, during a step of fine-tuning.

Their own solves are slow to differentiate, and TorchDEQ's has no gradient in eval mode.
"""

import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from silva_networks.field import Map
from silva_networks.packing import Packing
from silva_networks.solvers import Problem, SolverResult, observing

from ...capture.equilibrium import Equilibrium, Key
from ...capture.recorder import packed
from ...capture.taps import Original, Tap, tapping
from ...capture.torchdeq import stock_class

Shortcut = Callable[[Map, Tensor], Tensor]
"""Is given f and z0, and returns the state for the model to go on with."""
_CORE_ARGUMENTS = ("func", "z_star", "solver_kwargs", "sradius_mode", "backward_writer")


def has_shortcut(equilibrium: Equilibrium) -> bool:
    """Return whether `taking_shortcuts` can stand in for this solve."""
    return equilibrium.key[0] in ("silva", "torchdeq") and not equilibrium.nested


@contextmanager
def taking_shortcuts(root: nn.Module, shortcuts: Mapping[Key, Shortcut]) -> Iterator[None]:
    """Replace the solves with these keys in the block. The others run, and pass a gradient on."""
    solves = _Solves(root, shortcuts)
    with ExitStack() as stack:
        stack.enter_context(observing(solves.silva))
        # A user's own `forward` may take any arguments, so it runs as it is, and may call these.
        if torchdeq := sys.modules.get("torchdeq"):
            for owner in (torchdeq.core.DEQSliced, torchdeq.core.DEQIndexing):
                stack.enter_context(tapping(owner, "forward", Tap(solves.torchdeq)))
        yield


class _Solves:
    """Numbers the outermost solves of one pass, as the audit's adapters do."""

    def __init__(self, root: nn.Module, shortcuts: Mapping[Key, Shortcut]) -> None:
        self._modules = set(root.modules())
        self._shortcuts = shortcuts
        self._counts: Counter[str] = Counter()
        self._is_solving = False

    @contextmanager
    def _next(self, kind: str) -> Iterator[Shortcut | None]:
        """Yield the shortcut of the solve that runs in the block, if it has one."""
        if self._is_solving:
            yield None
            return
        self._is_solving = True
        try:
            yield self._shortcuts.get((kind, self._counts[kind]))
        finally:
            self._is_solving = False
            self._counts[kind] += 1

    def silva(self, problem: Problem) -> SolverResult:
        """Return the result of a solve that `silva_networks` was about to run."""
        with self._next("silva") as shortcut:
            if shortcut is None:
                return problem.run()
            z = shortcut(lambda z: problem.f(z.clone()), problem.z0)
        indexed = [z] * len(problem.config.indexing)
        return replace(_UNSOLVED, z=z, states=indexed, info={})

    def torchdeq(self, forward: Original, core: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Return the result of a call of one of TorchDEQ's own `forward` methods."""
        if core not in self._modules:
            return forward(core, *args, **kwargs)
        named = dict(zip(_CORE_ARGUMENTS, args, strict=False)) | kwargs
        func, z_star = named.pop("func"), named.pop("z_init" if "z_init" in named else "z_star")
        is_one = isinstance(z_star, Tensor)
        packing = Packing(z_star, None if is_one else 1)
        f = packed(func if is_one else lambda parts: func(*parts), packing)
        with self._next("torchdeq" if stock_class(core) else "custom core") as shortcut:
            if shortcut is not None:  # One step of its own gives the statistics their form.
                named["solver_kwargs"] = {**(named.get("solver_kwargs") or {}), "f_max_iter": 1}
            with torch.no_grad():
                states, info = forward(core, func, z_star, **named)
            if shortcut is None:
                z = f(packing.pack(states[-1]))
            else:
                z = shortcut(f, packing.pack(z_star))
        return [packing.unpack(z)], info


_UNSOLVED = SolverResult(torch.empty(0), [0.0], iterations=1, converged=True, solver="picard")
