"""The models whose audits are timed. Their solves take `STEPS` steps."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torchdeq import get_deq

from silva_networks import GraphLocal, SILVACortexLayer, SolverConfig

STEPS = 25
CLASSES = 10
Built = tuple[nn.Module, tuple[Tensor, ...]]


def plain_steps(steps: int) -> SolverConfig:
    """Picard iteration with a tolerance that leaves it all of its steps."""
    return SolverConfig("picard", max_iter=steps, tol=2e-7, stop_mode="relative")


def scaled(module: nn.Module, gain: float) -> nn.Module:
    for parameter in module.parameters():
        if parameter.ndim > 1:
            parameter.data *= gain
    return module


def convolutional(rows: int, channels: int, side: int, gain: float = 1.0) -> Built:
    """A SILVA point round two 3 x 3 convolutions, which classifies images."""
    body = nn.Sequential(
        nn.Conv2d(channels, channels, 3, padding=1),
        nn.GroupNorm(4, channels),
        nn.ReLU(),
        scaled(nn.Conv2d(channels, channels, 3, padding=1), 0.8 * gain),
    )
    point = SILVACortexLayer(
        input_encoder=nn.Conv2d(1, channels, 3, padding=1),
        state_network=body,
        normalize=False,
        config=plain_steps(STEPS),
    )
    head = nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(4 * channels, CLASSES))
    return nn.Sequential(point, head), (torch.randn(rows, 1, side, side),)


class LoopedTransformer(nn.Module):
    """Transformer layers in a hand-written loop, with the tokens fed in at each step."""

    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.steps, self.embed = STEPS, nn.Embedding(100, width)
        blocks = (
            nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, batch_first=True)
            for _ in range(layers)
        )
        self.blocks, self.head = nn.Sequential(*blocks), nn.Linear(width, CLASSES)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embed(tokens)
        z = torch.zeros_like(x)
        for _ in range(self.steps):
            z = self.blocks(z + x)
        return self.head(z)


def transformer(rows: int, tokens: int, width: int, layers: int = 2) -> Built:
    return LoopedTransformer(width, layers), (torch.randint(100, (rows, tokens)),)


class NodeClassifier(nn.Module):
    """A SILVA point that averages over each node's neighbours."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.point = SILVACortexLayer(
            width,
            width,
            self_terms=scaled(nn.Linear(width, width), 1.15),
            local_terms=scaled(GraphLocal(width), 1.15),
            normalize=False,
            config=plain_steps(STEPS),
        )
        self.head = nn.Linear(width, CLASSES)

    def forward(self, x: Tensor, edge_index: Tensor, batch: Tensor | None = None) -> Tensor:
        return self.head(self.point(x, edge_index=edge_index, batch=batch))


def graphs(count: int, nodes: int, width: int) -> Built:
    """Random graphs with ten edges a node."""
    batch = torch.arange(count).repeat_interleave(nodes)
    edges = torch.randint(nodes, (2, 10 * count * nodes)) + nodes * batch.repeat(10)
    inputs = torch.randn(count * nodes, width), edges
    return NodeClassifier(width), inputs if count == 1 else (*inputs, batch)


class WithTorchDEQ(nn.Module):
    """A residual cell on signals, which TorchDEQ solves and differentiates implicitly."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.inject = nn.Conv1d(2, channels, 5, padding=2)
        self.first, self.second = (nn.Conv1d(channels, channels, 5, padding=2) for _ in range(2))
        self.norm, self.head = nn.GroupNorm(4, channels), nn.Linear(channels, CLASSES)
        self.deq = get_deq(f_solver="fixed_point_iter", f_max_iter=STEPS, f_tol=1e-7, ift=True)

    def forward(self, signals: Tensor) -> Tensor:
        x = 2 * self.inject(signals)

        def cell(z: Tensor) -> Tensor:
            return self.norm(z + x + self.second(nn.functional.gelu(self.first(z))))

        states, _ = self.deq(cell, torch.zeros_like(x))
        return self.head(states[-1].mean(2))


def signals(rows: int, channels: int, length: int) -> Built:
    return WithTorchDEQ(channels), (torch.randn(rows, 2, length),)


class DenseLoop(nn.Module):
    """One dense layer in a hand-written loop."""

    def __init__(self, width: int, steps: int) -> None:
        super().__init__()
        self.steps, self.body = steps, scaled(nn.Linear(width, width), 1.3)

    def forward(self, x: Tensor) -> Tensor:
        z = torch.zeros_like(x)
        for _ in range(self.steps):
            z = torch.tanh(self.body(z) + x)
        return z


def dense_loop(rows: int, width: int, steps: int = STEPS) -> Built:
    return DenseLoop(width, steps), (torch.randn(rows, width),)


def chain(points: int, rows: int, width: int) -> Built:
    """Dense SILVA points, each of which feeds the next."""
    layers = (
        SILVACortexLayer(
            width,
            width,
            state_network=nn.Linear(width, width),
            normalize=False,
            config=plain_steps(STEPS),
        )
        for _ in range(points)
    )
    return nn.Sequential(*layers), (torch.randn(rows, width),)


class Case(NamedTuple):
    """A model to audit. The audit was `tuned` on some, and never on the others."""

    name: str
    description: str
    build: Callable[[], Built]
    tuned: bool = False

    @property
    def cells(self) -> tuple[str]:
        return (self.name,)

    def built(self) -> Built:
        torch.manual_seed(0)
        model, inputs = self.build()
        return model.eval(), inputs


CASES = (
    Case("conv", "Convolutional, 24 x 48 x 28 x 28", lambda: convolutional(24, 48, 28), True),
    Case("tokens", "Two transformer layers, 12 x 96 x 128", lambda: transformer(12, 96, 128), True),
    Case("graph", "A graph, 30,000 x 32", lambda: graphs(1, 30_000, 32), True),
    Case("signals", "TorchDEQ on signals, 16 x 64 x 400", lambda: signals(16, 64, 400)),
    Case("images", "Convolutional, 40 x 32 x 20 x 20", lambda: convolutional(40, 32, 20, 1.1)),
    Case("long", "One transformer layer, 6 x 256 x 64", lambda: transformer(6, 256, 64, 1)),
    Case("graphs", "20 graphs, each 800 x 48", lambda: graphs(20, 800, 48)),
    Case("slow", "Stopped short, 16 x 32 x 20 x 20", lambda: convolutional(16, 32, 20, 1.7)),
    Case("dense", "A dense loop, 256 x 512", lambda: dense_loop(256, 512)),
)
