"""A training step of each model family, beside silva-networks 1.2.2.

    make .peers/silva_networks
    python -m benchmarks.training [WORD ...]    # only the rows whose name has one of the words

Both libraries have the same import name, so each runs `training_worker.py` in a process of its own,
with the same weights, inputs, iterations and threads. Their steps alternate, so that a busy machine
slows both. A ratio is printed only if the outputs and the gradients agree.
"""

import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

ROOT = Path(__file__).resolve().parents[1]
AGREEMENT = 1e-3
ROUNDS = 5


@dataclass(frozen=True)
class Work:
    """`family` names a builder in the worker, and `sizes` are its arguments."""

    name: str
    family: str
    sizes: dict[str, Any]
    target: float
    tuned: bool = True


WORK = [
    Work("Image preset", "image", {"batch": 128, "side": 32, "width": 128}, 3),
    Work("Graph mean", "graph_mean", {"nodes": 20_000, "edges": 200_000, "width": 64}, 5),
    Work("Graph attention", "attention", {"nodes": 20_000, "edges": 200_000, "width": 64}, 3),
    Work("Mean field", "mean_field", {"graphs": 1_000, "nodes": 20_000, "width": 64}, 10),
    Work("Small cortex", "cortex", {"batch": 32, "width": 14, "depth": 10}, 1.5),
    Work("Image preset", "image", {"batch": 48, "side": 16, "width": 96}, 3, False),
    Work("Graph mean", "graph_mean", {"nodes": 7_000, "edges": 110_000, "width": 96}, 5, False),
    Work("Graph attention", "attention", {"nodes": 9_000, "edges": 60_000, "width": 96}, 3, False),
    Work("Mean field", "mean_field", {"graphs": 600, "nodes": 9_000, "width": 40}, 10, False),
    Work("Small cortex", "cortex", {"batch": 100, "width": 24, "depth": 2}, 1.5, False),
]


def _ask(worker: "subprocess.Popen[str]") -> float:
    """Have the worker go on, and return the number that it answers with."""
    assert worker.stdin and worker.stdout
    print(file=worker.stdin, flush=True)
    if not (answer := worker.stdout.readline()):
        raise SystemExit("a benchmark worker failed; its error is above")
    return float(answer)


def _disagreement(ours: dict[str, torch.Tensor], theirs: dict[str, torch.Tensor]) -> float:
    """The larger relative error, of the outputs or of the gradients."""
    errors = [(ours[key] - theirs[key]).norm() / theirs[key].norm() for key in theirs]
    return float(torch.stack(errors).max())


def measure(work: Work) -> tuple[float, float, float]:
    """Our best seconds a step, 1.2.2's, and how far the two answers differ."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        torch.save((work.family, work.sizes, torch.get_num_threads()), folder / "work.pt")
        workers = [
            stack.enter_context(
                subprocess.Popen(
                    [sys.executable, ROOT / "benchmarks" / "training_worker.py", name, library],
                    cwd=folder,
                    env={**os.environ, "PYTHONPATH": str(library)},
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    text=True,
                )
            )
            for name, library in (("ours", ROOT), ("theirs", ROOT / ".peers"))
        ]
        if len({_ask(worker) for worker in workers}) > 1:
            raise SystemExit(f"{work.name}: the two libraries ran different numbers of iterations")
        error = _disagreement(torch.load(folder / "ours.pt"), torch.load(folder / "theirs.pt"))
        if not error <= AGREEMENT:
            raise SystemExit(f"{work.name}: the two libraries differ by {error:.1e}")
        rounds = [[_ask(worker) for worker in workers] for _ in range(ROUNDS)]
    ours, theirs = map(min, zip(*rounds, strict=True))
    return ours, theirs, error


def main() -> None:
    if not (ROOT / ".peers" / "silva_networks").is_dir():
        raise SystemExit("silva-networks 1.2.2 is missing: run `make .peers/silva_networks`")
    words = sys.argv[1:] if __name__ == "__main__" else []
    print(f"Training step, forward and backward; threads: {torch.get_num_threads()}\n")
    print("| Work | Sizes | Tuned on | Ours, ms | 1.2.2, ms | Ratio | Target | Difference |")
    print("|---|---|---|---:|---:|---:|---:|---:|")
    for work in WORK:
        tuned = "yes" if work.tuned else "never"
        if words and not any(word.lower() in work.name.lower() for word in words):
            continue
        ours, theirs, error = measure(work)
        sizes = ", ".join(f"{name} {size:,}" for name, size in work.sizes.items())
        print(
            f"| {work.name} | {sizes} | {tuned} | {1e3 * ours:,.1f} | {1e3 * theirs:,.1f} "
            f"| {theirs / ours:.1f}x | {work.target:g}x | {error:.0e} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
