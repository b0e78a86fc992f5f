"""A trained layer on 1,400 rows, to 1e-5 in every sample, beside TorchDEQ's best solver.

python -m benchmarks.layers [WORD ...]    # such as: block 1400x64

Both sides run the same layer. TorchDEQ solves the transition as its modules compute it, while the
layer's own solve has quicker kernels for them. In the second table TorchDEQ gets those kernels too,
so that only the solver differs. The third is for a training step with implicit backward, to a
gradient error of 1e-3, on the terms of the first.
"""

from torch import Tensor

from silva_networks.solvers import SolverConfig

from .contest import gradient, print_contest
from .layer_job import Layer
from .prepare import stored
from .timing import chosen
from .trained_layers import LAYER_CASES, LayerCase, trained


@stored
def exact_step(case: LayerCase) -> tuple[Tensor, Tensor, Tensor] | None:
    """A state, a target and autograd's gradient, through damped steps in float64 if they settle."""
    layer, x = trained(case)
    target, x = layer(x).roll(1, 0), x.double()
    layer.config = SolverConfig(alpha=0.7, max_iter=600, tol=1e-8, stop_mode="relative")
    result = layer.double()(x, return_result=True)
    if not result.converged:
        return None
    layer.requires_grad_()
    return result.z.float(), target, gradient(layer, lambda: layer(x), target).float()


def main() -> None:
    cases, columns = chosen(LAYER_CASES), ("Layer", "State")
    titles = {False: "A trained layer's forward pass", True: "With our kernels on both sides"}
    for lends_kernels, title in titles.items():
        passes = ((case, (Layer(*trained(case), lends_kernels),)) for case in cases)
        print_contest(title, columns, "fastest_solve", passes, ["TorchDEQ"])
    steps = []
    for case in cases:
        if known := exact_step(case):
            state, target, exact = known
            steps.append((case, (Layer(*trained(case), wanted=state), target, exact)))
        else:
            print(f"\n{' '.join(case.cells)} has no exact gradient: 600 damped steps are too few.")
    print_contest("Its training step", columns, "fastest_step", steps, ["TorchDEQ"])


if __name__ == "__main__":
    main()
