"""The training penalty, against its formula and in a training run."""

import math

import pytest
import torch

from silva_audit import AuditError, penalise
from silva_networks import convergence_penalty
from tests.repair import slow


def test_the_penalty_and_its_gradient_follow_the_formula():
    """For f(z) = a z + 1 from 0, step n has the relative residual a^(n-1) (1 - a) / (1 - a^n)."""
    a = torch.tensor([[0.1], [0.8]], dtype=torch.float64, requires_grad=True)
    penalty = convergence_penalty(lambda z: a * z + 1, torch.zeros(2, 1, dtype=a.dtype), 6)
    expected = (a[1, 0] ** 5 * (1 - a[1, 0]) / (1 - a[1, 0] ** 6) / 1e-3).log() ** 2 / 2
    assert penalty.item() == pytest.approx(expected.item())
    torch.testing.assert_close(*(torch.autograd.grad(each, a) for each in (penalty, expected)))


def test_damping_and_a_state_in_parts():
    """f(z) = 2 - z cycles, and half a step lands exactly on its fixed point."""
    shift, z0 = torch.tensor(2.0, requires_grad=True), (torch.zeros(3, 2), torch.zeros(3, 1))

    def f(parts):
        return tuple(shift - part for part in parts)

    assert convergence_penalty(f, z0, 3).item() == pytest.approx(math.log(1e3) ** 2)
    penalty = convergence_penalty(f, z0, 3, alpha=0.5)
    assert penalty == 0 and torch.autograd.grad(penalty, shift) == (0,)


@pytest.mark.parametrize("build", [slow.Silva, slow.TorchDEQ, slow.Marked])
def test_penalise_sees_each_kind_of_solve(build):
    # In float32, two orders of summation differ by more than the comparison allows.
    model, x = build().double(), slow.rows().double()
    with penalise(model) as penalty:
        output = model(x)
    assert torch.equal(output, model(x))
    expected = convergence_penalty(model.transition(x), x.new_zeros(len(x), slow.WIDTH), 4)
    parameters = [p for name, p in model.named_parameters() if "head" not in name]
    assert expected > 1
    torch.testing.assert_close(penalty.value, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(p, parameters) for p in (penalty.value, expected))
    )


def test_a_model_that_trains_with_it_converges():
    x, worst = slow.rows(), {}
    for weight in (0, 0.02):
        model = slow.Silva()
        optimiser = torch.optim.Adam(model.parameters(), 0.03)
        for _ in range(30):
            with penalise(model) as penalty:
                loss = torch.nn.functional.cross_entropy(model(x), x.argmax(1))
            optimiser.zero_grad()
            (loss + weight * penalty.value).backward()
            optimiser.step()
        worst[weight] = slow.worst_residual(model, x)
    assert worst[0.02] < 1e-3 < worst[0]


def test_a_block_without_a_solve_says_what_to_do():
    model = slow.Net()
    with penalise(model) as penalty:
        model(slow.rows())
    with pytest.raises(AuditError, match="convergence_penalty"):
        _ = penalty.value
