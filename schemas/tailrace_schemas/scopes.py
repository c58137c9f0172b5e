"""Scopes: what a caller, an agent and so a run may do."""

from collections.abc import Iterable

ANY = "*"
"""Every scope. `orders:*` is every scope that starts with `orders:`."""


def covers(held: Iterable[str], wanted: str) -> bool:
    return any(
        scope == wanted or (scope.endswith(ANY) and wanted.startswith(scope[:-1])) for scope in held
    )


def missing(held: Iterable[str], wanted: Iterable[str]) -> list[str]:
    scopes = tuple(held)
    return [scope for scope in wanted if not covers(scopes, scope)]


def intersection(left: Iterable[str], right: Iterable[str]) -> tuple[str, ...]:
    ours, theirs = tuple(left), tuple(right)
    shared = [s for s in ours if covers(theirs, s)] + [s for s in theirs if covers(ours, s)]
    return tuple(dict.fromkeys(shared))
