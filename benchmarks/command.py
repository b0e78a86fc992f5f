"""The cold command against `python -c "import torch"`: the best of five new processes each."""

import sys
import tempfile
from pathlib import Path

from .processes import COMMAND, cost
from .timing import heading, row

DEMO = Path(__file__).parents[1] / "examples" / "demo.py"
CASES = {
    'python -c "import torch"': ((sys.executable, "-c", "import torch"), ""),
    "silva-audit digits.pt": ((COMMAND, "digits.pt"), "4"),
    "silva-audit --help": ((COMMAND, "--help"), "0.33"),
    "silva-audit render reports/digits.json": ((COMMAND, "render", "reports/digits.json"), ""),
}


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        cost(sys.executable, DEMO, ".", folder=folder)
        # Taking turns spreads a busy moment over all the cases.
        rounds = [
            [cost(*command, folder=folder).seconds for command, _ in CASES.values()]
            for _ in range(5)
        ]
    best = [min(times) for times in zip(*rounds, strict=True)]
    heading("Cold start", "Command", "Seconds", "Times the import", "Target, at most")
    for (name, (_, target)), seconds in zip(CASES.items(), best, strict=True):
        row(f"`{name}`", f"{seconds:.2f}", f"{seconds / best[0]:.2f}", target)


if __name__ == "__main__":
    main()
