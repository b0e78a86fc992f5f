"""The solver settings that every library may choose from, and each library's words for them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

Solve = Callable[[Callable[[Tensor], Tensor], Tensor], Tensor]


@dataclass(frozen=True)
class Setting:
    """One way to solve. With a `backward` solver, the state gets the implicit gradient."""

    solver: str
    alpha: float = 1.0
    history: int = 5
    ridge: float = 1e-4
    tol: float = 1e-5
    budget: int = 600
    backward: str | None = None
    backward_tol: float = 1e-3

    def __str__(self) -> str:
        details = {
            "picard": f"{self.alpha:g}",
            "anderson": f"{self.history}, {self.alpha:g}, {self.ridge:g}",
            "broyden": f"{self.history}",
            "pooled": f"{self.history}, {self.alpha:g}",
        }
        forward = f"{self.solver}({details[self.solver]})"
        return f"{forward}, {self.backward}" if self.backward else forward


_COMMON = [
    Setting("anderson", history=5, ridge=1e-10),
    Setting("picard"),
    Setting("picard", alpha=0.8),
    Setting("anderson", history=3, ridge=1e-10),
    Setting("anderson", history=10, ridge=1e-10),
    Setting("anderson", history=5),
    Setting("broyden", history=5),
    Setting("broyden", history=20),
]
_PEERS = [*_COMMON, Setting("picard", alpha=0.6), Setting("anderson", alpha=0.8, ridge=1e-10)]
SETTINGS = {
    "ours": [Setting("pooled"), Setting("pooled", alpha=0.8), *_COMMON],
    "1.2.2": _PEERS,
    "TorchDEQ": _PEERS,
}
"""Ten for each library. The peers have two of their own in place of the solver that they lack."""
BACKWARD_SOLVERS = {
    "ours": ("picard", "anderson", "gmres"),
    "1.2.2": ("picard", "anderson", "gmres"),
    "TorchDEQ": ("picard", "anderson", "broyden"),
}
_BACKWARD_BUDGET = 300


def silva_config(setting: Setting, library: str) -> Any:
    """The setting as a `SolverConfig` of whichever `silva_networks` is on the path."""
    from silva_networks import SolverConfig

    # 1.2.2's Broyden takes a batch only as one problem.
    as_one_problem = library == "1.2.2" and setting.solver == "broyden"
    backward = {}
    if setting.backward:
        backward = {
            "backward_mode": "implicit",
            "backward_solver": setting.backward,
            "backward_tol": setting.backward_tol,
            "backward_stop_mode": "relative",
            "backward_max_iter": _BACKWARD_BUDGET,
        }
    return SolverConfig(
        solver=setting.solver,
        alpha=setting.alpha,
        history=setting.history,
        ridge=setting.ridge,
        tol=setting.tol,
        max_iter=setting.budget,
        stop_mode="relative",
        anderson_batch_dims=0 if as_one_problem else 1,
        **backward,
    )


def build_solver(setting: Setting, library: str) -> Solve:
    """A library's solver with this setting. All that can be built before a solve is built here."""
    if library == "TorchDEQ":
        return _torchdeq_solver(setting)
    from silva_networks import silva_deq

    config = silva_config(setting, library)
    return lambda f, z0: silva_deq(f, z0, config=config)


def _torchdeq_solver(setting: Setting) -> Solve:
    import torchdeq

    names = {"picard": "fixed_point_iter", "anderson": "anderson", "broyden": "broyden"}
    options = {
        "picard": {"tau": setting.alpha},
        "anderson": {"m": setting.history, "lam": setting.ridge, "tau": setting.alpha},
        "broyden": {"LBFGS_thres": setting.history},
    }[setting.solver]
    backward = {}
    if setting.backward:
        backward = {
            "ift": True,
            "b_solver": names[setting.backward],
            "b_tol": setting.backward_tol,
            "b_stop_mode": "rel",
            "b_max_iter": _BACKWARD_BUDGET,
        }
    core = torchdeq.get_deq(
        f_solver=names[setting.solver],
        f_max_iter=setting.budget,
        f_tol=setting.tol,
        f_stop_mode="rel",
        **backward,
    ).train(bool(backward))
    return lambda f, z0: core(f, z0, solver_kwargs=options)[0][-1]
