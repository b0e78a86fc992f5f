"""Every sample's radius to 1e-3, beside the faster of SciPy's ARPACK and dense eigenvalues.

python -m benchmarks.spectra [WORD ...]    # such as: conv 16x8x8x8 0.98 trained; or: all

Our radii are taken as an audit takes them, with error bars and with the eigenvalues that it plots.
ARPACK gets its fastest setting that is right on every sample, though only the true answer can show
which that is. The last column is the lead of `silva_networks.spectrum`, which keeps no eigenvalues.
"""

import math
import time
from collections.abc import Callable
from functools import partial
from itertools import product

import torch
from torch import Tensor

from silva_audit.report.distribution import TABLED_SAMPLES
from silva_networks import Jacobian, spectrum
from silva_networks.krylov import Gauge, extents
from silva_networks.samples import Leading

from .eigenvalues import by_arpack, by_dense, transposed
from .prepare import LARGEST_DENSE, prepared, true_radii
from .timing import cpu_time, heading, in_turns, row, summary
from .workers import worker
from .workloads import COLUMNS, Case, Transition, chosen_cases

ACCURACY = 1e-3
ARPACK_BASES = ((1, 10), (1, 20), (2, 20), (1, 40), (3, 40), (6, 40), (6, 80))
"""How many eigenvalues must converge, and the length of the basis."""
ARPACK_TOLERANCES = (1e-2, 1e-3, 1e-4)


def as_audited(f: Transition, z: Tensor) -> tuple[Tensor, int]:
    """The radii by the calls that `silva_audit.measure.radii` makes, and the products spent."""
    samples = Leading(z.shape, 1)
    jacobian = Jacobian(f, z, "autograd", samples)
    found = extents(
        jacobian.product,
        z,
        samples,
        [Gauge()],
        precision=jacobian.precision,
        detail=TABLED_SAMPLES,
        outer_only=True,
    )
    return found.value[0], jacobian.products


def fastest_arpack(f: Transition, z: Tensor, truth: Tensor) -> tuple[str, Callable[[], object]]:
    """The name of ARPACK's fastest setting that is right, and a call that runs it on every sample.

    A setting is given up at its first wrong radius, or once it falls behind the best so far.
    """
    samples = [(f.sample(i), state, float(truth[i])) for i, state in enumerate(z.split(1))]
    best, best_seconds = None, math.inf
    for tol, (k, ncv) in product(ARPACK_TOLERANCES, ARPACK_BASES):
        start = time.process_time()
        for done, (alone, state, radius) in enumerate(samples, start=1):
            if not abs(by_arpack(alone, state, k, ncv, tol) - radius) <= ACCURACY:
                # The sample that was hard for one setting is the first test of the next.
                samples.insert(0, samples.pop(done - 1))
                break
            # The margin of a few samples allows for the hard ones, which come first.
            if time.process_time() - start > best_seconds * min(1, (done + 4) / len(samples)):
                break
        else:
            best, best_seconds = (k, ncv, tol), time.process_time() - start
    if best is None:
        raise SystemExit("no setting of ARPACK is right")
    name = "k={}, ncv={}, tol={:g}".format(*best)
    return name, lambda: [by_arpack(alone, state, *best) for alone, state, _ in samples]


def compare(f: Transition, z: Tensor, truth: Tensor) -> tuple[list[str], float, float]:
    """One row's cells, and the leads over the faster peer: the audit's, and `spectrum`'s.

    If one of our radii is wrong, nothing is timed, and the leads are NaN.
    """
    radii, products = as_audited(f, z)
    error = torch.stack([radii - truth, spectrum(f, z).radius.cpu() - truth]).abs().max()
    if not error <= ACCURACY:
        return [*"----", f"{error:.0e}", *"--"], math.nan, math.nan
    setting, arpack = fastest_arpack(f, z, truth)
    works = [partial(as_audited, f, z), partial(spectrum, f, z), arpack]
    if z[0].numel() <= LARGEST_DENSE and (by_dense(f, z) - truth).abs().max() <= ACCURACY:
        works.append(partial(by_dense, f, z))
    ours, lone, *peers = in_turns([partial(cpu_time, work) for work in works])
    share = products * cpu_time(partial(transposed(f, z), torch.randn_like(z)), 0.01) / ours
    times = [f"{1e3 * seconds:.1f}" for seconds in (ours, *peers)] + ["-"] * (2 - len(peers))
    cells = [*times, setting, f"{error:.0e}", str(products), f"{share:.0%}"]
    return cells, min(peers) / ours, min(peers) / lone


def compare_case(case: Case) -> tuple[list[str], float, float]:
    return compare(*prepared(case), true_radii(case))


def main() -> None:
    times = ("Ours, ms", "ARPACK, ms", "Dense, ms")
    columns = (*times, "ARPACK's setting", "Error", "Products", "In products", "Ratio", "spectrum")
    heading("Spectral radii", *COLUMNS, *columns, threads=1)
    audited: dict[bool, list[float]] = {True: [], False: []}
    alone: dict[bool, list[float]] = {True: [], False: []}
    wrong = []
    with worker() as ask:
        for case in chosen_cases():
            cells, ratio, lone_ratio = ask("benchmarks.spectra:compare_case", case)
            if math.isnan(ratio):
                wrong.append(" ".join(case.cells))
                row(*case.cells, *cells, "wrong", "-")
                continue
            audited[case.tuned].append(ratio)
            alone[case.tuned].append(lone_ratio)
            row(*case.cells, *cells, f"{ratio:.1f}x", f"{lone_ratio:.1f}x")
    summary(audited)
    print("\nBy `spectrum`:")
    summary(alone)
    if wrong:
        raise SystemExit(f"a radius is off by more than {ACCURACY:g} in: {'; '.join(wrong)}")


if __name__ == "__main__":
    main()
