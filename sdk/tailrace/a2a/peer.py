"""`A2aPeer`: a remote agent, as its card was pinned, as one tool of the kit."""

import asyncio
import re
from collections.abc import Mapping
from datetime import UTC, datetime
from importlib import import_module
from pathlib import Path
from typing import Any, Unpack

from tailrace.config_loader import load_settings
from tailrace.context import ToolContext
from tailrace.errors import ConfigError, TailraceError
from tailrace.mcp.endpoint import PerCall
from tailrace.mcp.pins import Definition, Pinning, read_lock, under_way
from tailrace.portable.remote import setting_up
from tailrace.portable.schema_tool import SchemaTool
from tailrace.portable.schemas import holding
from tailrace.project import project_root
from tailrace.residents import on_shared_loop
from tailrace.shapes import Shape
from tailrace.tools import ToolOptions
from tailrace_schemas import names
from tailrace_schemas.conversation import JsonSchema

LOCK_FILE = "a2a.lock"
TEXT_SCHEMA: JsonSchema = {"type": "string"}

_URL = re.compile(r"https?://\S+")
_CALLING = "tailrace.a2a.calling"
_TASK_ID = "In place of input: an unfinished task of an earlier call, to wait for or to answer."


class PeerLost(TailraceError):
    """A message was sent and no sensible answer came, so the peer may have acted on it."""


class A2aPeer(SchemaTool):
    """Making one reads the lock file and calls nobody. It takes the options of `@tool`.

    `input` and `output` are types for a peer whose card has no schemas.
    """

    def __init__(
        self,
        name: str,
        url: str,
        /,
        *,
        headers: PerCall[Mapping[str, str]] | None = None,
        description: str | None = None,
        input: type | None = None,
        output: type | None = None,
        send_user: bool = False,
        reviewed: bool = False,
        lock: str | Path = LOCK_FILE,
        **options: Unpack[ToolOptions],
    ) -> None:
        if not (isinstance(name, str) and names.TOOL.fullmatch(name)):
            raise ConfigError(f"A2A peer {name!r}: a name is 1 to 64 letters, digits, - or _.")
        if not (isinstance(url, str) and _URL.fullmatch(url)):
            raise ConfigError(f"A2A peer {name!r}: give the URL of the agent, or of its card.")
        self.peer, self.url, self.send_user, self._headers = name, url, send_user, headers or {}
        self.pinned = self._pin(project_root() / lock)
        takes = Shape[Any](input, f"The input of {name}").schema if input else None
        gives = Shape[Any](output, f"The output of {name}").schema if output else None
        self.output_schema = gives or self.pinned.output_schema
        self._is_loaded = False
        # Even a peer that only reads is sent what the model wrote.
        defaults = ToolOptions(name=name, timeout=120, sends=options.get("effect") == "read")
        schema = _arguments_for(takes or self.pinned.input_schema)
        told = self.pinned.description if description is None else description
        super().__init__(self._call, told, schema, **(defaults | options))
        # A card's schema reaches the model too, and may hold any text.
        is_own = description is not None and (takes or self.pinned.input_schema == TEXT_SCHEMA)
        self.described_by = None if reviewed or is_own else f"the A2A peer {name}"

    def headers_for(self, ctx: ToolContext[Any]) -> dict[str, str]:
        given = self._headers(ctx) if callable(self._headers) else self._headers
        words = [*given, *given.values()] if isinstance(given, Mapping) else [None]
        if not all(
            isinstance(word, str) and word.isascii() and word.isprintable() for word in words
        ):
            raise ConfigError(f"A2A peer {self.peer!r}: headers map text to text, in ASCII.")
        return dict(given)

    async def _call(self, ctx: ToolContext[Any], arguments: dict[str, Any]) -> object:
        with setting_up(f"A2A peer {self.peer}", ctx):
            headers = self.headers_for(ctx)
        if not self._is_loaded:  # The library takes long enough to import that runs would notice.
            await asyncio.to_thread(import_module, _CALLING)
            self._is_loaded = True
        from tailrace.a2a.calling import call

        return await call(self, ctx, headers, arguments)

    def _pin(self, lock: Path) -> Definition:
        if (work := under_way.get()) is not None and work.covers(self.peer):
            work.note(lock, self.peer, [found := self._survey(work)])
            if work.after[self.peer] != [found]:
                raise ConfigError(f"Another peer, or an MCP server, is named {self.peer!r} too.")
            return found
        if pinned := read_lock(lock).get(self.peer):
            return pinned[0]
        raise ConfigError(f"A2A peer {self.peer!r} is not in {lock}. Run `tailrace a2a pin`.")

    def _survey(self, work: Pinning) -> Definition:
        from tailrace.a2a.discovery import survey

        settings = work.settings or load_settings()
        ctx = ToolContext(None, work.tenant, None, "", datetime.now(UTC), settings=settings)
        return on_shared_loop(survey(self.peer, self.url, ctx, self.headers_for(ctx), work))


def _arguments_for(input: JsonSchema) -> JsonSchema:
    task_id = TEXT_SCHEMA | {"description": _TASK_ID, "maxLength": 1024}
    answer = TEXT_SCHEMA | {"description": "With task_id: the answer to that task's question."}
    return holding("input", input, task_id=task_id, answer=answer) | {
        "oneOf": [{"required": ["input"]}, {"required": ["task_id"]}],
        "not": {"required": ["input", "answer"]},
        "additionalProperties": False,
    }
