"""A training step with implicit backward, to a gradient error of 1e-3, beside the faster peer.

python -m benchmarks.implicit [WORD ...]    # such as: conv 16x8x8x8 0.98; or: all
"""

from torch import Tensor

from .contest import Closure, gradient, print_contest
from .prepare import prepared, stored
from .workloads import COLUMNS, Case, chosen_cases


@stored
def target_and_gradient(case: Case) -> tuple[Tensor, Tensor]:
    """The exact gradient is plain autograd's, through steps from the fixed point in float64."""
    f, z = prepared(case)
    f, target = f.double().requires_grad_(), f.x.roll(1, -1)

    def unrolled() -> Tensor:
        state = z.double()
        for _ in range(40 if case.radius < 0.9 else 700):
            state = f(state)
        return state

    return target.float(), gradient(f, unrolled, target).float()


def main() -> None:
    cases = (
        (case, (Closure(prepared(case)[0]), *target_and_gradient(case)))
        for case in chosen_cases()
        if case.trained
    )
    print_contest("Training step with implicit backward", COLUMNS, "fastest_step", cases)


if __name__ == "__main__":
    main()
