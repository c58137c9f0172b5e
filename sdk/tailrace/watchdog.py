"""Hearing that the process is about to use the network, start a program or change a file.

It rests on Python's audit events. It catches mistakes, and is no sandbox: a connection that is
already open, and C code such as uvloop's, raise no event.
"""

import functools
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal

type Act = Literal["network", "local"]
type Watcher = Callable[[Act, str], None]
"""Given the kind of act and, for the network, the host. It stops the act by raising."""

_WRITING = os.O_WRONLY | os.O_RDWR
_SENDS = {"socket.connect", "socket.sendto", "socket.sendmsg"}
_LOOKUPS = {"socket.getaddrinfo", "socket.gethostbyname"}
_LOCAL = {
    *("subprocess.Popen", "os.system", "os.exec", "os.posix_spawn", "os.fork", "os.kill"),
    *("open", "sqlite3.connect", "os.remove", "os.rename", "os.truncate"),
    *("os.mkdir", "os.rmdir", "os.link", "os.symlink", "os.chmod"),
}

_watchers: list[Watcher] = []


@contextmanager
def watching(watcher: Watcher) -> Iterator[None]:
    """In every thread."""
    _listen()
    _watchers.append(watcher)
    try:
        yield
    finally:
        _watchers.remove(watcher)


@functools.cache
def _listen() -> None:
    sys.addaudithook(_hear)  # It cannot be removed again.


def _hear(event: str, details: tuple[Any, ...]) -> None:
    if _watchers and (act := _act(event, details)):
        for watcher in tuple(_watchers):
            watcher(*act)


def _act(event: str, details: tuple[Any, ...]) -> tuple[Act, str] | None:
    if event in _SENDS:
        is_internet = isinstance(details[1], tuple)
        return ("network", str(details[1][0])) if is_internet else ("local", "")
    if event in _LOOKUPS and details[0] is not None:
        return "network", os.fsdecode(details[0])
    if event not in _LOCAL or (event == "open" and not details[2] & _WRITING):
        return None
    # An import saves its bytecode: by name, and then through the descriptor that it got.
    path = details[0] if details else ""
    is_import = "__pycache__" in str(path) or (event == "open" and isinstance(path, int))
    return None if is_import else ("local", "")
