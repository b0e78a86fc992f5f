"""A training step of each model family, beside silva-networks 1.2.2.

    make .peers/silva_networks
    python -m benchmarks.training [WORD ...]    # such as: graph_mean never

Both libraries have the same import name, so each runs `training_worker.py` in a process of its own,
with the same weights, inputs and iterations. A ratio is printed only if the outputs and the
gradients agree.
"""

from dataclasses import dataclass
from typing import Any

from .timing import chosen, heading, row
from .workers import PEERS, Worker, race, worker

AGREEMENT = 1e-3


@dataclass(frozen=True)
class Work:
    """`family` names a builder in the worker, and `sizes` are its arguments."""

    family: str
    sizes: dict[str, Any]
    target: float
    tuned: bool = True

    @property
    def cells(self) -> list[str]:
        return [self.family]


WORK = [
    Work("image", {"batch": 128, "side": 32, "width": 128}, 3),
    Work("graph_mean", {"nodes": 20_000, "edges": 200_000, "width": 64}, 5),
    Work("attention", {"nodes": 20_000, "edges": 200_000, "width": 64}, 3),
    Work("mean_field", {"graphs": 1_000, "nodes": 20_000, "width": 64}, 10),
    Work("cortex", {"batch": 32, "width": 14, "depth": 10}, 1.5),
    Work("image", {"batch": 48, "side": 16, "width": 96}, 3, False),
    Work("graph_mean", {"nodes": 7_000, "edges": 110_000, "width": 96}, 5, False),
    Work("attention", {"nodes": 9_000, "edges": 60_000, "width": 96}, 3, False),
    Work("mean_field", {"graphs": 600, "nodes": 9_000, "width": 40}, 10, False),
    Work("cortex", {"batch": 100, "width": 24, "depth": 2}, 1.5, False),
]


def measure(work: Work, sides: list[Worker]) -> tuple[float, float, float]:
    """Our best seconds a step, 1.2.2's, and how far the outputs or the gradients differ."""
    (our_steps, ours), (their_steps, theirs) = (
        ask("benchmarks.training_worker:answer", work.family, work.sizes) for ask in sides
    )
    if our_steps != their_steps:
        raise SystemExit(f"{work.family}: the two libraries ran different numbers of iterations")
    errors = [float((a - b).norm() / b.norm()) for a, b in zip(ours, theirs, strict=True)]
    if not all(error <= AGREEMENT for error in errors):
        raise SystemExit(f"{work.family}: the two libraries differ by {errors}")
    our_seconds, their_seconds = race(sides)
    return our_seconds, their_seconds, max(errors)


def main() -> None:
    columns = ("Tuned on", "Ours, ms", "1.2.2, ms", "Ratio", "Target", "Difference")
    heading("Training step, forward and backward", "Work", "Sizes", *columns, threads=1)
    with worker() as our_side, worker(PEERS) as their_side:
        for work in chosen(WORK):
            ours, theirs, error = measure(work, [our_side, their_side])
            sizes = ", ".join(f"{name} {size:,}" for name, size in work.sizes.items())
            times = (f"{1e3 * ours:,.1f}", f"{1e3 * theirs:,.1f}")
            lead = (f"{theirs / ours:.2f}x", f"{work.target:g}x")
            row(*work.cells, sizes, "yes" if work.tuned else "never", *times, *lead, f"{error:.0e}")


if __name__ == "__main__":
    main()
