"""The time and peak memory of a whole process."""

import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

COMMAND = str(Path(sys.executable).with_name("silva-audit"))


class Cost(NamedTuple):
    seconds: float
    mib: float
    output: str
    cores: float
    """CPU time over wall time, children included."""


def cost(*command: object, folder: Path | str, codes: tuple[int, ...] = (0,)) -> Cost:
    """Run a command to its end, which must be one of the exit `codes`."""
    began = time.perf_counter()
    words = [str(word) for word in command]
    with subprocess.Popen(words, cwd=folder, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode not in codes:
        raise SystemExit(f"{' '.join(words)} ended with {process.returncode}:\n{output}")
    unit = 2**20 if sys.platform == "darwin" else 2**10
    seconds = time.perf_counter() - began
    return Cost(
        seconds, usage.ru_maxrss / unit, output, (usage.ru_utime + usage.ru_stime) / seconds
    )
