"""The transitions that solves and spectra are timed on. Any peer can load them."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from .timing import chosen


class Transition(nn.Module):
    """f(z) = tanh(gain * body(z) + x). The first axis of z indexes independent samples."""

    def __init__(self, body: nn.Module, x: Tensor) -> None:
        super().__init__()
        self.body, self.gain = body, 1.0
        self.x: Tensor
        self.register_buffer("x", x)

    def forward(self, z: Tensor) -> Tensor:
        return torch.tanh(torch.add(self.x, self.body(z), alpha=self.gain))

    def sample(self, index: int) -> Self:
        """The same map on one sample alone."""
        alone = type(self)(self.body, self.x[index : index + 1])
        alone.gain = self.gain
        return alone

    def residuals(self, z: Tensor) -> Tensor:
        with torch.no_grad():
            return (self(z) - z).flatten(1).norm(dim=1) / self(z).flatten(1).norm(dim=1)


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.inner, self.outer = nn.Linear(width, 3 * width), nn.Linear(width, width, bias=False)
        self.mix = nn.Linear(width, width, bias=False)

    def forward(self, z: Tensor) -> Tensor:
        q, k, v = self.inner(z).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        return self.outer(attended) + self.mix(z)


class GraphMean(nn.Module):
    """The mean over eight random neighbours, on one graph that all samples share."""

    def __init__(self, nodes: int, width: int) -> None:
        super().__init__()
        self.project = nn.Linear(width, width, bias=False)
        edges = torch.stack((torch.arange(nodes).repeat(4), torch.randint(nodes, (4 * nodes,))))
        edges = torch.cat((edges, edges.flip(0)), dim=1)
        weights = 1 / edges[0].bincount()[edges[0]]
        self.register_buffer(
            "mean", torch.sparse_coo_tensor(edges, weights, check_invariants=True).coalesce()
        )

    def forward(self, z: Tensor) -> Tensor:
        by_node = self.project(z).transpose(0, 1)
        return (self.mean @ by_node.flatten(1)).view(by_node.shape).transpose(0, 1)


BODIES: dict[str, Callable[..., nn.Module]] = {
    "dense": lambda width: nn.Linear(width, width, bias=False),
    "conv": lambda channels, *_: nn.Conv2d(channels, channels, 3, padding=1, bias=False),
    "attention": lambda _, width: Attention(width),
    "graph": GraphMean,
}


COLUMNS = ("Family", "State", "Radius", "Weights")


@dataclass(frozen=True)
class Case:
    family: str
    shape: tuple[int, ...]
    radius: float
    trained: bool
    tuned: bool

    @property
    def cells(self) -> list[str]:
        weights = "trained" if self.trained else "random"
        return [self.family, "x".join(map(str, self.shape)), f"{self.radius:g}", weights]


TUNED = {
    "dense": [(256, 64), (128, 512)],
    "conv": [(16, 8, 8, 8), (8, 16, 16, 16)],
    "attention": [(32, 8, 16), (8, 32, 64)],
    "graph": [(32, 30, 8), (1, 2000, 16)],
}
NEVER_TUNED = {
    "dense": [(100, 40), (48, 300)],
    "conv": [(24, 6, 10, 10), (6, 24, 12, 12)],
    "attention": [(20, 12, 24), (6, 48, 48)],
    "graph": [(20, 50, 12), (2, 900, 24)],
}
CASES = [
    Case(family, shape, radius, trained, shapes is TUNED)
    for shapes in (TUNED, NEVER_TUNED)
    for family in BODIES
    for shape in shapes[family]
    for radius in (0.5, 0.98)
    for trained in (False, True)
]


def chosen_cases() -> Sequence[Case]:
    """The cases that the command line names, or with no word a balanced half, and "all" for all.

    In that half every shape has both radii, one with trained weights and one with random ones.
    """
    words = sys.argv[1:]
    if words:
        return chosen(CASES, set(words) - {"all"})
    first_shapes = {shapes[0] for table in (TUNED, NEVER_TUNED) for shapes in table.values()}
    return [c for c in CASES if (c.trained == (c.radius > 0.9)) == (c.shape in first_shapes)]
