"""Spectral radii by the peers' means: SciPy's ARPACK, and dense eigenvalues."""

from collections.abc import Callable

import numpy as np
import torch
from scipy.sparse.linalg import ArpackNoConvergence, LinearOperator, eigs
from torch import Tensor

from .workloads import Transition


def transposed(f: Transition, z: Tensor) -> Callable[[Tensor], Tensor]:
    """u -> J^T u through a graph that is kept, the quickest product there is."""
    leaf = z.clone().requires_grad_()
    image = f(leaf)
    return lambda u: torch.autograd.grad(image, leaf, u, retain_graph=True)[0]


def by_dense(f: Transition, z: Tensor) -> Tensor:
    """Every sample's radius, from its whole Jacobian."""
    product, units = transposed(f, z), torch.eye(z[0].numel(), dtype=z.dtype, device=z.device)
    rows = [product(unit.view(z.shape[1:]).expand_as(z)).flatten(1) for unit in units]
    return torch.linalg.eigvals(torch.stack(rows, dim=1).cpu()).abs().amax(1)


def by_arpack(f: Transition, z: Tensor, k: int, ncv: int, tol: float) -> float:
    """The radius of one sample, from `k` eigenvalues that converge in a basis of `ncv` vectors."""
    product, n = transposed(f, z), z.numel()
    start = np.random.default_rng(0).standard_normal(n).astype(z.cpu().numpy().dtype)

    def matvec(v: np.ndarray) -> np.ndarray:
        return product(torch.from_numpy(v).to(z).view_as(z)).cpu().numpy().ravel()

    operator = LinearOperator((n, n), matvec, dtype=start.dtype)
    try:
        found = eigs(
            operator, k, tol=tol, ncv=min(ncv, n), v0=start, maxiter=100, return_eigenvectors=False
        )
    except ArpackNoConvergence as unfinished:
        found = unfinished.eigenvalues
    return float(np.abs(found).max(initial=0))
