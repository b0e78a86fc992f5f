"""A layer's forward pass, with our solver or with a peer's in its place."""

import copy
import math
from collections.abc import Callable

from torch import Tensor, nn

from silva_networks.direct import with_direct_calls
from silva_networks.solvers import Problem, SolverResult, observing

from .settings import Setting, Solve, build_solver, silva_config

_ANOTHER_FIXED_POINT = 1e-2


class Layer:
    """A layer's forward pass, as a `contest.Job`.

    With `lends_kernels`, a peer gets the transition in the form that the layer's own solve calls.
    With `wanted`, a state is right only at that fixed point, since a row may have several.
    """

    def __init__(
        self, layer: nn.Module, x: Tensor, lends_kernels: bool = False, wanted: Tensor | None = None
    ) -> None:
        self.module, self.x, self.lends_kernels, self.wanted = layer, x, lends_kernels, wanted

    def solved_by(self, solve: Solve) -> Tensor:
        """The layer's output when `solve` stands in for its own solver."""

        def observer(problem: Problem) -> SolverResult:
            f = with_direct_calls(problem.f) if self.lends_kernels else problem.f
            return SolverResult(solve(f, problem.z0), [], 0, True, "other")

        with observing(observer):
            return self.module(self.x)

    def solver(self, setting: Setting, library: str) -> Callable[[], Tensor]:
        if library == "ours":
            layer = copy.copy(self.module)
            layer.config = silva_config(setting, library)
            return lambda: layer(self.x)
        solve = build_solver(setting, library)
        return lambda: self.solved_by(solve)

    def trial(self, setting: Setting, library: str, on_call: Callable[[], None]) -> Tensor:
        if library != "ours":
            solve = build_solver(setting, library)
            return self.solved_by(lambda f, z0: solve(lambda z: on_call() or f(z), z0))
        # A hook on f would keep the layer from leaving out the rows that have settled.
        self.module.config = silva_config(setting, library)
        result = self.module(self.x, return_result=True)
        for _ in range(result.iterations):
            on_call()
        return result.z

    def residuals(self, z: Tensor) -> Tensor:
        fz = self.solved_by(lambda f, _: f(z))
        sizes = fz.flatten(1).norm(dim=1)
        residuals = (fz - z).flatten(1).norm(dim=1) / sizes
        if self.wanted is not None:
            distances = (z - self.wanted).flatten(1).norm(dim=1) / sizes
            residuals[distances > _ANOTHER_FIXED_POINT] = math.inf
        return residuals
