"""A solve to 1e-5 relative residual in every sample, beside the best solver of either peer.

python -m benchmarks.solves [WORD ...]
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from .contest import contestants
from .prepare import prepared
from .timing import best_time, chosen, heading, row, summary
from .workloads import CASES, Case


def race(
    title: str, function: str, cases: Iterable[Case], arguments: Callable[[Case], tuple[Any, ...]]
) -> None:
    """Print each library's best entry for each case."""
    columns = ("Ours", "ms", "Calls of f", "In f", "Best peer", "ms", "Calls of f", "Ratio")
    heading(title, "Family", "State", "Radius", "Weights", *columns)
    ratios: dict[bool, list[float]] = {True: [], False: []}
    with contestants() as libraries:
        for case in cases:
            (f, z), given = prepared(case), arguments(case)
            entries = {name: ask(function, *given) for name, ask in libraries.items()}
            ours = entries.pop("ours")
            peer, theirs = min(entries.items(), key=lambda item: item[1])
            with torch.no_grad():
                share = ours.calls * best_time(lambda f=f, z=z: f(z), 0.05) / ours.seconds
            ratios[case.tuned].append(theirs.seconds / ours.seconds)
            own = (ours.name, f"{1e3 * ours.seconds:.2f}", ours.calls, f"{share:.0%}")
            other = (f"{peer} {theirs.name}", f"{1e3 * theirs.seconds:.2f}", theirs.calls)
            row(*case.cells, *own, *other, f"{ratios[case.tuned][-1]:.2f}x")
    summary(ratios)


def main() -> None:
    race("Solves", "fastest_solve", chosen(CASES), lambda case: prepared(case)[:1])


if __name__ == "__main__":
    main()
