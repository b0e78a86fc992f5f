"""On a GPU: the audit's numbers against the CPU's, and radii and solves beside the peers.

python -m benchmarks.gpu
"""

import torch

from silva_audit import Settings, audit
from tests.zoo.auditing import tripped
from tests.zoo.faulty import faulty
from tests.zoo.healthy import healthy

from .contest import Closure, fastest_solve
from .prepare import prepared, true_radii
from .spectra import compare
from .timing import TURNS, heading, row, summary
from .workers import time_entered
from .workloads import CASES


def agreement() -> None:
    """The calibration models, with TF32 and autocast switched on around the audit."""
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    specimens = [s for s in (*faulty(), *healthy()) if "/numpy/" not in s.name]
    differing, gap = [], 0.0
    for specimen in specimens:
        model, inputs = specimen.made()
        here = audit(model, inputs, Settings())
        with torch.autocast("cuda"):
            there = audit(model, inputs, Settings(device="cuda"))
        if here.verdict != there.verdict or specimen.rule not in (
            None,
            *tripped(there, "fail", "warn"),
        ):
            differing.append(specimen.name)
        elif specimen.rule is None and here.points[0].dtype in ("float32", "float64"):
            gap = max(gap, (here.samples.damped_radius - there.samples.damped_radius).abs().max())
    torch.backends.cuda.matmul.fp32_precision = "ieee"
    print(
        f"Models judged otherwise than on the CPU: {len(differing)} of {len(specimens)} {differing}"
    )
    print(f"Largest difference in a healthy model's radius: {gap:.1e}")


def _solve_seconds(library: str, job: Closure) -> float:
    if fastest_solve(library, job) is None:
        raise SystemExit(f"{library}: no setting gives the right answer")
    return min(time_entered() for _ in range(TURNS))


def speed() -> None:
    torch.backends.cudnn.conv.fp32_precision = "ieee"
    columns = ("Radii, ms", "Lead over ARPACK or dense", "Solve, ms", "Lead over TorchDEQ")
    heading(torch.cuda.get_device_name(), "Family", "State", "Radius", "Weights", *columns)
    radii, solves = [], []
    # ARPACK goes to the device and back for each product of each sample, so batches stay small.
    for case in (c for c in CASES if c.tuned and c.trained and c.radius > 0.9 and c.shape[0] <= 16):
        f, z = prepared(case)
        f, z = f.cuda(), z.cuda()
        cells, lead, _ = compare(f, z, true_radii(case))
        ours, theirs = (_solve_seconds(library, Closure(f)) for library in ("ours", "TorchDEQ"))
        radii.append(lead)
        solves.append(theirs / ours)
        row(*case.cells, cells[0], f"{lead:.1f}x", f"{1e3 * ours:.2f}", f"{theirs / ours:.1f}x")
    summary({True: radii})
    summary({True: solves})


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a CUDA device")
    agreement()
    speed()


if __name__ == "__main__":
    main()
