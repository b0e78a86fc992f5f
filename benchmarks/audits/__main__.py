"""What a whole audit costs, in CPU time on one thread, with its stages and how it scales.

python -m benchmarks.audits [api] [command] [scaling] [default] [quick] [tuned] [never] [CASE]...

Words narrow the run down: to some tables, efforts or cases.
"""

import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import torch

from silva_audit import Report, audit

from ..processes import COMMAND, cost
from ..timing import TURNS, heading, row
from ..words import picked
from .models import CASES, Built, Case, chain, convolutional, dense_loop

TARGETS = {"default": 20, "quick": 8}
"""In forward passes."""
LEAST_SHOWN_STAGE = 0.3
FACTORY = """
from benchmarks.audits.models import CASES

def build():
    return next(case for case in CASES if case.name == {name!r}).built()[0]
"""
SCALING: dict[str, Callable[[int], Built]] = {
    "3 points": lambda times: chain(3 * times, 32, 32),
    "10 points": lambda times: chain(10 * times, 32, 32),
    "3 samples of 16 x 28 x 28": lambda times: convolutional(3 * times, 16, 28),
    "200 samples of 32": lambda times: chain(1, 200 * times, 32),
    "25 steps of a hand-written loop": lambda times: dense_loop(32, 64, 25 * times),
}


def picked_cases() -> list[Case]:
    names, kinds = picked([case.name for case in CASES]), picked(("tuned", "never"))
    return [c for c in CASES if c.name in names and ("tuned" if c.tuned else "never") in kinds]


@torch.no_grad()
def forward_seconds(built: Built) -> float:
    """The least CPU time of three forward passes."""
    model, inputs = built
    times = []
    for _ in range(TURNS):
        began = time.process_time()
        model(*inputs)
        times.append(time.process_time() - began)
    return min(times)


def audited(built: Built, effort: str) -> Report:
    """A report whose times are CPU times, which other work on the machine does not change."""
    with mock.patch("time.perf_counter", time.process_time):
        return audit(*built, effort=effort)


def audit_seconds(built: Built, effort: str) -> float:
    """The least CPU time of three audits. One collection of garbage can double a short one."""
    times = []
    for _ in range(TURNS):
        began = time.process_time()
        audit(*built, effort=effort)
        times.append(time.process_time() - began)
    return min(times)


def fastest_audit(built: Built, effort: str) -> tuple[Report, float]:
    """The fastest of three audits, and the least time of the forward passes between them.

    A process's first passes pay for fresh pages of memory, which would flatter the audit.
    """
    turns = [(audited(built, effort), forward_seconds(built)) for _ in range(TURNS)]
    reports, units = zip(*turns, strict=True)
    return min(reports, key=lambda report: report.provenance.seconds), min(units)


def through_the_api() -> None:
    columns = ("Effort", "Verdict", "Seconds", "Forward passes", "Target", "Of those, by stage")
    heading("Whole audits, through `audit`", "State", "Tuned on", *columns)
    for case in picked_cases():
        built = case.built()
        for effort in picked(list(TARGETS)):
            report, unit = fastest_audit(built, effort)
            seconds, stages = report.provenance.seconds, report.provenance.stages
            profile = ", ".join(
                f"{stage} {stages[stage] / unit:.1f}"
                for stage in sorted(stages, key=stages.__getitem__, reverse=True)
                if stages[stage] >= LEAST_SHOWN_STAGE * unit
            )
            figures = f"{seconds:.1f}", f"{seconds / unit:.1f}", TARGETS[effort]
            tuned = "yes" if case.tuned else "no"
            row(case.description, tuned, effort, report.verdict, *figures, profile)


def through_the_command() -> None:
    columns = ("Effort", "Seconds", "Forward passes", "Peak MiB")
    heading("Whole audits, through the command, start-up and files included", "State", *columns)
    os.environ |= {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(Path(__file__).parents[2])}
    for case in picked_cases():
        model, inputs = built = case.built()
        _, unit = fastest_audit(built, "quick")
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "factory.py").write_text(FACTORY.format(name=case.name))
            torch.save({"model": model.state_dict(), "inputs": inputs}, Path(folder, "model.pt"))
            for effort in picked(list(TARGETS)):
                words = ["model.pt", "--model", "factory.py:build"]
                if effort == "quick":
                    words.append("--quick")
                spent = cost(COMMAND, *words, folder=folder, codes=(0, 1))
                seconds = spent.cores * spent.seconds
                figures = f"{seconds:.1f}", f"{seconds / unit:.1f}", f"{spent.mib:.0f}"
                row(case.description, effort, *figures)


def scaling() -> None:
    columns = ("Effort", "Seconds", "At ten times as many", "Ratio (target 12)")
    heading("Ten times the work", "Work", *columns)
    for name, build in SCALING.items():
        for effort in picked(list(TARGETS)):
            seconds = []
            for times in (1, 10):
                torch.manual_seed(0)
                seconds.append(audit_seconds(build(times), effort))
            few, many = seconds
            row(name, effort, f"{few:.2f}", f"{many:.2f}", f"{many / few:.1f}")


def main() -> None:
    torch.set_num_threads(1)
    audit(*dense_loop(4, 8))  # Imports.
    tables = {"api": through_the_api, "command": through_the_command, "scaling": scaling}
    for name in picked(list(tables)):
        tables[name]()


if __name__ == "__main__":
    main()
