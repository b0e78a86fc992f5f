"""Each library's quickest right solve, or training step, over its solvers and settings.

`python -m benchmarks.contest` answers pickled requests with whichever `silva_networks` is first on
its path, so the same code times ours and 1.2.2.
"""

import math
import os
import pickle
import subprocess
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .timing import best_time
from .workloads import Transition

ROOT = Path(__file__).resolve().parents[1]
RESIDUAL, GRADIENT_ERROR = 1e-5, 1e-3
_TOLERANCES = (1e-5, 7e-6, 5e-6, 3e-6, 1e-6)
_BUDGET = 1500


class Entry(NamedTuple):
    seconds: float = math.inf
    name: str = "none"
    calls: int = 0


def _fastest(
    f: Transition,
    settings: Iterable[tuple[str, list[Callable[[int], Any]]]],
    right: Callable[[Any], bool],
) -> Entry:
    """Each setting runs at the loosest of its tolerances that is right. Picard comes first, and
    no other solver is given more calls of f than it took."""
    best, budget, calls = Entry(), _BUDGET, []
    for name, ladder in settings:
        for run in ladder:
            calls.clear()
            with f.register_forward_hook(lambda *_: calls.append(None)):
                try:
                    answer = run(budget)
                except RuntimeError:  # A peer's Anderson can meet a singular matrix.
                    break
            if right(answer):
                best = min(best, Entry(best_time(partial(run, budget), 0.15), name, len(calls)))
                budget = min(budget, len(calls) + 5) if "picard" in name else budget
            if right(answer) or len(calls) >= budget - 1:
                break
    return best


def _silva_configs(**common: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    common |= {"stop_mode": "relative", "anderson_batch_dims": 1}
    yield "picard", common
    for history, ridge in ((5, 1e-4), (5, 1e-10), (10, 1e-10)):
        yield (
            f"anderson({history}, {ridge:g})",
            common | {"solver": "anderson", "history": history, "ridge": ridge},
        )
    for history, dims in ((5, 1), (20, 0)):
        yield (
            f"broyden({history})",
            common | {"solver": "broyden", "history": history, "anderson_batch_dims": dims},
        )


def _silva_solve(f: Transition, options: dict[str, Any], budget: int) -> Tensor:
    import silva_networks as silva

    try:
        return silva.silva_deq(
            f, torch.zeros_like(f.x), config=silva.SolverConfig(max_iter=budget, **options)
        )
    except ValueError as error:  # 1.2.2's Broyden takes a batch only as one problem.
        raise RuntimeError from error


_TORCHDEQ = {
    "picard": ("fixed_point_iter", {}),
    "anderson(1e-4)": ("anderson", {}),
    "anderson(1e-10)": ("anderson", {"lam": 1e-10}),
    "broyden": ("broyden", {"LBFGS_thres": 20}),
}


def _torchdeq_solve(f: Transition, name: str, tol: float, budget: int, **backward: Any) -> Tensor:
    import torchdeq

    solver, options = _TORCHDEQ[name]
    core = torchdeq.get_deq(
        f_solver=solver, f_max_iter=budget, f_tol=tol, f_stop_mode="rel", **backward
    )
    return core.train(bool(backward))(f, torch.zeros_like(f.x), solver_kwargs=options)[0][-1]


def _solves(library: str, f: Transition) -> Iterator[tuple[str, Callable[..., Tensor]]]:
    """Each forward setting, as a function of the tolerance, the budget and backward options."""
    if library == "torchdeq":
        for name in _TORCHDEQ:
            yield name, partial(_torchdeq_solve, f, name)
    for name, options in _silva_configs() if library == "silva" else ():
        yield (
            name,
            lambda tol, budget, own=options, **backward: _silva_solve(
                f, own | backward | {"tol": tol}, budget
            ),
        )


@torch.no_grad()
def fastest_solve(library: str, f: Transition) -> Entry:
    settings = [
        (name, [partial(run, tol) for tol in _TOLERANCES]) for name, run in _solves(library, f)
    ]
    return _fastest(f, settings, lambda z: bool(f.residuals(z).max() <= RESIDUAL))


def gradient(f: Transition, solve: Callable[[], Tensor]) -> Tensor:
    f.zero_grad()
    (solve() - f.x.roll(1, -1)).square().sum().backward()
    return torch.cat([parameter.grad.flatten() for parameter in f.parameters()])


def fastest_step(library: str, f: Transition, exact: Tensor) -> Entry:
    """The best forward solver, with each backward solver at the loosest tolerance that is right."""
    forward = fastest_solve(library, f)
    solve = dict(_solves(library, f))[forward.name]
    f.requires_grad_()

    def step(solver: str, tol: float, _: int) -> Tensor:
        backward = {
            "ift": True,
            "b_solver": solver,
            "b_tol": tol,
            "b_stop_mode": "rel",
            "b_max_iter": 600,
        }
        if library == "silva":
            backward = {"backward_mode": "implicit", "backward_solver": solver, "backward_tol": tol}
            backward |= {"backward_stop_mode": "relative", "backward_max_iter": 600}
        return gradient(f, lambda: solve(RESIDUAL, _BUDGET, **backward))

    solvers = (
        ("gmres", "picard", "anderson") if library == "silva" else ("fixed_point_iter", "anderson")
    )
    ladders = [
        (f"{forward.name}, {s}", [partial(step, s, t) for t in (1e-2, 1e-3, 1e-4, 1e-5)])
        for s in solvers
    ]
    best = Entry()
    for ladder in ladders:
        best = min(
            best,
            _fastest(
                f, [ladder], lambda g: bool((g - exact).norm() <= GRADIENT_ERROR * exact.norm())
            ),
        )
    return best


@contextmanager
def contestants() -> Iterator[dict[str, Callable[..., Entry]]]:
    """A process for each library. Each takes the name of a function here, and its arguments."""
    if not (ROOT / ".peers" / "silva_networks").is_dir():
        raise SystemExit("silva-networks 1.2.2 is missing: run `make .peers/silva_networks`")
    workers = []

    def start(library: str, *path: Path) -> Callable[..., Entry]:
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, path))}
        command = [sys.executable, "-P", "-m", "benchmarks.contest"]
        workers.append(
            worker := subprocess.Popen(
                command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE
            )
        )

        def ask(function: str, *arguments: Any) -> Entry:
            pickle.dump((function, library, *arguments), worker.stdin)
            worker.stdin.flush()
            return Entry(*pickle.load(worker.stdout))

        return ask

    try:
        yield {
            "ours": start("silva", ROOT),
            "1.2.2": start("silva", ROOT / ".peers", ROOT),
            "TorchDEQ": start("torchdeq", ROOT),
        }
    finally:
        for worker in workers:
            worker.kill()


def _serve() -> None:
    warnings.simplefilter("ignore")
    answers, sys.stdout = sys.stdout.buffer, None  # TorchDEQ prints its settings.
    while True:
        function, *arguments = pickle.load(sys.stdin.buffer)
        pickle.dump(tuple(globals()[function](*arguments)), answers)
        answers.flush()


if __name__ == "__main__":
    _serve()
