"""Each workspace's place on disk, removed at its end or, if its runner was killed, by the next."""

import asyncio
import fcntl
import logging
import os
import subprocess
import tempfile
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path

log = logging.getLogger("tailrace")

_PREFIX = "tailrace-"


@asynccontextmanager
async def private_folder(root: Path) -> AsyncIterator[Path]:
    """The kernel drops a dead process's locks, so a lock that can be taken marks a leftover."""
    await asyncio.to_thread(_sweep, root)
    with _new_lock(root) as lock:
        folder = lock.with_suffix("")
        folder.mkdir(mode=0o700)
        try:
            yield folder
        finally:
            await asyncio.shield(asyncio.to_thread(_remove, lock))


@contextmanager
def _new_lock(root: Path) -> Iterator[Path]:
    while True:
        descriptor, name = tempfile.mkstemp(".lock", _PREFIX, root)
        with os.fdopen(descriptor, "w") as file:
            if _take(file.fileno()):  # Else a sweep found it in the moment before it was locked.
                yield Path(name)
                return


def _take(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return os.fstat(descriptor).st_nlink > 0


def _sweep(root: Path) -> None:
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    for lock in root.glob(f"{_PREFIX}*.lock"):
        with suppress(FileNotFoundError), lock.open("r+") as file:
            if _take(file.fileno()):
                _remove(lock)


def _remove(lock: Path) -> None:
    # These follow no link and take any depth. A command may have left folders read-only.
    folder = lock.with_suffix("")
    subprocess.run(["chmod", "-R", "u+rwX", "--", folder], stderr=subprocess.DEVNULL)
    if subprocess.run(["rm", "-rf", "--", folder], stderr=subprocess.DEVNULL).returncode:
        log.warning("The workspace %s could not be removed; the next run will try again.", folder)
    else:
        lock.unlink(missing_ok=True)
