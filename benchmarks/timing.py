"""Timing, and the tables that the benchmarks print."""

import statistics
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

TURNS = 3
"""How often each side of a comparison is timed, however slow it is."""


def best_time(
    work: Callable[[], Any], least: float = 0.3, clock: Callable[[], float] = time.perf_counter
) -> float:
    """The shortest of as many runs as fit in `least` seconds; one run, if that takes longer."""
    times: list[float] = []
    while sum(times) < least:
        start = clock()
        work()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times.append(clock() - start)
    return min(times)


def cpu_time(work: Callable[[], Any], least: float = 0.03) -> float:
    """`best_time` in CPU seconds, which other processes do not add to. A GPU's is in wall time."""
    clock = time.perf_counter if torch.cuda.is_initialized() else time.process_time
    return best_time(work, least, clock)


def in_turns(timers: Sequence[Callable[[], float]]) -> list[float]:
    """The least result of each timer, when they take turns."""
    turns = [[timer() for timer in timers] for _ in range(TURNS)]
    return [min(times) for times in zip(*turns, strict=True)]


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def heading(title: str, *columns: str, threads: int | None = None) -> None:
    print(f"\n{title}; threads: {threads or torch.get_num_threads()}\n")
    row(*columns)
    print("|---" * len(columns) + "|")


def summary(ratios: dict[bool, list[float]]) -> None:
    for tuned, values in ratios.items():
        if values:
            mean, name = statistics.geometric_mean(values), "Tuned" if tuned else "Never tuned"
            spread = f"median {statistics.median(values):.2f}x, least {min(values):.2f}x"
            print(f"\n{name}: geometric mean {mean:.2f}x, {spread}, of {len(values)}")


def chosen(cases: Iterable[Any], words: Iterable[str] | None = None) -> Sequence[Any]:
    """The cases whose cells hold every word on the command line; "tuned" picks those tuned on."""
    wanted = set(sys.argv[1:] if words is None else words)
    found = [c for c in cases if wanted <= {*c.cells, "tuned" if c.tuned else "never"}]
    if not found:
        raise SystemExit(f"no case has all of these words: {' '.join(sorted(wanted))}")
    return found
