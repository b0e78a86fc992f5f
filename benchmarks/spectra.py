"""Every sample's radius to 1e-3, beside SciPy's ARPACK (k=6) and dense eigenvalues.

python -m benchmarks.spectra [WORD ...]
"""

import copy
import math
from collections.abc import Callable

import numpy as np
import torch
from scipy.sparse.linalg import LinearOperator, eigs
from torch import Tensor

from silva_networks import Jacobian, spectrum

from .prepare import prepared
from .timing import best_time, chosen, heading, row, summary
from .workloads import CASES, Transition

ACCURACY = 1e-3
LARGEST_DENSE = 700


def transposed(f: Transition, z: Tensor) -> Callable[[Tensor], Tensor]:
    """u -> J^T u through a graph that is kept, the quickest product there is."""
    leaf = z.clone().requires_grad_()
    image = f(leaf)
    return lambda u: torch.autograd.grad(image, leaf, u, retain_graph=True)[0]


def by_dense(f: Transition, z: Tensor) -> Tensor:
    product, units = transposed(f, z), torch.eye(z[0].numel(), dtype=z.dtype, device=z.device)
    rows = [product(unit.view(z.shape[1:]).expand_as(z)).flatten(1) for unit in units]
    return torch.linalg.eigvals(torch.stack(rows, dim=1).cpu()).abs().amax(1)


def by_arpack(samples: list[Transition], z: Tensor, tol: float, k: int = 6) -> Tensor:
    def radius(f: Transition, state: Tensor) -> float:
        product, n = transposed(f, state), state.numel()
        start = np.random.default_rng(0).standard_normal(n).astype(state.cpu().numpy().dtype)

        def matvec(v: np.ndarray) -> np.ndarray:
            return product(torch.from_numpy(v).to(state).view_as(state)).cpu().numpy().ravel()

        operator = LinearOperator((n, n), matvec, dtype=start.dtype)
        return float(np.abs(eigs(operator, k, tol=tol, v0=start, return_eigenvectors=False)).max())

    return torch.tensor([radius(f, state) for f, state in zip(samples, z.split(1), strict=True)])


def compare(f: Transition, z: Tensor) -> tuple[list[str], float]:
    """One row's cells, and how many times faster we are than the faster peer."""
    samples, small = [f.sample(i) for i in range(len(z))], z[0].numel() <= LARGEST_DENSE
    if small:
        truth = by_dense(copy.deepcopy(f).double(), z.double())
    else:
        truth = by_arpack([copy.deepcopy(s).double() for s in samples], z.double(), 1e-7, k=12)

    def error(radii: Tensor) -> float:
        return (radii.cpu() - truth).abs().max().item()

    found = spectrum(f, z)
    if not error(found.radius) <= ACCURACY:
        raise SystemExit(f"our radii are off by {error(found.radius):.1e}")
    ours = best_time(lambda: spectrum(f, z))
    # ARPACK gets the loosest tolerance at which its answer is right.
    tol = next(
        (t for t in (1e-2, 1e-3, 1e-4, 0) if error(by_arpack(samples, z, t)) <= ACCURACY), None
    )
    arpack = math.inf if tol is None else best_time(lambda: by_arpack(samples, z, tol))
    dense = (
        best_time(lambda: by_dense(f, z))
        if small and error(by_dense(f, z)) <= ACCURACY
        else math.inf
    )
    jacobian, u = Jacobian(f, z), torch.randn_like(z)
    share = found.products * best_time(lambda: jacobian.vjp(u), 0.05) / ours
    times = [f"{1e3 * t:.1f}" if t < math.inf else "-" for t in (ours, arpack, dense)]
    cells = [*times, f"{error(found.radius):.0e}", str(found.products), f"{share:.0%}"]
    return cells, min(arpack, dense) / ours


def main() -> None:
    columns = ("Ours, ms", "ARPACK, ms", "Dense, ms", "Error", "Products", "In products", "Ratio")
    heading("Spectral radii", "Family", "State", "Radius", "Weights", *columns)
    ratios: dict[bool, list[float]] = {True: [], False: []}
    for case in chosen(CASES):
        cells, ratio = compare(*prepared(case))
        ratios[case.tuned].append(ratio)
        row(*case.cells, *cells, f"{ratio:.1f}x")
    summary(ratios)


if __name__ == "__main__":
    main()
