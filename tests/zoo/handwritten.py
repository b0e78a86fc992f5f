"""Equilibrium models as their authors write them, and look-alikes that have no equilibrium.

Each model's `transition(x)` is its f and start, which only the tests' oracle calls.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from .parts import Cell, linear, require_torchscript

WIDTH = 10
Map = Callable[[Any], Any]


def picard(f: Map, z: Tensor, alpha: float = 1.0) -> Tensor:
    for _ in range(200):
        following = z + alpha * (f(z) - z)
        if (following - z).norm() < 1e-6 * following.norm():
            break
        z = following
    return z


def anderson(f: Map, z: Tensor, memory: int = 4) -> tuple[Tensor, list[float]]:
    """Keeps its iterates in buffers that it overwrites, and returns a view of one."""
    states, images = z.new_zeros(2, len(z), memory, z[0].numel())
    states[:, 0], history = z.flatten(1), []
    for k in range(40):
        slot, n = k % memory, min(k + 1, memory)
        images[:, slot] = f(states[:, slot].view_as(z)).flatten(1)
        residuals = images[:, :n] - states[:, :n]
        history.append(float(residuals[:, slot].norm() / images[:, slot].norm()))
        if history[-1] < 1e-6:
            break
        gram = (residuals @ residuals.mT).double()
        gram = gram / gram.amax((1, 2), keepdim=True).clamp(min=1e-30) + 1e-6 * torch.eye(n)
        weights = torch.linalg.solve(gram, gram.new_ones(len(z), n))
        weights = (weights / weights.sum(1, keepdim=True)).to(z.dtype)
        states[:, (k + 1) % memory] = (weights[:, None] @ images[:, :n])[:, 0]
    return states[:, slot].view_as(z), history


def broyden(f: Map, z: Tensor) -> dict[str, Tensor]:
    """Works on the root function, through a helper, and returns a dict."""

    def root(y: Tensor) -> Tensor:
        return f(y) - y

    def move(y: Tensor, step: Tensor) -> tuple[Tensor, Tensor]:
        return y + step, root(y + step)

    inverse, g = torch.eye(z.shape[1]).repeat(len(z), 1, 1), root(z)
    for _ in range(40):
        step = (inverse @ g[..., None])[..., 0]
        z, following = move(z, step)
        if following.norm() < 1e-6 * z.norm():
            break
        image = inverse @ (g - following)[..., None]
        update = (step[..., None] - image) @ (step[:, None] @ inverse) / (step[:, None] @ image)
        inverse, g = inverse + update.nan_to_num(0, 0, 0), following
    return {"result": z}


def heavy_ball(g: Map, z: Tensor) -> Tensor:
    step = torch.zeros_like(z)
    for _ in range(50):
        step = g(z) + 0.1 * step
        z = z + step
    return z


class Base(nn.Module):
    alpha = 1.0

    def __init__(self) -> None:
        super().__init__()
        self.cell = Cell(
            nn.Sequential(linear(WIDTH, 0.9), nn.Tanh(), linear(WIDTH, 0.9)), torch.tanh
        )
        self.head = nn.Linear(WIDTH, WIDTH)

    def inputs(self) -> Any:
        return torch.randn(5, WIDTH)

    def transition(self, x: Tensor) -> tuple[Map, Any]:
        return lambda z: self.cell(z, x), torch.zeros_like(x)

    def forward(self, x: Tensor) -> Any:
        return picard(*self.transition(x))


class DampedClosure(Base):
    alpha = 0.4

    def forward(self, x: Tensor) -> Tensor:
        # x is rebound, so after this pass the closure is another map.
        x = picard(lambda z: torch.tanh(self.cell.body(z) + x), torch.zeros_like(x), self.alpha)
        return self.head(x)


class AndersonWithHook(Base):
    """The usual DEQ: solve without a graph, take one more step, and fix the gradient in a hook."""

    def forward(self, x: Tensor) -> Tensor:
        with torch.no_grad():
            z, _ = anderson(lambda z: self.cell(z, x), torch.zeros_like(x))
        z = self.cell(z, x)
        if self.training:
            leaf = z.detach().requires_grad_()
            image = self.cell(leaf, x)

            def adjoint(g: Tensor) -> Tensor:
                return picard(lambda u: g + torch.autograd.grad(image, leaf, u, True)[0], g)

            if z.requires_grad:
                z.register_hook(adjoint)
        return self.head(z)


class BroydenOnMethod(Base):
    def step(self, z: Tensor, x: Tensor) -> Tensor:
        return torch.tanh(self.cell.body(z) + x)

    def forward(self, x: Tensor) -> Tensor:
        with torch.no_grad():
            z = broyden(partial(self.step, x=x), torch.zeros_like(x))["result"]
        return self.head(self.step(z, x))


class RootFunction(Base):
    """The solver is handed f(z) - z, whose zero it finds."""

    def forward(self, x: Tensor) -> Tensor:
        return heavy_ball(lambda z: self.cell(z, x) - z, torch.zeros_like(x))


class InlineMethod(Base):
    alpha = 0.7

    def update(self, x: Tensor, z: Tensor) -> Tensor:
        return torch.tanh(self.cell.body(z) + x)

    def damped(self, x: Tensor, z: Tensor) -> Tensor:
        return 0.3 * z + 0.7 * self.update(x, z)

    def forward(self, x: Tensor) -> Tensor:
        z = x.clone()
        for _ in range(60):
            z = self.damped(x, z)
        return self.head(z)


class InjectedBetweenCalls(Base):
    def transition(self, x: Tensor) -> tuple[Map, Any]:
        return lambda z: self.cell.body(z + x), torch.zeros_like(x)

    def forward(self, x: Tensor) -> Tensor:
        z = torch.zeros_like(x)
        for _ in range(40):
            z = self.cell.body(z + x)
        return z


class ResidualSteps(Base):
    def velocity(self, z: Tensor, x: Tensor) -> Tensor:
        return self.cell(z, x) - 1.5 * z

    def transition(self, x: Tensor) -> tuple[Map, Any]:
        return lambda z: z + 0.5 * self.velocity(z, x), torch.zeros_like(x)

    def forward(self, x: Tensor) -> Tensor:
        z = torch.zeros_like(x)
        for _ in range(40):
            z = z + 0.5 * self.velocity(z, x)
        return z


class Lstm(Base):
    def __init__(self) -> None:
        super().__init__()
        self.cell = nn.LSTMCell(WIDTH, 6)

    def transition(self, x: Tensor) -> tuple[Map, Any]:
        return lambda state: self.cell(x, tuple(state)), (x.new_zeros(len(x), 6),) * 2

    def forward(self, x: Tensor) -> Tensor:
        state = (x.new_zeros(len(x), 6),) * 2
        for _ in range(150):
            state = self.cell(x, state)
        return state[0]


class Multiscale(Base):
    def __init__(self) -> None:
        super().__init__()
        self.down, self.same = nn.Conv2d(2, 3, 2, stride=2), nn.Conv2d(2, 2, 3, padding=1)
        self.up = nn.ConvTranspose2d(3, 2, 2, stride=2)

    def inputs(self) -> Any:
        return torch.randn(5, 2, 4, 4)

    def fuse(self, fine: Tensor, coarse: Tensor, x: Tensor) -> list[Tensor]:
        return [torch.tanh(self.same(fine) + self.up(coarse) + x), torch.tanh(self.down(fine))]

    def transition(self, x: Tensor) -> tuple[Map, Any]:
        return lambda z: self.fuse(*z, x), [torch.zeros_like(x), x.new_zeros(len(x), 3, 2, 2)]

    def forward(self, x: Tensor) -> Tensor:
        z = self.transition(x)[1]
        for _ in range(60):
            z = self.fuse(*z, x)
        return z[1].flatten(1)


class Complex(Base):
    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(WIDTH, WIDTH, 2) / 7)

    def transition(self, x: Tensor) -> tuple[Map, Any]:
        def f(z: Tensor) -> Tensor:
            mixed = z @ torch.view_as_complex(self.weight) + x
            return mixed / (1 + mixed.abs())

        return f, torch.zeros_like(x) * 1j


class FeaturesFirst(Base):
    axis = 1

    def transition(self, x: Tensor) -> tuple[Map, Any]:
        weight = self.cell.body[0].weight
        return lambda z: torch.tanh(weight @ z + x.T), torch.zeros_like(x.T)


class Attention(Base):
    """Tokens first, samples second."""

    axis = 1

    def __init__(self) -> None:
        super().__init__()
        self.attention = nn.MultiheadAttention(WIDTH, 2)

    def inputs(self) -> Any:
        return torch.randn(5, 3, WIDTH)

    def transition(self, x: Tensor) -> tuple[Map, Any]:
        x = x.transpose(0, 1)
        return lambda z: torch.tanh(self.attention(z, z, z, need_weights=False)[0] + x), x * 0


class LoopedTransformer(Base):
    def __init__(self) -> None:
        super().__init__()
        self.block = nn.TransformerEncoderLayer(WIDTH, 2, 16, dropout=0.0, batch_first=True)

    def inputs(self) -> Any:
        return 3 * torch.randn(5, 3, WIDTH)

    def transition(self, x: Tensor) -> tuple[Map, Any]:
        return lambda z: self.block(z + x), torch.zeros_like(x)

    def forward(self, x: Tensor) -> Tensor:
        z = torch.zeros_like(x)
        for _ in range(50):
            z = self.block(z + x)
        return z


class SparseGraph(Base):
    axis = None

    def __init__(self) -> None:
        super().__init__()
        ring = torch.eye(5).roll(1, 0)
        self.register_buffer("adjacency", ((ring + ring.T) / 2).to_sparse_csr())

    def transition(self, x: Tensor) -> tuple[Map, Any]:
        return lambda z: torch.tanh(self.adjacency @ self.cell.body(z) + x), torch.zeros_like(x)


class Geometric(Base):
    axis = None

    def __init__(self) -> None:
        require_torchscript()  # PyG 2.8 cannot be imported without it.
        from torch_geometric.nn import GCNConv

        super().__init__()
        self.convolution = GCNConv(WIDTH, WIDTH)
        self.convolution.lin.weight.data /= 2

    def inputs(self) -> Any:
        return torch.randn(5, WIDTH), torch.tensor([[0, 1, 2, 3, 4, 1], [1, 2, 3, 4, 0, 0]])

    def transition(self, x: Tensor, edges: Tensor) -> tuple[Map, Any]:
        return lambda z: torch.tanh(self.convolution(z, edges) + x), torch.zeros_like(x)

    def forward(self, x: Tensor, edges: Tensor) -> Tensor:
        return picard(*self.transition(x, edges))


class Flow(Base):
    def inputs(self) -> Any:
        return torch.randn(5, 2, 3, 3)

    def transition(self, x: Tensor) -> tuple[Map, Any]:
        def f(flow: Tensor) -> Tensor:
            grid = 0.1 * flow.permute(0, 2, 3, 1) + 0.4
            return torch.tanh(functional.grid_sample(x, grid, align_corners=True) + x)

        return f, torch.zeros_like(x)


class InPlace(Base):
    def step(self, z: Tensor, x: Tensor) -> Tensor:
        return self.cell.body(z.mul_(0.9)).add_(x).relu_()

    def transition(self, x: Tensor) -> tuple[Map, Any]:
        return lambda z: self.step(z.clone(), x), torch.zeros_like(x)

    def forward(self, x: Tensor) -> Tensor:
        z = torch.zeros_like(x)
        for _ in range(40):
            z = self.step(z, x).clone()
        return z


class Checkpointed(Base):
    def forward(self, x: Tensor) -> Tensor:
        return picard(lambda z: checkpoint(self.cell, z, x, use_reentrant=False), x * 0)


class Compiled(Base):
    def __init__(self) -> None:
        super().__init__()
        self.fast = torch.compile(self.cell, backend="eager")

    def forward(self, x: Tensor) -> Tensor:
        return picard(lambda z: self.fast(z, x), torch.zeros_like(x))


class _Implicit(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, cell: nn.Module, x: Tensor) -> Tensor:
        return picard(lambda z: cell(z, x), torch.zeros_like(x))


class InsideCustomFunction(Base):
    def forward(self, x: Tensor) -> Tensor:
        return self.head(_Implicit.apply(self.cell, x))


class SpreadOverStatements(Base):
    """No one callable is its transition."""

    def forward(self, x: Tensor) -> Tensor:
        z = torch.zeros_like(x)
        for _ in range(30):
            hidden = self.cell.body(z)
            z = torch.tanh(hidden + x)
        return z


class BareOperations(Base):
    """It calls nothing but torch."""

    def transition(self, x: Tensor) -> tuple[Map, Any]:
        return lambda z: torch.tanh(z @ self.cell.body[0].weight + x), torch.zeros_like(x)

    def forward(self, x: Tensor) -> Tensor:
        z, weight = torch.zeros_like(x), self.cell.body[0].weight
        for _ in range(60):
            z = torch.tanh(z @ weight + x)
        return z


SOLVING = (
    SpreadOverStatements,
    BareOperations,
    DampedClosure,
    AndersonWithHook,
    BroydenOnMethod,
    InlineMethod,
    InjectedBetweenCalls,
    ResidualSteps,
    Lstm,
    Multiscale,
    Complex,
    FeaturesFirst,
    Attention,
    LoopedTransformer,
    SparseGraph,
    Geometric,
    Flow,
    InPlace,
    Checkpointed,
    Compiled,
    InsideCustomFunction,
)


class FeedForward(Base):
    def __init__(self) -> None:
        super().__init__()
        self.layers, self.activation = nn.ModuleList(linear(WIDTH) for _ in range(8)), nn.Tanh()

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = self.activation(layer(x))
        return x


class Recurrent(Base):
    def inputs(self) -> Any:
        return torch.randn(5, 12, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        z = torch.zeros_like(x[:, 0])
        for t in range(x.shape[1]):
            z = self.cell(z, x[:, t])
        return z


class RecurrentOverPadding(Recurrent):
    def inputs(self) -> Any:
        return functional.pad(super().inputs(), (0, 0, 0, 30))


class RecurrentByIndex(Recurrent):
    def forward(self, x: Tensor) -> Tensor:
        def step(z: Tensor, t: int) -> Tensor:
            return torch.tanh(self.cell.body(z) + x[:, t])

        z = torch.zeros_like(x[:, 0])
        for t in range(x.shape[1]):
            z = step(z, t)
        return z


class BuiltInRecurrent(Recurrent):
    def __init__(self) -> None:
        super().__init__()
        self.cell = nn.GRU(WIDTH, WIDTH, batch_first=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.cell(x)[0]


class SharedEncoder(Recurrent):
    def forward(self, x: Tensor) -> Tensor:
        return torch.stack([self.head(view) for view in x.unbind(1)]).mean(0)


class ChangingStep(Base):
    """A loop that may be a solve, though no two of its rounds apply the same map."""

    def forward(self, x: Tensor) -> Tensor:
        z = torch.zeros_like(x)
        for k in range(30):
            z = torch.tanh(self.cell.body(z) + x / (k + 1))
        return z


NOT_SOLVING = (
    ChangingStep,
    FeedForward,
    Recurrent,
    RecurrentOverPadding,
    RecurrentByIndex,
    BuiltInRecurrent,
    SharedEncoder,
)
