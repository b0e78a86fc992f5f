"""Does `repair` turn trained models that fail their audit into passing ones, with the same answers?

    python -m benchmarks.repairs [NAME...]

Each model is trained, and repaired from its training inputs with the default settings and without
labels. Every figure is of samples that neither the training nor the repair saw.
"""

import sys
import time

import torch

from silva_audit import Settings, repair

from ..timing import heading, row
from .models import ENTRIES, Entry
from .running import SEED, measure, train

LEAST_CONVERGED, LARGEST_LOSS, ALLOWED_SECONDS = 0.99, 1.0, 60


def run(entry: Entry) -> bool:
    """Print a model's row, and return whether it failed its audit and then met every target."""
    torch.manual_seed(SEED)
    task, began = entry.task(), time.process_time()
    model = train(entry, task, lambda model, batch: task.loss(model(*batch.inputs), batch.labels))
    training = time.process_time() - began
    before = measure(model, task)
    began = time.process_time()
    result = repair(model, task.seen.inputs, Settings())
    seconds = time.process_time() - began
    result.apply(model)
    after = measure(model, task)
    targets = {
        "it did not fail": result.before.verdict == "fail" or before.converged < 1,
        "not repaired": result.succeeded,
        "convergence": after.converged >= LEAST_CONVERGED,
        "metric": before.score - after.score <= LARGEST_LOSS + 1e-4,
        "time": seconds <= max(training, ALLOWED_SECONDS),
    }
    missed = [name for name, is_met in targets.items() if not is_met]
    cures = [f"{result.steps} steps"] if result.weights else []
    cures += ["settings"] if result.changes else []
    row(
        entry.name,
        entry.kind,
        f"{before.converged:.1%} to {after.converged:.1%}",
        f"{before.score:.1f} to {after.score:.1f}",
        " and ".join(cures) or "none",
        f"{result.before.verdict} to {result.after.verdict}",
        f"{result.answers.agreement:.1%}" if task.metric == "accuracy" else "n/a",
        f"{100 * result.answers.loss:.2f}",
        "yes" if result.answers.held else "no",
        f"{training:.0f}",
        f"{seconds:.0f}",
        f"{result.seconds:.0f}",
        ", ".join(missed) or "none",
    )
    return not missed


def main() -> None:
    torch.set_num_threads(1)
    entries = [entry for entry in ENTRIES if entry.name in (sys.argv[1:] or [entry.name])]
    columns = ("Model", "Kind", "Converged", "Metric", "Cure", "Held-out audit", "Agreement")
    costs = ("Training, CPU s", "Repair, CPU s", "Repair, wall s")
    heading("Repair, on unseen samples", *columns, "Loss", "Held", *costs, "Targets missed")
    met = sum(map(run, entries))
    print(f"\n{met} of {len(entries)} met every target.")


if __name__ == "__main__":
    main()
