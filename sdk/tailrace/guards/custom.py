"""Guards of the operator's own."""

import sys
from collections.abc import Awaitable, Iterable, Iterator
from pkgutil import resolve_name
from typing import Protocol

from tailrace.errors import ConfigError
from tailrace.guards.redaction import Finding, encoded
from tailrace_schemas.checks import Check

type Objection = bool | Iterable[str]


class Guard(Protocol):
    def __call__(self, check: Check, /) -> Objection | Awaitable[Objection]:
        """The pieces of the text that it objects to; or True for all of it, and False for none.

        The text has had its secrets redacted. A plain function is called in a thread.
        """


def load_guard(name: str, target: str) -> Guard:
    from tailrace.project import project_root

    if (root := str(project_root())) not in sys.path:
        sys.path.append(root)
    try:
        guard: Guard = resolve_name(target)
    except Exception as error:
        raise ConfigError(
            f"guards.custom.{name}: {target} cannot be imported ({type(error).__name__}: {error}). "
            "Write module:name, and keep the module beside tailrace.toml or install it."
        ) from error
    if not callable(guard) or isinstance(guard, type):
        raise ConfigError(f"guards.custom.{name}: {target} must be a function that takes a Check.")
    return guard


def located(objection: Objection, text: bytes) -> Iterator[Finding]:
    """Every place of each piece. One that is nowhere cannot be redacted, and has an empty span."""
    if isinstance(objection, bool):
        objection = [""] if objection else []
    for piece in map(
        encoded, dict.fromkeys([objection] if isinstance(objection, str) else objection)
    ):
        if not piece or (at := text.find(piece)) < 0:
            yield 0, 0, "custom"
            continue
        while at >= 0:
            yield at, at + len(piece), "custom"
            at = text.find(piece, at + len(piece))
