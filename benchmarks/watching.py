"""What `watch` adds to training at its default `every`, and whether the weights stay the same.

Two copies of a model take their steps in turn, one of them watched, so that both meet the same
load on the machine. The times are CPU times. One step of each model, untimed, does the imports.
"""

import contextvars
import inspect
import time
import warnings
from collections.abc import Callable

import torch
import torchdeq
from torch import Tensor, nn

from silva_audit import mark, watch
from silva_networks import SILVACortexLayer, SolverConfig

from .timing import heading, row

STEPS = inspect.signature(watch).parameters["every"].default
WIDTH, BATCH = 128, 64


def silva(solver: str, encoder: nn.Module, body: nn.Module) -> nn.Module:
    config = SolverConfig(solver, alpha=1.0, max_iter=60, tol=1e-4, stop_mode="relative")
    return SILVACortexLayer(
        input_encoder=encoder, state_network=body, normalize=False, config=config
    )


def dense() -> nn.Module:
    return nn.Linear(WIDTH, WIDTH)


class TorchDEQ(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder, self.body = dense(), dense()
        self.deq = torchdeq.get_deq(f_solver="anderson", f_tol=1e-3, f_max_iter=30, ift=True)

    def forward(self, x: Tensor) -> Tensor:
        u = self.encoder(x)
        return self.deq(lambda z: torch.tanh(self.body(z) + u), torch.zeros_like(u))[0][-1]


class Loop(nn.Module):
    def __init__(self, is_marked: bool) -> None:
        super().__init__()
        self.is_marked = is_marked
        self.encoder, self.body = dense(), dense()

    def forward(self, x: Tensor) -> Tensor:
        u = self.encoder(x)

        def f(z: Tensor) -> Tensor:
            return torch.tanh(self.body(z) + u)

        z = start = torch.zeros_like(u)
        for _ in range(30):
            z = f(z)
        return mark(f, start, z, iterations=30) if self.is_marked else z


CASES: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "SILVA, Picard": (lambda: silva("picard", dense(), dense()), (BATCH, WIDTH)),
    "SILVA, Anderson": (lambda: silva("anderson", dense(), dense()), (BATCH, WIDTH)),
    "SILVA, convolutional": (
        lambda: silva("picard", nn.Conv2d(1, 16, 3, padding=1), nn.Conv2d(16, 16, 3, padding=1)),
        (32, 1, 8, 8),
    ),
    "TorchDEQ, Anderson": (TorchDEQ, (BATCH, WIDTH)),
    "Marked loop, unrolled": (lambda: Loop(True), (BATCH, WIDTH)),
    "Marked loop, a batch of 256": (lambda: Loop(True), (256, WIDTH)),
    "Unmarked loop, unrolled": (lambda: Loop(False), (BATCH, WIDTH)),
    "Unmarked loop, a batch of 256": (lambda: Loop(False), (256, WIDTH)),
}


class Training:
    """A run in a context of its own, which is as far as a `watch` reaches."""

    def __init__(self, build: Callable[[], nn.Module]) -> None:
        torch.manual_seed(0)
        self.model, self.context, self.seconds = build(), contextvars.Context(), 0.0
        self.optimiser = torch.optim.Adam(self.model.parameters(), 1e-4)

    def step(self, x: Tensor) -> None:
        began = time.process_time()
        self.context.run(self._learn, x)
        self.seconds += time.process_time() - began

    def _learn(self, x: Tensor) -> None:
        self.optimiser.zero_grad()
        (self.model(x) - 0.5).square().mean().backward()
        self.optimiser.step()


def compare(build: Callable[[], nn.Module], shape: tuple[int, ...], steps: int) -> list[object]:
    plain, watched = Training(build), Training(build)
    block = watch(watched.model)
    monitor = watched.context.run(block.__enter__)
    for step in range(steps):
        x = torch.randn(shape)
        for training in (plain, watched)[:: 1 if step % 2 else -1]:
            training.step(x)
    watched.context.run(block.__exit__, None, None, None)
    same = all(map(torch.equal, plain.model.parameters(), watched.model.parameters()))
    return [
        f"{1e3 * plain.seconds / steps:.2f}",
        f"{1e3 * watched.seconds / steps:.2f}",
        f"{watched.seconds / plain.seconds - 1:.1%}",
        monitor.frame.damped_radius.count(),
        "yes" if same else "NO",
    ]


def main() -> None:
    warnings.simplefilter("ignore")
    for case in CASES.values():
        compare(*case, steps=1)
    columns = ("ms a step", "Watched", "Added (target 5%)", "Radii", "Same weights")
    heading(f"`watch` over {STEPS} steps", "Model", *columns)
    for name, case in CASES.items():
        row(name, *compare(*case, steps=STEPS))


if __name__ == "__main__":
    main()
