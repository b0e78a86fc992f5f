"""Taking turns in an output folder, which the jobs of an array may share."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock

from ..errors import AuditError

LOCK_FILE = ".silva-audit.lock"


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep every other run from changing the folder's reports during the block.

    The folder is created if need be, and blocks may nest. The operating system frees the lock of
    a process that is killed. Raises `AuditError` if the folder cannot be written.
    """
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder.resolve() / LOCK_FILE, is_singleton=True)
        lock.acquire()
    except FileExistsError:
        raise AuditError(f"{folder} is a file, not a folder; pass another --out") from None
    except OSError as error:
        raise AuditError(
            f"cannot write in {folder}: {error.strerror}; pass another --out"
        ) from None
    try:
        yield
    finally:
        if lock.lock_counter == 1:
            # Deleted while it is held: filelock then makes a waiter start again, with a new file.
            # Windows refuses, and there filelock deletes it.
            with contextlib.suppress(OSError):
                Path(lock.lock_file).unlink()
        lock.release()
