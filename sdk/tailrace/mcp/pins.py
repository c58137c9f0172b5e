"""The lock file: each server's tools, as they were when a developer last looked.

A model is shown these and nothing that a server says later, so every runner agrees, and an agent
is registered with no server running.
"""

import json
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from tailrace.config import Settings
from tailrace.errors import ConfigError
from tailrace_schemas.conversation import JsonSchema

LOCK_FILE = "mcp.lock"
MAX_TOOLS = 1000


class Definition(msgspec.Struct, frozen=True, omit_defaults=True):
    """Without the server's annotations, which are claims that nothing here acts on."""

    name: str
    description: str
    input_schema: JsonSchema
    output_schema: JsonSchema | None = None


type Lock = dict[str, list[Definition]]


@dataclass
class Pinning:
    """What was found, by the server's name."""

    tenant: str
    only: Collection[str]
    settings: Settings | None
    before: Lock = field(default_factory=dict)
    after: Lock = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    _files: dict[Path, Lock] = field(default_factory=dict)

    def covers(self, server: str) -> bool:
        return not self.only or server in self.only

    def note(self, path: Path, server: str, found: list[Definition]) -> None:
        """A name may be declared twice, with two allowlists."""
        lock = self._files.setdefault(path, read_lock(path))
        self.before.setdefault(server, lock.get(server, []))
        merged = {each.name: each for each in (*self.after.get(server, ()), *found)}
        lock[server] = self.after[server] = [merged[name] for name in sorted(merged)]

    def save(self) -> None:
        for path, lock in self._files.items():
            # In ASCII, so that a character which no reader would see shows in a diff.
            text = json.dumps(msgspec.to_builtins(dict(sorted(lock.items()))), indent=2)
            draft = path.with_name(f"{path.name}.new")
            draft.write_text(f"{text}\n")
            draft.replace(path)


under_way: ContextVar[Pinning | None] = ContextVar("pinning", default=None)


@contextmanager
def pinning(
    *only: str, tenant: str = "local", settings: Settings | None = None, save: bool = True
) -> Iterator[Pinning]:
    """Each McpServer that is made in the block, or each one named, is asked for its tools."""
    token = under_way.set(work := Pinning(tenant, only, settings))
    try:
        yield work
    finally:
        under_way.reset(token)
    if save:
        work.save()


def read_lock(path: Path) -> Lock:
    try:
        return msgspec.json.decode(path.read_bytes(), type=dict[str, list[Definition]])
    except FileNotFoundError:
        return {}
    except (OSError, msgspec.DecodeError) as error:
        raise ConfigError(f"{path} cannot be read: {error}. Remove it and pin again.") from None
