"""Gradients through a fixed point, without going back through the iterations.

At z = f(z), the gradient g of the state reaches whatever f uses as u = (I - J^T)^-1 g. The modes
differ in how they approximate u. See Bai, Kolter and Koltun, "Deep Equilibrium Models", 2019.
"""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..field import Map
from ..jacobian import pullback
from ..krylov import resolvent
from ..rowwise import Rowwise
from ..samples import Leading, Samples
from . import tolerances
from .config import SolverConfig
from .iterate import iterate
from .result import ConvergenceWarning, SolverResult
from .stopping import is_half_precision, rounding_floor, whole_norm
from .updates.broyden import InverseEstimate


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
    z = result.z.detach()
    if isinstance(f, Rowwise) and order is not None and config.backward_mode != "neumann":
        ends = [round(share * len(order)) for share in tolerances.COHORT_ENDS]
        cohorts = [rows for rows in order.tensor_split(ends) if len(rows)]
        places = order.argsort()
        parts = [_attached(f.on_rows(rows), z[rows], result, config, None) for rows in cohorts]
        states, images = (torch.cat(each)[places] for each in zip(*parts, strict=True))
        # An f that does mix its rows is another map on each cohort, with another residual.
        rounding = rounding_floor(z.dtype) * whole_norm(z)
        if whole_norm(images - z) <= tolerances.COHORT_RESIDUAL_FACTOR * result.residual + rounding:
            return states
    return _attached(f, z, result, config, samples)[0]


def _attached(
    f: Map, z: Tensor, result: SolverResult, config: SolverConfig, samples: Samples | None
) -> tuple[Tensor, Tensor]:
    """Return z with its backward pass, and f(z) with none. By default each row is a sample."""
    leaf = z.clone().requires_grad_()
    fz = f(leaf.clone())
    leaves = (getattr(node, "variable", leaf) for node in graph_nodes(fz))
    if not fz.requires_grad or (not fz.is_leaf and all(other is leaf for other in leaves)):
        return z, fz.detach()
    inverse, info = result.inverse_estimate, result.info

    def adjoint(vjp: Map, g: Tensor) -> Tensor:
        if config.backward_mode == "neumann":
            return _neumann(vjp, g, config)
        if config.backward_mode == "shine":
            return _shine(vjp, g, inverse, config.shine_refine_steps)
        return _solve_adjoint(vjp, g, config, samples or Leading(g.shape, 1), info)

    attached: Tensor = _Adjoint.apply(fz, [leaf], adjoint)  # type: ignore[no-untyped-call]
    return attached, fz.detach()


class _Adjoint(torch.autograd.Function):
    """Gives the state on the way forward, and hands f(z) the gradient u in place of g.

    The state comes in a list, so that autograd does not take it for an input.
    """

    @staticmethod
    def forward(
        ctx: Any, fz: Tensor, state: list[Tensor], adjoint: Callable[[Map, Tensor], Tensor]
    ) -> Tensor:
        ctx.save_for_backward(fz)
        ctx.leaf, ctx.adjoint = state[0], adjoint
        return state[0].detach().clone()

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor, None, None]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "an implicit gradient cannot be differentiated again (create_graph=True); "
                "use solver='picard' with backward_mode='unrolled', a cold start and a tight tol"
            )
        (fz,) = ctx.saved_tensors
        return ctx.adjoint(pullback(fz, ctx.leaf), g), None, None


def _solve_adjoint(
    vjp: Map, g: Tensor, config: SolverConfig, samples: Samples, info: dict[str, Any]
) -> Tensor:
    """Return the u that solves (I - J^T) u = g, and set `info["backward_converged"]`."""
    budget = config.backward_max_iter
    if budget == SolverConfig.backward_max_iter:
        budget = max(budget, tolerances.BACKWARD_BUDGET_FACTOR * config.max_iter)
    size = whole_norm(g.float() if is_half_precision(g.dtype) else g)
    # An absolute tolerance alone would make the gradient depend on the scale of the loss.
    absolute = config.backward_stop_mode == "absolute"
    rtol = config.backward_tol / max(1.0, size) if absolute else config.backward_tol
    if config.backward_solver == "gmres":
        whole = Leading(g.shape, 0)
        solved = resolvent(vjp, g, whole if samples.lopsided else samples, rtol, budget)
        if solved.entangled:
            solved = resolvent(vjp, g, whole, rtol, budget)
        u, converged, residual = solved.x, solved.converged, solved.residual
    else:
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
        u, converged, residual = result.z, result.converged, result.residual
    noticeable = tolerances.NOTICEABLE_BACKWARD_RESIDUAL * size
    # Each cohort reports here, and any that fails speaks for all.
    so_far = info.get("backward_converged", True)
    info["backward_converged"] = so_far and (converged or residual <= noticeable)
    if not converged and residual > noticeable:
        warnings.warn(
            "The implicit backward solve did not converge, so the gradient is inexact. "
            "Raise backward_max_iter, or make the transition more contractive.",
            ConvergenceWarning,
            stacklevel=2,
        )
    return u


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
