"""Restarted GMRES, with one Krylov space a sample."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..field import Map
from ..samples import Leading, Samples, row_norms
from .arnoldi import MEMORY, Arnoldi, Operator

_RESTART = 50


@dataclass
class LinearSolveResult:
    """The solution x of a linear system.

    `residuals[0]` belongs to x = 0, and the last entry is the true |A x - b|. `relative` holds each
    sample's own |A x - b| / |b|. `entangled` says that samples were found not to be independent.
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
    """Solve A x = b from x = 0, for b of any shape. It restarts only to stay within memory."""
    if stop_mode not in ("absolute", "relative"):
        raise ValueError(f"stop_mode must be absolute or relative, not {stop_mode!r}")
    size = row_norms(b.detach().flatten()).item()
    unit = size + relative_eps if stop_mode == "relative" else 1.0
    rtol = tol * unit / size if size else tol
    result = _solve(matvec, b, Leading(b.shape, 0), rtol, max_iter, max_iter, MEMORY, shifted=False)
    result.residuals = [residual / unit for residual in result.residuals]
    return result


def resolvent(
    product: Map, b: Tensor, samples: Samples, rtol: float, max_iter: int, memory: int = MEMORY
) -> LinearSolveResult:
    """Solve (I - A) x = b, to a residual of rtol |b| in each sample or to rounding."""
    return _solve(product, b, samples, rtol, max_iter, _RESTART, memory, shifted=True)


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
) -> LinearSolveResult:
    work = torch.promote_types(b.dtype, torch.float32)
    eps = torch.finfo(b.dtype).eps

    def operator(rows: Tensor) -> Tensor:
        return samples.split(product(samples.join(rows).to(b.dtype))).to(work)

    def unit(rows: Tensor, norms: Tensor) -> Tensor:
        return (rows / norms[:, None]).to(work).nan_to_num_(0, 0, 0)

    sizes = row_norms(samples.split(b))
    right = residual = unit(samples.split(b), sizes)
    x, relative = torch.zeros_like(right), row_norms(right)
    affordable = max(4, memory // max(1, right.nbytes) - 1)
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
        before, promised, relative = relative, relative * shrinkage[-1], row_norms(residual)
        history[-1] = (relative * weights).norm()
        noise = (eps if b.dtype != work else 8 * eps) * (1 + row_norms(x) * shifted)
        wanted = torch.maximum(wanted, noise.nan_to_num(0, 0, 0))
        # GMRES's estimate is exact for a linear map of each sample, so a gap means it is not one.
        entangled = samples.count > 1 and bool((relative > 2 * promised + 100 * noise).any())
        if entangled or not ((relative < 0.999 * before) & (relative > wanted)).any():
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
    """Expand until each residual has shrunk by `wanted`. Returns the shrinkage, (steps, samples).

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
    return torch.stack(lengths).flatten(1).reciprocal().nan_to_num(0).double()


def _least_squares(arnoldi: Arnoldi, shifted: bool) -> Tensor:
    """V y for the y that minimises |e_1 - M y|, M being H or I - H."""
    matrix = arnoldi.hessenberg
    identity = torch.eye(*matrix.shape[1:], dtype=matrix.dtype, device=matrix.device)
    matrix = identity - matrix if shifted else matrix
    # Columns past a closed space are empty; they get weight zero.
    q, r = torch.linalg.qr(torch.where(matrix.any(1, keepdim=True), matrix, identity))
    y: Tensor = torch.linalg.solve_triangular(r, q[:, :1].mT, upper=True)
    return (y.mT @ arnoldi.basis[:, : arnoldi.size]).squeeze(1)
