"""A pass that is steered to a state skips the rounds that it overwrites, and no others."""

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from silva_audit.capture.runner import Runner
from silva_audit.runtime.call import Call
from silva_audit.runtime.isolation import isolated
from silva_audit.runtime.subject import Subject

ROUNDS = 20


class Looped(nn.Module):
    """A contraction whose output is `read(iterates)`. With `last`, it ends on that state."""

    def __init__(self, read, tol=None):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.read, self.tol = nn.Linear(6, 6), read, tol

    def forward(self, x, last=None):
        iterates = [torch.zeros_like(x)]
        for _ in range(ROUNDS):
            iterates.append(torch.tanh(self.body(iterates[-1]) + x))
            if self.tol and (iterates[-1] - iterates[-2]).norm().item() < self.tol:
                break
        return self.read(iterates if last is None else [*iterates[:-2], last, last])


def steered(model):
    """Return the outputs for two other states, the true ones, and the products that they took."""
    subject, x = Subject(model), torch.randn(4, 6)
    with isolated(0, None), subject.borrowed(None):
        runner = Runner(subject, [], 0)
        like = runner.capture(Call((x,))).checked()
        (solve,) = like.equilibria
        states = [solve.z + 0.5, solve.z - 0.25]
        with FlopCounterMode(display=False) as counter:
            outputs = [runner.steered_output(like, solve, state) for state in states]
        products = counter.get_total_flops() / (2 * 4 * 6 * 6)
        return outputs, [model(x, state) for state in states], products


@pytest.mark.parametrize("tol", [None, 1e-5])
def test_the_overwritten_rounds_are_not_computed(tol):
    outputs, expected, products = steered(Looped(lambda zs: zs[-1].square(), tol))
    torch.testing.assert_close(outputs, expected)
    assert 0 < products < ROUNDS / 2


def on_another_course(zs):
    """Reads an earlier iterate only where the last is not the model's own."""
    return zs[-1] + zs[7] if (zs[-1].abs() > 1).any() else zs[-1].clone()


@pytest.mark.parametrize(
    "read",
    [
        lambda zs: zs[-1] + zs[7],
        lambda zs: zs[-1] + zs[7].sum().item(),
        lambda zs: zs[-1] + zs[7].tolist()[0][0],
        lambda zs: zs[-1] + float(zs[7].detach().numpy().sum()),
        lambda zs: zs[-1] + len(zs[7].relu().nonzero()),
        lambda zs: zs[-1] + torch.linalg.cholesky(zs[7] @ zs[7].T).shape[0],
        on_another_course,
    ],
)
def test_an_earlier_round_that_the_outputs_draw_on_is_computed(read):
    outputs, expected, _ = steered(Looped(read))
    torch.testing.assert_close(outputs, expected)
