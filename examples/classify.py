"""The data split, the training loop and the last step that the examples share."""

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from silva_networks import (
    GraphTensorBatch,
    SolverConfig,
    load_tabular_dataset,
    tabular_to_silva_graph,
)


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


def iris() -> GraphTensorBatch:
    """The standardised flowers, each joined to its six nearest."""
    return tabular_to_silva_graph(
        load_tabular_dataset("iris"), k=6, normalize=True, undirected=True
    )


def _descend(
    model: nn.Module, outputs: Iterable[tuple[Tensor, Tensor]], steps: int, rate: float
) -> None:
    """AdamW over (logits, labels). Strong decay of the branches keeps each point contractive."""
    branches, others = [], []
    for name, parameter in model.named_parameters():
        recurrent = any(slot in name for slot in ("_network", "_term", "local"))
        (branches if recurrent else others).append(parameter)
    optimiser = torch.optim.AdamW(
        [{"params": branches, "weight_decay": 2.0}, {"params": others}], rate
    )
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    for logits, labels in outputs:
        optimiser.zero_grad()
        nn.functional.cross_entropy(logits, labels, label_smoothing=0.1).backward()
        optimiser.step()
        schedule.step()
    model.eval()


def fit(model: nn.Module, x: Tensor, y: Tensor, *, epochs: int, rate: float = 0.01) -> None:
    """Train on minibatches of rows."""
    batches = [rows for _ in range(epochs) for rows in torch.randperm(len(x)).split(128)]
    _descend(model, ((model(x[rows]), y[rows]) for rows in batches), len(batches), rate)


def fit_nodes(model: nn.Module, graph: GraphTensorBatch, *, steps: int = 60) -> None:
    """Train on the labels of 70% of the nodes, and print the accuracy on the others."""
    inputs, labels = graph.model_kwargs(), torch.as_tensor(graph.y)
    train, test = split(graph.num_entities, 0.3)
    _descend(model, ((model(**inputs)[train], labels[train]) for _ in range(steps)), steps, 0.03)
    print_accuracy(model(**inputs)[test], labels[test])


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
