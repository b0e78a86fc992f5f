"""Restarted GMRES, with one Krylov space a sample.

See Saad and Schultz, "GMRES: A Generalized Minimal Residual Algorithm for Solving Nonsymmetric
Linear Systems", 1986.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..field import Map
from ..precision import inside_autocast, widened, without_autocast
from ..results import keeping_results
from ..samples import Leading, Samples, row_norms
from . import tolerances
from .arnoldi import Arnoldi, Operator
from .tolerances import MEMORY


@dataclass
class LinearSolveResult:
    """The solution of a linear system A x = b.

    Attributes:
        x: The solution, shaped like b.
        residuals: |A x - b| at x = 0 and after each step. The last is recomputed, not estimated.
        iterations: The Arnoldi steps taken.
        converged: Whether every sample met the tolerance, or is as exact as rounding allows.
        solver: The method's name.
        relative: Each sample's own |A x - b| / |b|, (samples,).
        entangled: Whether the samples turned out to interact, which ends the solve early.
    """

    x: Tensor
    residuals: list[float]
    iterations: int
    converged: bool
    solver: str = "gmres"
    relative: Tensor | None = None
    entangled: bool = False

    @property
    def residual(self) -> float:
        """The last of `residuals`, which belongs to `x`."""
        return self.residuals[-1] if self.residuals else math.nan


def gmres(
    matvec: Map,
    b: Tensor,
    *,
    max_iter: int = 50,
    tol: float = 1e-6,
    stop_mode: str = "absolute",
    relative_eps: float = 1e-8,
) -> LinearSolveResult:
    """Return the solution of A x = b by GMRES from x = 0. It restarts only to stay within memory.

    Args:
        matvec: The linear map x -> A x, on tensors shaped like b.
        b: The right side, of any shape. It is one system, not a batch.
        max_iter: The most Arnoldi steps, each one call of `matvec`.
        tol: The residual to reach, unless rounding is larger.
        stop_mode: "absolute" measures |A x - b|, and "relative" divides it by |b| + relative_eps,
            for `tol` and in the result's `residuals`.
        relative_eps: Keeps that division finite for b = 0.
    """
    if stop_mode not in ("absolute", "relative"):
        raise ValueError(f"stop_mode must be absolute or relative, not {stop_mode!r}")
    size = row_norms(b.detach().flatten()).item()
    unit = size + relative_eps if stop_mode == "relative" else 1.0
    rtol = tol * unit / size if size else tol
    product, whole = inside_autocast(keeping_results(matvec), b), Leading(b.shape, 0)
    with without_autocast(b):
        result = _solve(product, b, whole, rtol, max_iter, max_iter, MEMORY, shifted=False)
    result.residuals = [residual / unit for residual in result.residuals]
    return result


def resolvent(
    product: Map,
    b: Tensor,
    samples: Samples,
    rtol: float,
    max_iter: int,
    memory: int = MEMORY,
    precision: float = 0.0,
) -> LinearSolveResult:
    """Return the solution of (I - A) x = b for each sample, by restarted GMRES.

    Args:
        product: The linear map x -> A x, on tensors shaped like b. If it mixes the samples, the
            result is marked `entangled`.
        b: The right side.
        samples: How b splits into separate systems.
        rtol: Each sample's residual is brought to rtol |b|, unless rounding is larger.
        max_iter: The most Arnoldi steps, over all restarts.
        memory: About how many bytes the basis may take.
        precision: The relative error of `product`, if that is more than rounding.
    """
    restart = tolerances.RESTART_LENGTH
    return _solve(product, b, samples, rtol, max_iter, restart, memory, True, precision)


@torch.no_grad()
def _solve(
    product: Map,
    b: Tensor,
    samples: Samples,
    rtol: float,
    max_iter: int,
    restart: int,
    memory: int,
    shifted: bool,
    precision: float = 0.0,
) -> LinearSolveResult:
    """Return the solution of A x = b, or of (I - A) x = b if `shifted`, in cycles of `restart`.

    Each sample's b is scaled to norm 1, so that its size does not matter. The shift is applied to
    H and not to the operator: A and I - A have the same Krylov space, and A's needs less
    cancellation to orthogonalise.
    """
    work = torch.promote_types(b.dtype, torch.float32)
    eps = torch.finfo(b.dtype).eps
    rounding = max(precision, tolerances.RESIDUAL_NOISE_IN_EPS * eps if b.dtype == work else eps)

    def operator(rows: Tensor) -> Tensor:
        return samples.split(product(samples.join(rows).to(b.dtype))).to(work)

    def unit(rows: Tensor, norms: Tensor) -> Tensor:
        return (rows / norms[:, None]).to(work).nan_to_num_(0, 0, 0)

    sizes = row_norms(samples.split(b))
    right = residual = unit(samples.split(b), sizes)
    x, relative = torch.zeros_like(right), row_norms(right)
    affordable = max(tolerances.LEAST_RESTART_LENGTH, memory // max(1, right.nbytes) - 1)
    arnoldi = Arnoldi(right, max(1, min(restart, max_iter, samples.width, affordable)))
    weights = sizes.nan_to_num(0, 0, 0)
    history = [weights.norm()]
    wanted = torch.full_like(sizes, max(rtol, eps / 2))
    entangled = False
    while (relative > wanted).any() and len(history) <= max_iter:
        arnoldi.reset(unit(residual, relative))
        steps = min(arnoldi.capacity, max_iter + 1 - len(history))
        shrinkage = _cycle(arnoldi, operator, wanted / relative, steps, shifted)
        history += (shrinkage * (relative * weights)).norm(dim=1).unbind()
        x = x + relative[:, None].to(work) * _least_squares(arnoldi, shifted)
        image = operator(x)
        residual = right - (x - image if shifted else image)
        before, estimated, relative = relative, relative * shrinkage[-1], row_norms(residual)
        history[-1] = (relative * weights).norm()
        noise = rounding * (1 + row_norms(x) if shifted else torch.ones_like(relative))
        wanted = torch.maximum(wanted, noise.nan_to_num(0, 0, 0))
        # GMRES's estimate is exact for a linear map of each sample, so a gap means it is not one.
        allowed = (
            tolerances.ENTANGLED_FACTOR * estimated + tolerances.ENTANGLED_NOISE_FACTOR * noise
        )
        entangled = samples.count > 1 and bool((relative > allowed).any())
        improving = relative < tolerances.STAGNATION_SHARE * before
        if entangled or not (improving & (relative > wanted)).any():
            break
    solution = samples.join((x * sizes[:, None]).to(b.dtype))
    converged = bool((relative <= wanted).all() and sizes.isfinite().all())
    residuals = torch.stack(history).tolist()
    return LinearSolveResult(
        solution, residuals, len(history) - 1, converged, "gmres", relative, entangled
    )


def _cycle(
    arnoldi: Arnoldi, operator: Operator, wanted: Tensor, steps: int, shifted: bool
) -> Tensor:
    """Return the share of each sample's residual that is left after each step, (steps, samples).

    The basis is expanded until every share is at most `wanted`, or `steps` times.

    The least-squares residual is 1 / |u| for the left null vector u of the projected matrix with
    u_0 = 1, which grows by one entry a step.
    """
    null = arnoldi.basis.new_zeros(len(wanted), 1, steps + 1)
    null[:, :, 0] = 1
    enough = wanted.reciprocal().to(null.dtype).view(-1, 1, 1)
    lengths = []
    for j in range(steps):
        column, below = arnoldi.expand(operator)
        entry = (column * null[:, :, : j + 1]).sum(2, keepdim=True)
        entry = null[:, :, j : j + 1] - entry if shifted else -entry
        torch.div(entry, below, out=null[:, :, j + 1 : j + 2])
        lengths.append(torch.linalg.vector_norm(null, dim=2, keepdim=True))
        if not (lengths[-1] < enough).any():
            break
    return widened(torch.stack(lengths).flatten(1).reciprocal().nan_to_num(0))


def _least_squares(arnoldi: Arnoldi, shifted: bool) -> Tensor:
    """Return V y, (samples, width), for the y that minimises |e_1 - M y|. M is H, or I - H."""
    matrix = arnoldi.hessenberg
    identity = torch.eye(*matrix.shape[1:], dtype=matrix.dtype, device=matrix.device)
    matrix = identity - matrix if shifted else matrix
    # Columns past a closed space are empty; they get weight zero.
    q, r = torch.linalg.qr(torch.where(matrix.any(1, keepdim=True), matrix, identity))
    y: Tensor = torch.linalg.solve_triangular(r, q[:, :1].mT, upper=True)
    return (y.mT @ arnoldi.basis[:, : arnoldi.size]).squeeze(1)
