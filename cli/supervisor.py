"""Runs the command in a child process, so that a model's code cannot choose the exit code.

`os._exit(0)` or C's `exit(0)` in a model would otherwise read as a pass. The child is forked before
torch is imported, so it costs no second start-up. It stays in the terminal's process group. Where
there is no fork, as on Windows, the command is started a second time.
"""

import math
import mmap
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from .output import complain

# CI and SLURM cancel a job with SIGTERM.
_INTERRUPTS = (signal.SIGINT, signal.SIGTERM)
# A signal to the whole group reaches the child twice, the second time by way of the parent. Signals
# this close together count as one, so that the second does not cut the clean-up short.
_SAME_INTERRUPT_SECONDS = 0.5
# These answer so fast that a fork would show.
_WITHOUT_A_MODEL = ("--help", "-h", "--version", "explain", "compare")
_PR_SET_PDEATHSIG = 1  # From Linux's <sys/prctl.h>.

# Memory that both processes share: the exit code that the command chose, plus 1; or 0 until then.
_chosen = mmap.mmap(-1, 1)
# For a child that was not forked, this variable names a file that holds that memory.
_CHOSEN_FILE = "SILVA_AUDIT_EXIT_CODE_FILE"


def supervised(command: Callable[[], int]) -> NoReturn:
    """Exit with the code that `command` returns, or with 2 if its process ends before it does."""
    global _chosen
    runs_no_model = len(sys.argv) > 1 and sys.argv[1] in _WITHOUT_A_MODEL
    if path := os.environ.pop(_CHOSEN_FILE, None):
        with Path(path).open("r+b") as file:
            _chosen = mmap.mmap(file.fileno(), 1)
    elif not runs_no_model:
        if not hasattr(os, "fork"):
            sys.exit(_exit_code_of_a_second_start())
        _continue_in_a_fork()
    _on_interrupt(_raising_once())
    try:
        code = command()
    except SystemExit as ending:  # Shell completion ends so. A model's own never gets this far.
        code = int(ending.code or 0)
    _chosen[0] = code + 1
    sys.exit(code)


def abort(message: str) -> NoReturn:
    """Print an error and end the command at once with exit code 2, from any thread."""
    complain(message)
    _chosen[0] = 2 + 1
    os._exit(2)


def _continue_in_a_fork() -> None:
    """Return in a child, which is handed every interrupt. The parent exits once that has ended."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If it is ignored, waiting fails.
    reading, writing = os.pipe()
    # An interrupt waits until each process has its handler.
    signal.pthread_sigmask(signal.SIG_BLOCK, _INTERRUPTS)
    if child := os.fork():

        def hand_on(number: int) -> None:
            with suppress(ProcessLookupError):
                os.kill(child, number)

        _on_interrupt(hand_on)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        os._exit(_exit_code(_chosen[0], status))
    os.close(writing)
    _end_with_parent(reading)


def _exit_code_of_a_second_start() -> int:
    """Return the exit code of the command, which a new interpreter runs from its start."""
    import subprocess
    import tempfile

    # Windows' console gives Ctrl-C to both processes, and `os.kill` would only kill the child.
    _on_interrupt(lambda _: None)
    try:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            chosen = Path(folder, "exit-code")
            chosen.write_bytes(bytes(1))
            environment = os.environ | {_CHOSEN_FILE: str(chosen)}
            status = subprocess.call([sys.executable, *sys.orig_argv[1:]], env=environment)
            return _exit_code(chosen.read_bytes()[0], status)
    except OSError as error:
        complain(f"cannot start the process that does the work: {error}")
        return 2


def _exit_code(chosen: int, status: int) -> int:
    """Return the command's exit code, from what its child left in `_chosen` and its status."""
    if chosen:
        return chosen - 1
    if -status in _INTERRUPTS:
        return 130
    with suppress(OSError):  # An exception here would end this process with exit code 1.
        from silva_audit.batch.process import death

        complain(f"the process {death(status)}")
    return 2


def _on_interrupt(action: Callable[[int], None]) -> None:
    """Call `action` with the number of each interrupt, but for one that is set to be ignored."""
    for number in _INTERRUPTS:
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, lambda received, _: action(received))
    if sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _INTERRUPTS)


def _raising_once() -> Callable[[int], None]:
    """Return a function that raises `KeyboardInterrupt`, unless it has only just done so."""
    raised_at = -math.inf

    def interrupt(_: int) -> None:
        nonlocal raised_at
        if time.monotonic() - raised_at > _SAME_INTERRUPT_SECONDS:
            raised_at = time.monotonic()
            raise KeyboardInterrupt

    return interrupt


def _end_with_parent(pipe: int) -> None:
    """Have this process end when its parent does, which alone can write to the `pipe`."""

    def wait() -> None:
        os.read(pipe, 1)
        os._exit(2)

    threading.Thread(target=wait, daemon=True).start()
    # The thread cannot run while native code holds the interpreter's lock. The kernel can.
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
