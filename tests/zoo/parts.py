"""What the zoo's models are built from."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from unittest import SkipTest

import torch
from torch import Tensor, nn

from silva_networks import SILVACortexLayer, SolverConfig, fixed_point

AMPLE = SolverConfig(max_iter=300, tol=1e-5, stop_mode="relative")
Built = tuple[nn.Module, Any]
"""A model and its inputs."""
Plant = Callable[[str, int], Built]
"""Builds a model in a host, at a width."""
Plants = dict[str, tuple[Plant, tuple[str, ...]]]
"""Plants by name, each with the hosts that it can grow in."""


@dataclass(frozen=True)
class Specimen:
    """`rule` is the one that the model must trip, or `None` for a healthy look-alike."""

    name: str
    rule: str | None
    build: Callable[[], Built]

    def made(self) -> Built:
        torch.manual_seed(sum(self.name.encode()))
        return self.build()


def require_torchscript() -> None:
    """Skip the running test under a torch that has dropped TorchScript, as 2.16 has."""
    if not hasattr(torch.jit, "script"):
        raise SkipTest("this torch has no TorchScript")


def linear(width: int, norm: float = 0.5) -> nn.Linear:
    """A random layer with this spectral norm."""
    layer = nn.Linear(width, width, bias=False)
    with torch.no_grad():
        layer.weight *= norm / torch.linalg.matrix_norm(layer.weight, 2)
    return layer


def matrix(weight: Tensor) -> nn.Linear:
    layer = nn.Linear(len(weight), len(weight), bias=False, dtype=weight.dtype)
    layer.weight.data = weight
    return layer


def with_eigenvalues(width: int, *outer: complex, bulk: float = 0.3) -> nn.Linear:
    """A normal matrix with these eigenvalues (and conjugates), and the rest within `bulk`."""
    blocks = [
        torch.tensor([[v.real, -v.imag], [v.imag, v.real]] if v.imag else [[v.real]])
        for v in map(complex, outer)
    ]
    rest = width - sum(map(len, blocks))
    basis = torch.linalg.qr(torch.randn(width, width))[0]
    core = torch.block_diag(*blocks, torch.linspace(-bulk, bulk, rest).diag())
    return matrix(basis @ core @ basis.T)


def sheared(width: int, shear: float) -> nn.Linear:
    """Radius 0.5, with one half of the state driving the other."""
    weight = torch.linspace(0.2, 0.5, width).diag()
    weight[0, -1] = shear
    return matrix(weight)


class Apply(nn.Module):
    """A function as a module."""

    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, z: Tensor) -> Tensor:
        return self.function(z)


class Cell(nn.Module):
    """f(z, x) = outer(body(z) + x)."""

    def __init__(self, body: nn.Module, outer: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.body, self.outer = body, outer

    def forward(self, z: Tensor, x: Tensor) -> Tensor:
        return self.outer(self.body(z) + x)


class Solved(nn.Module):
    """A cell under `fixed_point`."""

    def __init__(self, cell: Cell, config: SolverConfig) -> None:
        super().__init__()
        self.cell, self.config = cell, config

    def forward(self, x: Tensor) -> Tensor:
        return fixed_point(lambda z: self.cell(z, x), torch.zeros_like(x), self.config, 1).z


class Looped(nn.Module):
    """A cell in a hand-written loop, which `config` only describes."""

    most_steps = 60

    def __init__(self, cell: Cell, config: SolverConfig) -> None:
        super().__init__()
        self.cell, self.config = cell, config

    def forward(self, x: Tensor) -> Tensor:
        z, alpha = torch.zeros_like(x), self.config.alpha
        for _ in range(min(self.config.max_iter, self.most_steps)):
            z = (1 - alpha) * z + alpha * self.cell(z, x)
        return z


class WithTorchDEQ(nn.Module):
    """A cell under TorchDEQ, with implicit gradients unless `options` say otherwise."""

    def __init__(self, cell: Cell, config: SolverConfig, **options: Any) -> None:
        import torchdeq

        super().__init__()
        solver = "fixed_point_iter" if config.solver == "picard" else config.solver
        settings = {"f_tol": config.tol, "f_stop_mode": "rel", "ift": True, "b_max_iter": 200}
        self.cell, self.alpha = cell, config.alpha
        self.options = {"f_solver": solver, "f_max_iter": config.max_iter, **settings, **options}
        self.deq = torchdeq.get_deq(**self.options)

    def forward(self, x: Tensor) -> Tensor:
        damping = {"tau": self.alpha} if self.alpha != 1 else {}
        states, _ = self.deq(lambda z: self.cell(z, x), torch.zeros_like(x), solver_kwargs=damping)
        return states[-1]


def cortex(cell: Cell, config: SolverConfig) -> nn.Module:
    """The same cell as a SILVA point."""
    return SILVACortexLayer(
        input_encoder=nn.Identity(),
        state_network=cell.body,
        activation=nn.Identity(),
        output_activation=cell.outer,
        normalize=False,
        config=config,
    )


HOSTS: dict[str, Callable[[Cell, SolverConfig], nn.Module]] = {
    "cortex": cortex,
    "function": Solved,
    "loop": Looped,
    "torchdeq": WithTorchDEQ,
}


def identity(z: Tensor) -> Tensor:
    return z


def hosted(
    host: str,
    body: nn.Module,
    x: Tensor,
    config: SolverConfig = AMPLE,
    outer: Callable[[Tensor], Tensor] = torch.tanh,
) -> Built:
    return HOSTS[host](Cell(body, outer), config).to(x.dtype), x


def trained(model: nn.Module, x: Tensor, y: Tensor, steps: int = 40) -> Built:
    """The model after some steps of Adam on a classification task."""
    optimiser = torch.optim.AdamW(model.parameters(), lr=5e-3)
    for _ in range(steps):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimiser.step()
    return model.eval(), x
