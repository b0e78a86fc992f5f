"""Each library's quickest right solve, or training step, over the same list of settings.

The search runs in the library's own worker, so the same code serves ours and 1.2.2. It enters the
winner for the race, which gives the time that counts.
"""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from .settings import BACKWARD_SOLVERS, SETTINGS, Setting, build_solver
from .timing import cpu_time, heading, row, summary
from .workers import PEERS, ROOT, enter, race, worker
from .workloads import Transition

RESIDUAL, GRADIENT_ERROR = 1e-5, 1e-3
_TOLERANCES = (1e-5, 7e-6, 5e-6, 3e-6, 1e-6)
_BACKWARD_TOLERANCES = (1e-2, 1e-3, 1e-4, 1e-5)
# A setting stays in the running within this factor of the best, plus the cost of a first call.
_CLOSE, _FIRST_CALL_SECONDS = 1.3, 0.02


class Job(Protocol):
    """What is solved. `module` holds its parameters."""

    module: nn.Module

    def solver(self, setting: Setting, library: str) -> Callable[[], Tensor]:
        """The call that is timed, which returns the solved state."""

    def trial(self, setting: Setting, library: str, on_call: Callable[[], None]) -> Tensor:
        """The solved state. `on_call` is called once for each call of f."""

    def residuals(self, z: Tensor) -> Tensor:
        """Each sample's relative residual."""


class Closure:
    """A transition that the solver can only call, on the whole batch."""

    def __init__(self, f: Transition) -> None:
        self.module, self.residuals = f, f.residuals

    def solver(self, setting: Setting, library: str) -> Callable[[], Tensor]:
        solve = build_solver(setting, library)
        return lambda: solve(self.module, torch.zeros_like(self.module.x))

    def trial(self, setting: Setting, library: str, on_call: Callable[[], None]) -> Tensor:
        with self.module.register_forward_hook(lambda *_: on_call()):
            return self.solver(setting, library)()


class Entry(NamedTuple):
    setting: Setting
    calls: int


class _Trial:
    """Counts the calls of f in one run, and ends the run once it is too slow to win."""

    def __init__(self, best_seconds: float) -> None:
        self._start, self._limit = time.process_time(), _CLOSE * best_seconds + _FIRST_CALL_SECONDS
        self.calls, self.seconds = 0, 0.0

    def __call__(self) -> None:
        self.calls, self.seconds = self.calls + 1, time.process_time() - self._start
        if self.seconds > self._limit:
            raise TimeoutError


def _right_settings(library: str, job: Job) -> Iterator[Entry]:
    """Each setting that is right and might be the fastest, at the loosest tolerance that is."""
    best_seconds = math.inf
    for untuned in SETTINGS[library]:
        for tol in _TOLERANCES:
            setting, trial = replace(untuned, tol=tol), _Trial(best_seconds)
            try:
                z = job.trial(setting, library, trial)
            except (TimeoutError, RuntimeError):  # A peer's Anderson can meet a singular matrix.
                break
            if job.residuals(z).max() <= RESIDUAL:
                best_seconds = min(best_seconds, trial.seconds)
                yield Entry(setting, trial.calls)
                break
            if trial.calls >= setting.budget - 1:
                break


def _enter_fastest(works: dict[Entry, Callable[[], Any]]) -> Entry | None:
    """Time every entry, and once more those that come close to the best."""
    if not works:
        return None
    seconds = {entry: cpu_time(work, 0.01) for entry, work in works.items()}
    close = [entry for entry in works if seconds[entry] < _CLOSE * min(seconds.values())]
    if len(close) > 1:
        seconds |= {entry: min(seconds[entry], cpu_time(works[entry], 0.01)) for entry in close}
    best = min(seconds, key=seconds.__getitem__)
    enter(works[best])
    return best


@torch.no_grad()
def fastest_solve(library: str, job: Job) -> Entry | None:
    entries = _right_settings(library, job)
    return _enter_fastest({e: torch.no_grad()(job.solver(e.setting, library)) for e in entries})


def gradient(module: nn.Module, solve: Callable[[], Tensor], target: Tensor) -> Tensor:
    module.zero_grad()
    (solve() - target).square().sum().backward()
    return torch.cat([parameter.grad.flatten() for parameter in module.parameters()])


def fastest_step(library: str, job: Job, target: Tensor, exact: Tensor) -> Entry | None:
    """The best forward solver, with each backward solver at the loosest tolerance that is right."""
    if (forward := fastest_solve(library, job)) is None:
        return None
    job.module.requires_grad_()
    works: dict[Entry, Callable[[], Any]] = {}
    for solver in BACKWARD_SOLVERS[library]:
        for tol in _BACKWARD_TOLERANCES:
            setting = replace(forward.setting, backward=solver, backward_tol=tol)
            step = partial(gradient, job.module, job.solver(setting, library), target)
            try:
                error = (step() - exact).norm()
            except RuntimeError:  # As above.
                break
            if error <= GRADIENT_ERROR * exact.norm():
                works[forward._replace(setting=setting)] = step
                break
    return _enter_fastest(works)


def print_contest(
    title: str,
    columns: Sequence[str],
    search: str,
    cases: Iterable[tuple[Any, tuple[Any, ...]]],
    peers: Sequence[str] = ("1.2.2", "TorchDEQ"),
) -> None:
    """Print our best entry and the best peer's, for each case and its arguments to `search`."""
    sides = ("Ours", "ms", "Forward calls", "Best peer", "ms", "Forward calls", "Ratio")
    heading(title, *columns, *sides, threads=1)
    ratios: dict[bool, list[float]] = {True: [], False: []}
    with ExitStack() as stack:
        workers = {
            library: stack.enter_context(worker(PEERS if library == "1.2.2" else ROOT))
            for library in ("ours", *peers)
        }
        for case, arguments in cases:
            entries = {
                library: entry
                for library, ask in workers.items()
                if (entry := ask(f"benchmarks.contest:{search}", library, *arguments))
            }
            if "ours" not in entries or len(entries) == 1:
                raise SystemExit(f"{' '.join(case.cells)}: right answers only from {[*entries]}")
            seconds = dict(zip(entries, race([workers[name] for name in entries]), strict=True))
            peer = min(peers, key=lambda library: seconds.get(library, math.inf))
            cells = []
            for library, prefix in (("ours", ""), (peer, f"{peer} ")):
                setting, calls = entries[library]
                cells += [f"{prefix}{setting}", f"{1e3 * seconds[library]:.2f}", calls]
            ratios[case.tuned].append(seconds[peer] / seconds["ours"])
            row(*case.cells, *cells, f"{ratios[case.tuned][-1]:.2f}x")
    summary(ratios)
