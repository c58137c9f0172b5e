"""Finding the files under some paths, and keeping track of what they held."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath

from pathspec import GitIgnoreSpec

from tailrace.errors import InvalidInput
from tailrace.memory.readers import Unreadable, is_known, read
from tailrace.project import project_root
from tailrace_schemas.retrieval import Document, DocumentSummary

type _Ignores = tuple[tuple[Path, GitIgnoreSpec], ...]
"""The .gitignore files that apply, innermost first."""

_NEVER_ENTERED = frozenset({"node_modules", "__pycache__"})


class Files:
    """Iterate once for the documents. A file's label is its path from the project's folder."""

    def __init__(self, paths: Iterable[str | os.PathLike[str]]) -> None:
        self.problems: list[str] = []
        self.ignored = 0
        self._project = project_root().resolve()
        self._roots = [Path(path).resolve() for path in paths]
        self._root_labels = [PurePosixPath(self._label(root)) for root in self._roots]
        self._origins: dict[str, str] = {}
        self._unread: set[PurePosixPath] = set()
        for root in self._roots:
            if not root.exists():  # A mistyped folder must not look like an emptied one.
                raise InvalidInput(f"There is no file or folder {self._label(root)!r}.")

    def __iter__(self) -> Iterator[Document]:
        found = (self._walk(root, ()) if root.is_dir() else [root] for root in self._roots)
        for file in dict.fromkeys(file for files in found for file in files):
            for where, document in read(file, self._label(file)):
                if isinstance(document, Unreadable):
                    self._complain(file, f"{where}: {document}")
                elif earlier := self._origins.get(document.id):
                    self._complain(file, f"{where}: {earlier} already has the id {document.id!r}.")
                else:
                    self._origins[document.id] = where
                    yield document

    def has_lost(self, stored: DocumentSummary) -> bool:
        """Whether a document came from under these paths, and is surely there no longer."""
        if stored.source is None or stored.id in self._origins:
            return False
        source = PurePosixPath(stored.source)
        lineage = {source, *source.parents}
        return lineage.isdisjoint(self._unread) and not lineage.isdisjoint(self._root_labels)

    def _walk(self, folder: Path, ignores: _Ignores) -> Iterator[Path]:
        try:
            entries = sorted(folder.iterdir())
            if (rules := folder / ".gitignore").is_file():
                lines = rules.read_text(encoding="utf-8-sig", errors="replace").splitlines()
                ignores = ((folder, GitIgnoreSpec.from_lines(lines)), *ignores)
        except (OSError, ValueError) as error:
            self._complain(folder, f"{self._label(folder)}: cannot be read: {error}.")
            return
        for entry in entries:
            # A link may lead out of the tree, to something that nobody meant to share.
            if entry.name.startswith(".") or entry.is_symlink() or _is_ignored(entry, ignores):
                continue
            if entry.is_dir():
                if entry.name not in _NEVER_ENTERED:
                    yield from self._walk(entry, ignores)
            elif entry.is_file() and is_known(entry):
                yield entry
            else:
                self.ignored += 1

    def _label(self, path: Path) -> str:
        inside = path.is_relative_to(self._project)
        label = (path.relative_to(self._project) if inside else path).as_posix()
        return label.encode(errors="backslashreplace").decode()

    def _complain(self, path: Path, problem: str) -> None:
        self.problems.append(problem)
        self._unread.add(PurePosixPath(self._label(path)))


def _is_ignored(path: Path, ignores: _Ignores) -> bool:
    slash = "/" if path.is_dir() else ""
    for folder, rules in ignores:
        verdict = rules.check_file(path.relative_to(folder).as_posix() + slash).include
        if verdict is not None:
            return verdict
    return False
