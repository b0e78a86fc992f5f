"""What the presets share: a width and a solver for each point, a head, and the output."""

import warnings
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, TypedDict

from torch import Tensor, nn

from ..architectures import SILVANetworkOutput
from ..defaults import DefaultSolver, Solver
from ..solvers import SolverConfig, SolverResult, Update

Widths = int | Sequence[int]
FAST_SLOW_ALPHAS = (0.5, 0.2)
"""The article's alphas: a first point that takes large steps, and a second with small ones."""


class SolverOptions(TypedDict, total=False):
    """Keywords that every preset takes. `solver_configs` replaces all the others.

    Without `max_iter` or `solver_configs`, each point runs to convergence at alpha 0.5, from
    weights that make it contractive. With `max_iter`, each gets `SolverConfig(max_iter=max_iter)`
    and PyTorch's initialisation, and the alphas are (0.5, 0.2) by default.
    """

    solver: str | type[Update]
    backward_mode: str
    backward_solver: str
    backward_max_iter: int
    backward_tol: float
    solver_configs: SolverConfig | Sequence[SolverConfig] | None


def point_configs(
    alphas: Sequence[float] | None,
    max_iter: int | None,
    former_max_iter: int,
    options: SolverOptions,
) -> Sequence[Solver]:
    """Return a solver for each point, from a preset's arguments.

    Each alpha makes one point, and there are two by default. With no `max_iter`, each point gets a
    `DefaultSolver`, which runs to convergence, at alpha 0.5 by default. With `max_iter`, the alphas
    are (0.5, 0.2) by default. `options["solver_configs"]`, one config for all points or one for
    each, replaces every other setting, with a warning if the user gave one that differs.

    Args:
        alphas, max_iter: What the user gave, or `None` for the defaults.
        former_max_iter: The preset's former default for `max_iter`.
        options: The preset's other solver keywords. An unknown one raises TypeError.
    """
    settings: dict[str, Any] = dict(options)
    unknown = settings.keys() - SolverOptions.__optional_keys__
    if unknown:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    given = settings.pop("solver_configs", None)
    if max_iter is not None:
        settings["max_iter"] = max_iter
    dampings = FAST_SLOW_ALPHAS if alphas is None else tuple(alphas)
    if given is None:
        settings.setdefault("max_iter", former_max_iter)
        configs = [SolverConfig(alpha=alpha, **settings) for alpha in dampings]
    else:
        configs = [given] * len(dampings) if isinstance(given, SolverConfig) else list(given)
        if alphas is not None and len(configs) != len(dampings):
            raise ValueError(f"{len(dampings)} alphas do not fit {len(configs)} solver_configs")
        overridden = [
            name
            for name, value in settings.items()
            if any(getattr(config, name) != value for config in configs)
        ]
        if alphas is not None and dampings != tuple(config.alpha for config in configs):
            overridden.append("alphas")
        if overridden:
            warnings.warn(f"solver_configs overrides {', '.join(overridden)}", stacklevel=3)
    if not configs:
        raise ValueError("a preset needs at least one point, and so one alpha")
    if given is not None or max_iter is not None:
        return configs
    # The slow alpha would reach the same fixed point in three times as many steps.
    alpha = FAST_SLOW_ALPHAS[0] if alphas is None else None
    return [DefaultSolver.replacing(config, alpha) for config in configs]


def point_widths(hidden_dim: Widths, points: int) -> tuple[int, ...]:
    """Return a width for each of the `points`, from one width for all or one for each."""
    widths = tuple(hidden_dim) if isinstance(hidden_dim, Sequence) else (hidden_dim,) * points
    if len(widths) != points:
        raise ValueError(
            f"hidden_dim has {len(widths)} widths for {points} points; each alpha makes one point"
        )
    return widths


def match_width(in_dim: int, out_dim: int) -> nn.Module:
    """Return a Linear from `in_dim` to `out_dim`, or the identity if they are equal."""
    return nn.Identity() if in_dim == out_dim else nn.Linear(in_dim, out_dim)


def build_head(widths: Sequence[int], out_dim: int, dropout: float = 0.0) -> nn.Sequential:
    """Return a ReLU network from widths[0] through the other widths to `out_dim`.

    A positive `dropout` follows each hidden layer.
    """
    head = nn.Sequential()
    for before, after in pairwise(widths):
        head.extend([nn.Linear(before, after), nn.ReLU()])
        if dropout > 0:
            head.append(nn.Dropout(dropout))
    return head.append(nn.Linear(widths[-1], out_dim))


def network_output(
    output: Tensor, results: list[SolverResult], return_state: bool, return_results: bool
) -> Tensor | SILVANetworkOutput:
    """Return `output`, or with either flag a `SILVANetworkOutput` around it."""
    if return_state or return_results:
        return SILVANetworkOutput(output, results[-1].z, results if return_results else None)
    return output
