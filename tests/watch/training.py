"""Small models that solve in each way that `watch` sees, and runs to compare."""

import random
import warnings
from contextlib import contextmanager, nullcontext

import numpy as np
import torch
import torchdeq
from torch import nn

from silva_audit import mark, watch
from silva_networks import SILVACortexLayer, SolverConfig

WIDTH = 8
KINDS = ["silva", "torchdeq", "marked"]
ALL_KINDS = [*KINDS, "unmarked"]


class Net(nn.Module):
    """z = tanh(body(z) + x), solved in one of the ways that `watch` sees."""

    def __init__(self, kind, body, solver="picard", steps=30):
        super().__init__()
        self.kind, self.steps = kind, steps
        self.head = nn.Sequential(nn.Dropout(0.2), nn.Linear(WIDTH, 1))
        if kind == "silva":
            self.point = SILVACortexLayer(
                input_encoder=nn.Identity(),
                activation=nn.Identity(),
                state_network=body,
                normalize=False,
                config=SolverConfig(
                    solver, alpha=1.0, max_iter=steps, tol=1e-5, stop_mode="relative"
                ),
            )
        else:
            self.body = body
        if kind == "torchdeq":
            self.point = torchdeq.get_deq(f_solver="fixed_point_iter", f_max_iter=steps, f_tol=1e-5)

    def forward(self, x):
        def f(z):
            return torch.tanh(self.body(z) + x)

        if self.kind == "silva":
            return self.head(self.point(x))
        z = start = torch.zeros_like(x)
        if self.kind == "torchdeq":
            return self.head(self.point(f, start)[0][-1])
        for _ in range(self.steps):
            z = f(z)
        if self.kind == "marked":
            mark(f, start, z, iterations=self.steps, name="point")
        return self.head(z)


def scaled(gain):
    body = nn.Linear(WIDTH, WIDTH, bias=False)
    body.weight.data = gain * torch.eye(WIDTH)
    return body


def train(model, steps=5, forward=None):
    optimiser = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(steps):
        optimiser.zero_grad()
        (model if forward is None else forward)(torch.randn(6, WIDTH)).square().mean().backward()
        optimiser.step()


def seed():
    torch.manual_seed(1)
    random.seed(1)
    np.random.seed(1)


def ending(model):
    """Everything that a run leaves behind, as tensors."""
    draws = torch.tensor([random.random(), np.random.random()], dtype=torch.float64)
    return [*model.state_dict().values(), torch.get_rng_state(), draws]


def watched_and_same(build, run=train, **options):
    """Return the monitor of a run, which must end as one without it does, bit for bit."""
    ends = []
    for is_watched in (False, True):
        seed()
        model = build()
        with watch(model, **options) if is_watched else nullcontext() as monitor:
            run(model)
        ends.append(ending(model))
    assert all(torch.equal(a, b) for a, b in zip(*ends, strict=True))
    return monitor


@contextmanager
def own_warnings():
    """Yield a list that has, after the block, the text of each warning by `watch`."""
    messages = []
    with warnings.catch_warnings(record=True, action="always") as caught:
        yield messages
    messages += [str(each.message) for each in caught if each.filename == "silva_audit.watch"]
