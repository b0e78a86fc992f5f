"""Gradients through a fixed point, without going back through the iterations.

At z = f(z), the gradient g of the state reaches whatever f uses as u = (I - J^T)^-1 g. The modes
differ in how they approximate u. See Bai, Kolter and Koltun, "Deep Equilibrium Models", 2019.
"""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..field import Map
from ..jacobian import pullback
from ..krylov import resolvent
from ..precision import autocast_dtype, without_autocast
from ..results import kept
from ..rowwise import Rowwise
from ..samples import Leading, Samples
from . import tolerances
from .config import SolverConfig
from .iterate import iterate
from .result import ConvergenceWarning, SolverResult
from .stopping import is_half_precision, rounding_floor, whole_norm
from .updates.broyden import InverseEstimate

_THROUGH_THE_STEPS = "solver='picard' with backward_mode='unrolled', a cold start and a tight tol"


def graph_nodes(*tensors: Tensor) -> Iterator[Any]:
    """Yield every autograd node that these tensors depend on. A leaf's node has a `variable`."""
    pending = [tensor.grad_fn for tensor in tensors if tensor.grad_fn is not None]
    seen = set(pending)
    while pending:
        yield (node := pending.pop())
        for parent, _ in node.next_functions:
            if parent is not None and parent not in seen:
                seen.add(parent)
                pending.append(parent)


class _Solution(NamedTuple):
    """A u for (I - J^T) u = g, with the 2-norm of its residual."""

    u: Tensor
    converged: bool
    residual: float


def attach_adjoint(
    f: Map,
    result: SolverResult,
    config: SolverConfig,
    samples: Samples,
    order: Tensor | None = None,
) -> Tensor:
    """Return `result.z`, with a backward pass that finds u and sends it through one call of f.

    The state is returned detached if f uses nothing, besides the state, that needs a gradient.
    `order` is that in which the rows of a `Rowwise` f settled. Rows that were quick to settle are
    quick here too, so each cohort gets a system of its own, and waits for no slower one. Their
    graphs are all built now: by the time of the backward pass, f may be another map.
    """
    if torch._C._are_functorch_transforms_active():
        raise RuntimeError(
            "an implicit gradient cannot be taken inside a torch.func transform; use "
            f"torch.autograd.grad, or {_THROUGH_THE_STEPS}"
        )
    z = result.z.detach()
    leaves = [z.clone().requires_grad_()]
    images = [kept(f(leaves[0].clone()))]
    if not _uses_more_than(images[0], leaves[0]):
        return z
    cohorts = []
    if isinstance(f, Rowwise) and order is not None and config.backward_mode != "neumann":
        ends = [round(share * len(order)) for share in tolerances.COHORT_ENDS]
        cohorts = [rows for rows in order.tensor_split(ends) if len(rows)]
        for rows in cohorts:
            leaves.append(z.index_select(0, rows).requires_grad_())
            images.append(kept(f.on_rows(rows)(leaves[-1].clone())))
    inverse, info, cast_to = result.inverse_estimate, result.info, autocast_dtype(z)

    def adjoint(g: Tensor, vjp: Map, *cohort_vjps: Map) -> Tensor:
        if config.backward_mode == "neumann":
            return _neumann(vjp, g, config)
        if config.backward_mode == "shine":
            return _shine(vjp, g, inverse, config.shine_refine_steps)
        solution = _solve_by_cohort(vjp, g, config, cohorts, cohort_vjps) if cohorts else None
        solution = solution or _solve_adjoint(vjp, g, config, samples)
        if cast_to and solution.residual <= rounding_floor(cast_to) * _size(g):
            # The products were rounded as f was, so no solve could do better.
            solution = solution._replace(converged=True)
        _report(solution, g, info)
        return solution.u

    attached: Tensor = _Adjoint.apply(images[0], images, leaves, adjoint)  # type: ignore[no-untyped-call]
    return attached


def _uses_more_than(fz: Tensor, leaf: Tensor) -> bool:
    """Return whether f(z) has a gradient to some other tensor than the state, `leaf`."""
    others = (getattr(node, "variable", leaf) is not leaf for node in graph_nodes(fz))
    return fz.requires_grad and (fz.is_leaf or any(others))


class _Adjoint(torch.autograd.Function):
    """Gives the state on the way forward, and hands f(z) the gradient u in place of g.

    `leaves` are the whole state and then each cohort's, and `images` are f of them. They come in
    lists, so that autograd does not take them for inputs.
    """

    @staticmethod
    def forward(
        ctx: Any,
        fz: Tensor,
        images: list[Tensor],
        leaves: list[Tensor],
        adjoint: Callable[..., Tensor],
    ) -> Tensor:
        ctx.save_for_backward(*images)
        ctx.leaves, ctx.adjoint = leaves, adjoint
        return leaves[0].detach().clone()

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor, None, None, None]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "an implicit gradient cannot be differentiated again (create_graph=True); "
                f"use {_THROUGH_THE_STEPS}"
            )
        with without_autocast(g):
            u = ctx.adjoint(g, *map(pullback, ctx.saved_tensors, ctx.leaves))
        return u, None, None, None


def _solve_by_cohort(
    vjp: Map, g: Tensor, config: SolverConfig, cohorts: list[Tensor], cohort_vjps: Sequence[Map]
) -> _Solution | None:
    """Return the cohorts' solutions put together, or None if they do not solve the whole system.

    An f that does mix its rows has another Jacobian on a cohort, even where its values agree.
    """
    u, parts = torch.empty_like(g), []
    for rows, cohort_vjp in zip(cohorts, cohort_vjps, strict=True):
        own = g.index_select(0, rows)
        parts.append(_solve_adjoint(cohort_vjp, own, config, Leading(own.shape, 1)))
        u.index_copy_(0, rows, parts[-1].u)
    residual, claimed = whole_norm(g + vjp(u) - u), math.hypot(*(part.residual for part in parts))
    rounding = rounding_floor(u.dtype) * whole_norm(u)
    if residual <= tolerances.COHORT_RESIDUAL_FACTOR * claimed + rounding:
        return _Solution(u, all(part.converged for part in parts), residual)
    return None


def _solve_adjoint(vjp: Map, g: Tensor, config: SolverConfig, samples: Samples) -> _Solution:
    """Return the solution of (I - J^T) u = g, by the backward solver of `config`."""
    budget = config.backward_max_iter
    if budget == SolverConfig.backward_max_iter:
        budget = max(budget, tolerances.BACKWARD_BUDGET_FACTOR * config.max_iter)
    # An absolute tolerance alone would make the gradient depend on the scale of the loss.
    absolute = config.backward_stop_mode == "absolute"
    rtol = config.backward_tol / max(1.0, _size(g)) if absolute else config.backward_tol
    if config.backward_solver == "gmres":
        whole = Leading(g.shape, 0)
        solved = resolvent(vjp, g, whole if samples.lopsided else samples, rtol, budget)
        if solved.entangled:
            solved = resolvent(vjp, g, whole, rtol, budget)
        return _Solution(solved.x, solved.converged, solved.residual)
    linear = replace(
        config,
        solver=config.backward_solver,
        backward_mode="implicit",
        max_iter=budget,
        tol=rtol or config.backward_tol,
        stop_mode="relative",
        indexing=(),
    )
    result = iterate(lambda u: g + vjp(u), g, linear, samples)
    return _Solution(result.z, result.converged, result.residual)


def _report(solution: _Solution, g: Tensor, info: dict[str, Any]) -> None:
    """Set `info["backward_converged"]`, and warn if the gradient is noticeably inexact."""
    converged, residual = solution.converged, solution.residual
    noticeable = 0.0 if converged else tolerances.NOTICEABLE_BACKWARD_RESIDUAL * _size(g)
    # Of several backward passes, any that fails speaks for all.
    so_far = info.get("backward_converged", True)
    info["backward_converged"] = so_far and (converged or residual <= noticeable)
    if not converged and residual > noticeable:
        warnings.warn(
            "The implicit backward solve did not converge, so the gradient is inexact. "
            "Raise backward_max_iter, or make the transition more contractive.",
            ConvergenceWarning,
            stacklevel=2,
        )


def _size(g: Tensor) -> float:
    return whole_norm(g.float() if is_half_precision(g.dtype) else g)


def _neumann(vjp: Map, g: Tensor, config: SolverConfig) -> Tensor:
    """Return u from the first `neumann_terms` terms of the damped Neumann series.

        u = alpha sum_n ((1 - alpha) I + alpha J^T)^n g

    See Geng et al., "On Training Implicit Models", 2021.
    """
    total = term = g
    for _ in range(config.neumann_terms - 1):
        term = torch.lerp(term, vjp(term), config.alpha)
        total = total + term
    return config.alpha * total


def _shine(vjp: Map, g: Tensor, inverse: InverseEstimate | None, refinements: int) -> Tensor:
    """Return u = H^T g, where H is the forward solve's estimate of (I - J)^-1.

    Each refinement adds H^T (g + J^T u - u). A solve that took no step has no estimate, and H = I.
    See Ramzi et al., "SHINE: SHaring the INverse Estimate from the forward pass for bi-level
    optimization and implicit models", 2022.
    """

    def precondition(x: Tensor) -> Tensor:
        if inverse is None:
            return x
        rows = inverse.samples.split(x).to(inverse.u.dtype)[:, None]
        return inverse.samples.join(inverse.transposed_times(rows)[:, 0]).to(x.dtype)

    u = precondition(g)
    for _ in range(refinements):
        u = u + precondition(g + vjp(u) - u)
    return u
