"""The time and peak memory of a whole process."""

import json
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
    """Run a command to its end, which must be one of the exit `codes`.

    A process inherits its parent's peak memory, so this file starts it as a small script.
    """
    words = [str(word) for word in command]
    launcher = [sys.executable, "-I", __file__, *words]
    printed = subprocess.check_output(launcher, cwd=folder)
    code, figures = json.loads(printed)
    spent = Cost(*figures)
    if code not in codes:
        raise SystemExit(f"{' '.join(words)} ended with {code}:\n{spent.output}")
    return spent


def _run(words: list[str]) -> tuple[int, Cost]:
    began = time.perf_counter()
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    unit = 2**20 if sys.platform == "darwin" else 2**10
    seconds = time.perf_counter() - began
    cores = (usage.ru_utime + usage.ru_stime) / seconds
    return process.returncode, Cost(seconds, usage.ru_maxrss / unit, output, cores)


if __name__ == "__main__":
    print(json.dumps(_run(sys.argv[1:])))
