"""Processes that time their work on equal terms, and a race between them.

Each side of a comparison runs in a worker of its own: on one thread, and with an allocator that
keeps the memory it has used. Otherwise glibc maps every large tensor anew, and the side that
allocates more is charged for page faults. A worker times in CPU seconds, and the sides take turns,
so that a busy machine slows them alike.
"""

import os
import pickle
import pkgutil
import subprocess
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .timing import cpu_time, in_turns

ROOT = Path(__file__).resolve().parents[1]
PEERS = ROOT / ".peers"
EQUAL_TERMS = {
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MALLOC_MMAP_THRESHOLD_": str(2**30),
    "MALLOC_TRIM_THRESHOLD_": str(2**33),
}

Worker = Callable[..., Any]
"""Called with "module:function" and its arguments, it returns what that gives in the worker."""


@contextmanager
def worker(library: Path = ROOT) -> Iterator[Worker]:
    """Start a process that imports `silva_networks` from the folder `library`."""
    if not (library / "silva_networks").is_dir():
        raise SystemExit("silva-networks 1.2.2 is missing: run `make .peers/silva_networks`")
    path = os.pathsep.join(map(str, (library, ROOT)))
    with subprocess.Popen(
        [sys.executable, "-P", "-m", "benchmarks.workers"],
        env=os.environ | EQUAL_TERMS | {"PYTHONPATH": path},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as process:

        def ask(function: str, *arguments: Any) -> Any:
            assert process.stdin and process.stdout
            pickle.dump((function, arguments), process.stdin)
            process.stdin.flush()
            try:
                return pickle.load(process.stdout)
            except EOFError:
                raise SystemExit("a benchmark worker failed; its error is above") from None

        try:
            found = ask("benchmarks.workers:library_folder")
            if found != library.resolve():
                raise SystemExit(f"the worker imported silva_networks from {found}, not {library}")
            yield ask
        finally:
            process.kill()


def library_folder() -> Path:
    """Return the folder from which this process imports `silva_networks`."""
    import silva_networks

    return Path(silva_networks.__file__).resolve().parents[1]


_entered: list[Callable[[], Any]] = []


def enter(work: Callable[[], Any]) -> None:
    """Make `work` what this worker runs in the next `race`."""
    _entered[:] = [work]


def time_entered() -> float:
    """Return the CPU seconds of one turn at the work that was entered."""
    return cpu_time(_entered[0])


def race(workers: Sequence[Worker]) -> list[float]:
    """Return each worker's best CPU seconds for the work that it has entered."""
    return in_turns([lambda ask=ask: ask("benchmarks.workers:time_entered") for ask in workers])


def _serve() -> None:
    warnings.simplefilter("ignore")
    answers, sys.stdout = sys.stdout.buffer, None  # TorchDEQ prints its settings.
    while True:
        function, arguments = pickle.load(sys.stdin.buffer)
        pickle.dump(pkgutil.resolve_name(function)(*arguments), answers)
        answers.flush()


if __name__ == "__main__":
    _serve()
