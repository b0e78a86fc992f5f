"""Every sample's radius to 1e-3, beside SciPy's ARPACK (k=6) and dense eigenvalues.

python -m benchmarks.spectra [WORD ...]

Both we and ARPACK are asked for 1e-3. Both are usually right at a tolerance of 1e-2 too, though
only the true answer can show that; the last column allows each side to use it.
"""

import copy
import math
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from scipy.sparse.linalg import ArpackNoConvergence, LinearOperator, eigs
from threadpoolctl import ThreadpoolController
from torch import Tensor

from silva_networks import Jacobian, spectrum

from .prepare import prepared
from .timing import best_time, chosen, heading, row, summary
from .workloads import CASES, Transition

ACCURACY, LOOSE = 1e-3, 1e-2
LARGEST_DENSE = 320
"""Above this width, dense eigenvalues take several times as long as ARPACK, and are not timed."""
_POOLS = ThreadpoolController()


def transposed(f: Transition, z: Tensor) -> Callable[[Tensor], Tensor]:
    """u -> J^T u through a graph that is kept, the quickest product there is."""
    leaf = z.clone().requires_grad_()
    image = f(leaf)
    return lambda u: torch.autograd.grad(image, leaf, u, retain_graph=True)[0]


def by_dense(f: Transition, z: Tensor) -> Tensor:
    product, units = transposed(f, z), torch.eye(z[0].numel(), dtype=z.dtype, device=z.device)
    rows = [product(unit.view(z.shape[1:]).expand_as(z)).flatten(1) for unit in units]
    return torch.linalg.eigvals(torch.stack(rows, dim=1).cpu()).abs().amax(1)


def by_arpack(samples: list[Transition], z: Tensor, tol: float, ncv: int | None = None) -> Tensor:
    def radius(f: Transition, state: Tensor) -> float:
        product, n = transposed(f, state), state.numel()
        start = np.random.default_rng(0).standard_normal(n).astype(state.cpu().numpy().dtype)

        def matvec(v: np.ndarray) -> np.ndarray:
            return product(torch.from_numpy(v).to(state).view_as(state)).cpu().numpy().ravel()

        operator = LinearOperator((n, n), matvec, dtype=start.dtype)
        try:
            found = eigs(
                operator, 6, tol=tol, ncv=ncv, v0=start, maxiter=100, return_eigenvectors=False
            )
        except ArpackNoConvergence as unfinished:
            found = unfinished.eigenvalues
        return float(np.abs(found).max(initial=0))

    # SciPy's BLAS threads fight torch's for the cores, which can slow ARPACK forty times.
    with _POOLS.limit(limits=1, user_api="blas"):
        return torch.tensor(
            [radius(f, state) for f, state in zip(samples, z.split(1), strict=True)]
        )


def true_radii(f: Transition, z: Tensor) -> Tensor:
    """In float64: dense eigenvalues, or for wide samples ARPACK with a long basis."""
    f, z = copy.deepcopy(f).cpu().double(), z.cpu().double()
    if z[0].numel() <= LARGEST_DENSE:
        return by_dense(f, z)
    return by_arpack([f.sample(i) for i in range(len(z))], z, 1e-5, ncv=80)


def compare(f: Transition, z: Tensor) -> tuple[list[str], float, float]:
    """One row's cells, and our lead over the faster peer: as asked, and at the loosest settings."""
    truth, samples = true_radii(f, z), [f.sample(i) for i in range(len(z))]

    def timed(*attempts: Callable[[], Tensor]) -> float:
        """The time of the first attempt whose answer is right."""
        right = (a for a in attempts if (a().cpu() - truth).abs().max() <= ACCURACY)
        return next(map(best_time, right), math.inf)

    def radii(rtol: float) -> Tensor:
        return spectrum(f, z, rtol=rtol).radius

    def arpack_at(tol: float) -> list[Callable[[], Tensor]]:
        return [partial(by_arpack, samples, z, tol, ncv) for ncv in (None, 40, 80)]

    if (ours := timed(partial(radii, ACCURACY))) == math.inf:
        raise SystemExit("our radii are wrong")
    arpack = timed(*arpack_at(ACCURACY))
    worth_trying = z[0].numel() <= LARGEST_DENSE or arpack == math.inf
    dense = timed(partial(by_dense, f, z)) if worth_trying else math.inf
    loosest = min(timed(*arpack_at(LOOSE)), arpack, dense) / min(timed(partial(radii, LOOSE)), ours)
    found, jacobian, u = spectrum(f, z), Jacobian(f, z), torch.randn_like(z)
    share = found.products * best_time(lambda: jacobian.vjp(u), 0.05) / ours
    times = [f"{1e3 * t:.1f}" if t < math.inf else "-" for t in (ours, arpack, dense)]
    error = (found.radius.cpu() - truth).abs().max()
    cells = [*times, f"{error:.0e}", str(found.products), f"{share:.0%}"]
    return cells, min(arpack, dense) / ours, loosest


def main() -> None:
    columns = ("Ours, ms", "ARPACK, ms", "Dense, ms", "Error", "Products", "In products")
    heading("Spectral radii", "Family", "State", "Radius", "Weights", *columns, "Ratio", "Loosest")
    asked: dict[bool, list[float]] = {True: [], False: []}
    loosest: dict[bool, list[float]] = {True: [], False: []}
    for case in chosen(CASES):
        cells, ratio, loose = compare(*prepared(case))
        asked[case.tuned].append(ratio)
        loosest[case.tuned].append(loose)
        row(*case.cells, *cells, f"{ratio:.1f}x", f"{loose:.1f}x")
    summary(asked)
    print("\nWith each side at the loosest tolerance that happens to be right:")
    summary(loosest)


if __name__ == "__main__":
    main()
