"""Naming the module in which two runs of f part ways."""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from silva_networks.packing import is_inexact
from silva_networks.precision import widened
from silva_networks.solvers.stopping import whole_norm

from ..capture.observed import observing_replays
from ..runtime.call import tensors_in
from ..runtime.subject import Subject
from . import tolerances as tol


@dataclass
class ModuleCall:
    """Copies of the floating-point tensors that went into a module and came out."""

    module: nn.Module
    given: list[Tensor]
    returned: list[Tensor]


Calls = dict[tuple[str, int], ModuleCall]


def module_calls(subject: Subject, run: Callable[[], object]) -> Calls:
    """Return the module calls that `run` makes, by path and occurrence, children first.

    Each operation of a replayed round counts as a call of the module that first ran it.
    """
    calls: Calls = {}
    counts: Counter[str] = Counter()
    pending: list[list[Tensor]] = []

    def copies(value: Any) -> list[Tensor]:
        return [tensor.clone() for tensor in tensors_in(value) if is_inexact(tensor)]

    def before(module: nn.Module, args: Any, kwargs: Any) -> None:
        pending.append(copies((args, kwargs)))

    def add(module: nn.Module, given: list[Tensor], result: Any) -> None:
        path = subject.paths.get(id(module), "")
        calls[path, counts[path]] = ModuleCall(module, given, copies(result))
        counts[path] += 1

    def after(module: nn.Module, args: Any, result: Any) -> None:
        add(module, pending.pop(), result)

    def replayed(module: nn.Module, given: list[Tensor], results: list[Tensor]) -> None:
        add(module, copies(given), results)

    with ExitStack() as hooks:
        hooks.enter_context(observing_replays(replayed))
        for module in subject.root.modules():
            if not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(after))
        run()
    return calls


def modules_called(subject: Subject, run: Callable[[], object]) -> list[nn.Module]:
    """Return the modules of `module_calls`, at a cost that does not grow with the model."""
    modules: list[nn.Module] = []

    def called(module: nn.Module, *_: object) -> None:
        if id(module) in subject.paths and not isinstance(module, torch.jit.ScriptModule):
            modules.append(module)

    def replayed(module: nn.Module, *_: object) -> None:
        modules.append(module)

    with observing_replays(replayed), nn.modules.module.register_module_forward_hook(called):
        run()
    return modules


def relative_gap(a: Tensor, b: Tensor) -> float:
    """Return |a - b| / max(|a|, |b|) over the entries that are finite in both."""
    if a.shape != b.shape:
        return 1.0
    if a.dtype == b.dtype and a.layout == b.layout == torch.strided and torch.equal(a, b):
        return 0.0
    a, b = (torch.view_as_real(x) if x.is_complex() else x for x in (a, b))
    known = a.isfinite() & b.isfinite()
    a, b = (widened(torch.where(known, x, 0)) for x in (a, b))
    gap = whole_norm(a - b)
    return gap / max(whole_norm(a), whole_norm(b)) if gap else 0.0


def culprits(
    first: Calls, second: Calls, gap: Callable[[Tensor, Tensor], float] = relative_gap
) -> dict[str, nn.Module]:
    """Return the innermost modules, by path, whose results differ far more than their arguments."""

    def worst(a: list[Tensor], b: list[Tensor]) -> float:
        return max((gap(x, y) for x, y in zip(a, b, strict=False)), default=0.0)

    blamed: dict[str, nn.Module] = {}
    for key, one in first.items():
        other, path = second.get(key), key[0]
        explained = any(inner.startswith(f"{path}.") or not path for inner in blamed)
        if other and not explained:
            moved = worst(one.returned, other.returned)
            if moved > max(tol.BLAME_FLOOR, tol.BLAME_GAIN * worst(one.given, other.given)):
                blamed[path] = one.module
    return blamed


def first_culprit(
    subject: Subject,
    runs: tuple[Callable[[], object], Callable[[], object]],
    gap: Callable[[Tensor, Tensor], float] = relative_gap,
) -> str | None:
    """Return the path of the first of the `culprits`, or `None` if no submodule is one."""
    blamed = culprits(module_calls(subject, runs[0]), module_calls(subject, runs[1]), gap)
    return next(iter(blamed), None) or None


def paths_of(subject: Subject, modules: list[nn.Module]) -> list[str | None]:
    """Return these modules' paths in the model, or `[None]` if none of them is in it."""
    paths: list[str | None] = [
        path for path, module in subject.root.named_modules() if module in modules
    ]
    return paths or [None]
