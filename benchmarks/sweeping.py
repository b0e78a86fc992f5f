"""A sweep of 16 checkpoints with two jobs against one, and the same sweep resumed."""

import tempfile
from pathlib import Path

import torch
from torch import nn

from silva_networks import SILVACortexLayer, SolverConfig

from .processes import COMMAND, cost
from .timing import heading, row

CHECKPOINTS, WIDTH, SAMPLES = 16, 512, 256


def save_run(folder: Path) -> None:
    torch.manual_seed(0)
    config = SolverConfig("anderson", alpha=1.0, max_iter=100, tol=1e-5, stop_mode="relative")
    body = nn.Linear(WIDTH, WIDTH)
    model = SILVACortexLayer(32, WIDTH, state_network=body, normalize=False, config=config)
    inputs = torch.randn(SAMPLES, 32)
    folder.mkdir()
    for epoch in range(CHECKPOINTS):
        body.weight.data *= 1.02
        torch.save({"model": model, "inputs": inputs}, folder / f"epoch{epoch}.pt")


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        save_run(folder / "run")
        one, two, resumed = (
            cost(COMMAND, "sweep", "run", "--jobs", jobs, "--out", jobs, folder=folder)
            for jobs in (1, 2, 2)
        )
        tables = {(folder / out / "sweep.csv").read_text() for out in "12"}
    title = f"{CHECKPOINTS} checkpoints of width {WIDTH}, {SAMPLES} samples, a thread a job"
    heading(title, "Sweep", "Seconds", "A checkpoint", "Cores busy", "Speed-up", "Target")
    for label, spent, target in (
        ("`--jobs 1`", one, ""),
        ("`--jobs 2`", two, "1.6x"),
        ("Again, nothing changed", resumed, ""),
    ):
        seconds = f"{spent.seconds:.1f}", f"{spent.seconds / CHECKPOINTS:.2f}"
        row(label, *seconds, f"{spent.cores:.2f}", f"{one.seconds / spent.seconds:.2f}x", target)
    print(f"\nThe same sweep.csv from both: {'yes' if len(tables) == 1 else 'NO'}")


if __name__ == "__main__":
    main()
