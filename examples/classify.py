"""The data split, the training loop and the last step that the examples share."""

import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from silva_networks import SolverConfig, load_tabular_dataset


def output_folder() -> Path:
    """The folder named on the command line, or reports/."""
    folder = Path(sys.argv[1] if len(sys.argv) > 1 else "reports")
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def solver(name: str, alpha: float, **settings: Any) -> SolverConfig:
    """A solve that stops on each sample's relative residual, with budget to spare."""
    return SolverConfig(name, max_iter=200, tol=1e-5, alpha=alpha, stop_mode="relative", **settings)


def split(count: int, held_out: float) -> tuple[Tensor, Tensor]:
    """Row numbers for training and for testing."""
    order = torch.randperm(count, generator=torch.Generator().manual_seed(0))
    tested = round(count * held_out)
    return order[tested:], order[:tested]


def digits() -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Training pixels and labels, then test pixels and labels. Pixels are (n, 64), in [-1, 1]."""
    x, y = load_tabular_dataset("digits").tensors()
    train, test = split(len(x), 0.2)
    x = x / 8 - 1
    return x[train], y[train], x[test], y[test]


def fit(model: nn.Module, x: Tensor, y: Tensor, *, epochs: int, rate: float = 0.01) -> None:
    """Minibatch AdamW. Weight decay on the transitions is what keeps them contractive."""
    inner = {id(p) for name, p in model.named_parameters() if "state_network" in name}
    groups = [
        {"params": [p for p in model.parameters() if id(p) in inner], "weight_decay": 2.0},
        {"params": [p for p in model.parameters() if id(p) not in inner], "weight_decay": 0.01},
    ]
    optimiser = torch.optim.AdamW(groups, lr=rate)
    batches = [rows for _ in range(epochs) for rows in torch.randperm(len(x)).split(128)]
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, len(batches))
    for rows in batches:
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(x[rows]), y[rows], label_smoothing=0.1).backward()
        optimiser.step()
        schedule.step()
    model.eval()


def print_accuracy(logits: Tensor, labels: Tensor) -> None:
    print(f"test accuracy: {(logits.argmax(1) == labels).float().mean():.1%}")


def report(model: nn.Module, inputs: Any, name: str) -> None:
    """Audit the model, save NAME.html and NAME.json, and raise unless the verdict is a pass."""
    from silva_audit import audit

    outcome = audit(model, inputs)
    for suffix in ("html", "json"):
        outcome.save(output_folder() / f"{name}.{suffix}")
    print(f"verdict: {outcome.verdict}, see {output_folder() / name}.html")
    outcome.raise_for_verdict()
