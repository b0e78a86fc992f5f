"""Timing, and the tables that the benchmarks print."""

import statistics
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch


def best_time(work: Callable[[], Any], least: float = 0.3) -> float:
    """The shortest of as many runs as fit in `least` seconds; one run, if that takes longer."""
    times: list[float] = []
    while sum(times) < least:
        start = time.perf_counter()
        work()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return min(times)


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def heading(title: str, *columns: str) -> None:
    print(f"\n{title}; threads: {torch.get_num_threads()}\n")
    row(*columns)
    print("|---" * len(columns) + "|")


def summary(ratios: dict[bool, list[float]]) -> None:
    for tuned, values in ratios.items():
        if values:
            mean, name = statistics.geometric_mean(values), "Tuned" if tuned else "Never tuned"
            print(
                f"\n{name}: geometric mean {mean:.2f}x, least {min(values):.2f}x, of {len(values)}"
            )


def chosen(cases: Iterable[Any]) -> Sequence[Any]:
    """The cases whose cells hold every word on the command line; "tuned" picks those tuned on."""
    return [c for c in cases if set(sys.argv[1:]) <= {*c.cells, "tuned" if c.tuned else "never"}]
