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

failed = []
for name in NAMES:
    if subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=False).returncode:
        failed.append(name)
if failed:
    raise SystemExit(f"These benchmarks failed: {', '.join(failed)}")
