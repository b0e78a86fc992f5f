"""Every benchmark that needs no GPU, each in a process of its own."""

import subprocess
import sys

NAMES = (
    "layers",
    "spectra",
    "solves",
    "implicit",
    "training",
    "command",
    "audits",
    "scale",
    "watching",
    "sweeping",
    "coverage",
    "calibration",
    "repairs",
)

for name in NAMES:
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=True)
