"""What has changed in a workspace, as commands for `git fast-import`.

Git never looks at files that a sandbox has had. It would enter nested repositories and honour their
configuration, and it opens files by path, so a folder swapped for a link at the right moment would
have it commit the runner's own files. Here every name is opened from its folder's descriptor, and
no link is followed.
"""

import errno
import hashlib
import os
import re
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from pathspec import GitIgnoreSpec
from pathspec.patterns.gitignore.spec import GitIgnoreSpecPattern

from tailrace.errors import InvalidInput
from tailrace.sandbox.contract import MB

MAX_ENTRIES = 500_000
MAX_DEPTH = 64
_MAX_IGNORE_BYTES = 64 * 1024
_SETTLED_NANOSECONDS = 2_000_000_000

_FILE, _PROGRAM, _LINK, _SUBMODULE = b"100644", b"100755", b"120000", b"160000"
# What some file system would take for .git. Git refuses to check these out.
_GIT_ITSELF = re.compile(rb"(^|\\)(\.git|git~1)[. ]*($|[:\\])", re.IGNORECASE)
_GIT_MODULES = re.compile(rb"(^|\\)(\.gitmodules|gitmod~\d|gi7eba~\d)[. ]*($|:)", re.IGNORECASE)
# The command is still running, and has removed the entry or made it something else.
_CHANGED_MEANWHILE = (errno.ENOENT, errno.ELOOP, errno.ENOTDIR, errno.EINVAL, errno.ENXIO)

type _Ignores = tuple[tuple[bytes, GitIgnoreSpec], ...]
"""The .gitignore files that apply, innermost first, each with its folder."""
type Hashes = dict[bytes, tuple[tuple[int, int, int], bytes]]
"""Each file's hash, for as long as its inode, size and change time are these."""


class Entry(NamedTuple):
    mode: bytes
    hash: bytes
    size: int


def entries_of(listing: bytes) -> dict[bytes, Entry]:
    """From `git ls-tree -r -l -z`."""
    entries = {}
    for line in listing.split(b"\0")[:-1]:
        about, _, path = line.partition(b"\t")
        mode, _, name, size = about.split()
        entries[path] = Entry(mode, name, int(size) if size.isdigit() else 0)
    return entries


def changes(folder: Path, tracked: dict[bytes, Entry], hashes: Hashes, limit_mb: int) -> bytes:
    """Empty if the folder is as `tracked` has it."""
    walk = _Walk(tracked, hashes, limit_mb)
    with _opened(os.fsencode(folder), None, os.O_DIRECTORY) as root:
        walk.visit(root, b"", (), is_ignored=False)
    gone = [path for path, entry in tracked.items() if path not in walk.seen]
    return b"".join([*(b"D %s\n" % _quoted(path) for path in gone), *walk.commands])


class _Walk:
    def __init__(self, tracked: dict[bytes, Entry], hashes: Hashes, limit_mb: int) -> None:
        self._tracked, self._hashes, self._limit_mb = tracked, hashes, limit_mb
        self._room, self._entries = limit_mb * MB, 0
        self._folders = {path[: m.start()] for path in tracked for m in re.finditer(b"/", path)}
        self.seen: set[bytes] = set()
        self.commands: list[bytes] = []

    def visit(self, folder: int, prefix: bytes, ignores: _Ignores, *, is_ignored: bool) -> None:
        if prefix.count(b"/") > MAX_DEPTH:
            raise InvalidInput(f"The workspace has folders more than {MAX_DEPTH} deep.")
        if rules := _rules_in(folder):
            ignores = ((prefix, rules), *ignores)
        with os.scandir(folder) as listing:
            for found in listing:
                self._entries += 1
                if self._entries > MAX_ENTRIES:
                    raise InvalidInput(f"The workspace has more than {MAX_ENTRIES:,} files.")
                name = os.fsencode(found.name)
                try:
                    if not _GIT_ITSELF.search(name):
                        self._take(folder, name, prefix + name, ignores, is_ignored)
                except OSError as error:
                    if error.errno not in _CHANGED_MEANWHILE:
                        shown = (prefix + name).decode(errors="replace")
                        raise InvalidInput(f"{shown!r} cannot be read: {error.strerror}.") from None

    def _take(self, folder: int, name: bytes, path: bytes, ignores: _Ignores, hidden: bool) -> None:
        mode, old = os.lstat(name, dir_fd=folder).st_mode, self._tracked.get(path)
        if stat.S_ISDIR(mode):
            hidden = hidden or _is_ignored(path + b"/", ignores)
            if old and old.mode == _SUBMODULE:
                self.seen.add(path)
            elif not hidden or path in self._folders:
                # A nested repository is saved as plain files.
                with _opened(name, folder, os.O_DIRECTORY) as inner:
                    self.visit(inner, path + b"/", ignores, is_ignored=hidden)
        elif old is None and (hidden or _is_ignored(path, ignores)):
            return
        elif stat.S_ISLNK(mode) and not _GIT_MODULES.search(name):
            self._record(path, _LINK, os.readlink(name, dir_fd=folder))
        elif stat.S_ISREG(mode):
            with _opened(name, folder) as file:
                self._take_file(file, path, old)

    def _take_file(self, file: int, path: bytes, old: Entry | None) -> None:
        about = os.fstat(file)
        if not stat.S_ISREG(about.st_mode):
            return
        mode = _PROGRAM if about.st_mode & stat.S_IXUSR else _FILE
        if old and old.size == about.st_size and old.hash == self._hash(file, path, about):
            self.seen.add(path)
            if mode != old.mode:
                self.commands.append(b"M %s %s %s\n" % (mode, old.hash, _quoted(path)))
            return
        self._require_room(path, about.st_size)
        self._record(path, mode, os.pread(file, about.st_size, 0))

    def _hash(self, file: int, path: bytes, about: os.stat_result) -> bytes:
        stamp = about.st_ino, about.st_size, about.st_ctime_ns
        if (known := self._hashes.get(path)) and known[0] == stamp:
            return known[1]
        # A file written within one tick of the clock can change again and keep its time.
        is_settled = time.time_ns() - about.st_ctime_ns > _SETTLED_NANOSECONDS
        digest = hashlib.sha1(b"blob %d\0" % about.st_size)
        for offset in range(0, about.st_size, MB):
            digest.update(os.pread(file, MB, offset))
        if is_settled:
            self._hashes[path] = stamp, digest.hexdigest().encode()
        return digest.hexdigest().encode()

    def _record(self, path: bytes, mode: bytes, content: bytes) -> None:
        self.seen.add(path)
        name = hashlib.sha1(b"blob %d\0%s" % (len(content), content)).hexdigest().encode()
        if self._tracked.get(path) != Entry(mode, name, len(content)):
            head = b"M %s inline %s\ndata %d\n" % (mode, _quoted(path), len(content))
            self._require_room(path, len(head) + len(content))
            self._room -= len(head) + len(content)
            self.commands += [head, content, b"\n"]

    def _require_room(self, path: bytes, size: int) -> None:
        if size > self._room:
            raise InvalidInput(
                f"With {path.decode(errors='replace')!r} the changes exceed {self._limit_mb} MiB "
                "(sandbox.checkpoint_mb). Remove large files, or list them in .gitignore."
            )


@contextmanager
def _opened(name: bytes, folder: int | None, flags: int = 0) -> Iterator[int]:
    # Without O_NONBLOCK, opening a named pipe waits for ever.
    descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | flags, dir_fd=folder)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _rules_in(folder: int) -> GitIgnoreSpec | None:
    try:
        with _opened(b".gitignore", folder) as file:
            text = os.pread(file, _MAX_IGNORE_BYTES + 1, 0)
    except OSError:
        return None
    if len(text) > _MAX_IGNORE_BYTES:
        raise InvalidInput(f"A .gitignore is above {_MAX_IGNORE_BYTES // 1024} KiB.")
    patterns: list[GitIgnoreSpecPattern] = []
    for line in text.decode("utf-8-sig", errors="replace").splitlines():
        with suppress(ValueError, re.error):  # Git passes over a malformed line too.
            patterns += GitIgnoreSpec.from_lines([line], backend="simple").patterns
    # A backtracking engine would let a pattern hold the runner up.
    return GitIgnoreSpec(patterns, backend="re2") if patterns else None


def _is_ignored(path: bytes, ignores: _Ignores) -> bool:
    for prefix, rules in ignores:
        verdict = rules.check_file(path[len(prefix) :].decode(errors="replace")).include
        if verdict is not None:
            return verdict
    return False


def _quoted(path: bytes) -> bytes:
    return b'"%s"' % re.sub(rb'[\x00-\x1f"\\]', lambda found: b"\\%03o" % found[0][0], path)
