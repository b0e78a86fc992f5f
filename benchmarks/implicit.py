"""A training step with implicit backward, to a gradient error of 1e-3, beside the faster peer.

python -m benchmarks.implicit [WORD ...]
"""

import copy

import torch
from torch import Tensor

from .contest import gradient
from .prepare import prepared
from .solves import race
from .timing import chosen
from .workloads import CASES, Case, Transition


def with_exact_gradient(case: Case) -> tuple[Transition, Tensor]:
    """The exact gradient is plain autograd's, through steps from the fixed point in float64."""
    f, z = prepared(case)
    exact = copy.deepcopy(f).double().requires_grad_()

    def unrolled() -> Tensor:
        state = z.double()
        for _ in range(40 if case.radius < 0.9 else 700):
            state = exact(state)
        return state

    return f, gradient(exact, unrolled).to(torch.float32)


def main() -> None:
    cases = [case for case in chosen(CASES) if case.trained]
    race("Training step with implicit backward", "fastest_step", cases, with_exact_gradient)


if __name__ == "__main__":
    main()
