"""`McpServer`: a server's pinned tools, as tools of the kit."""

import asyncio
import re
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from tailrace.context import ToolContext
from tailrace.errors import ConfigError
from tailrace.mcp.endpoint import Endpoint, PerCall
from tailrace.mcp.pins import LOCK_FILE, Definition, read_lock, under_way
from tailrace.option_checks import is_count
from tailrace.portable.remote import setting_up
from tailrace.portable.schema_tool import SchemaTool
from tailrace.project import project_root
from tailrace.residents import residents_here
from tailrace.tools import ToolOptions
from tailrace_schemas import names
from tailrace_schemas.conversation import Effect

if TYPE_CHECKING:
    from tailrace.mcp.links import Links

_URL = re.compile(r"https?://\S+")
_NOT_IN_A_NAME = re.compile(r"[^A-Za-z0-9_-]")


class McpServer:
    """Iterate over it for its tools, or index it by the server's own name for one.

    Making one reads the lock file and starts nothing. The options of `@tool` apply to every
    tool, and `tools=` can change them for each.
    """

    def __init__(
        self,
        name: str,
        target: str | PerCall[Sequence[str]],
        /,
        *,
        tools: Sequence[str] | Mapping[str, Effect | ToolOptions] | None = None,
        prefix: str = "",
        headers: PerCall[Mapping[str, str]] | None = None,
        env: PerCall[Mapping[str, str]] | None = None,
        send_user: bool = False,
        reviewed: bool = False,
        connections: int | None = None,
        max_answer_bytes: int = 8 << 20,
        lock: str | Path = LOCK_FILE,
        **options: Unpack[ToolOptions],
    ) -> None:
        is_remote = isinstance(target, str)
        mistakes = [
            (not names.AGENT.fullmatch(str(name)), "a name is 1 to 64 letters, digits, - or _"),
            (
                isinstance(target, str) and not _URL.fullmatch(target),
                'give a URL, or a command as a list, like ["uvx", "mcp-server-git"]',
            ),
            (env if is_remote else headers, "env= is for a command, and headers= for a URL"),
            (isinstance(tools, str), 'tools is a list of names, or like {"git_log": "read"}'),
            (not is_count(max_answer_bytes, 1024), "max_answer_bytes is 1024 or more"),
            (not (connections is None or is_count(connections, 1)), "connections is 1 or more"),
        ]
        for wrong, rule in mistakes:
            if wrong:
                raise ConfigError(f"MCP server {name!r}: {rule}.")
        self.name, self._send_user = name, send_user
        most = connections or (32 if is_remote else 4)
        root = project_root()
        self._endpoint = Endpoint(name, target, headers or env or {}, root, most, max_answer_bytes)
        self._tools: dict[str, SchemaTool] = {}
        pinned = self._pinned(root / lock, None if tools is None else list(tools))
        for own_name, definition in pinned.items():
            chosen = tools[own_name] if isinstance(tools, Mapping) else ToolOptions()
            own = ToolOptions(effect=chosen) if isinstance(chosen, str) else chosen
            named = ToolOptions(name=_portable_name(prefix, own_name, pinned))
            tool = self._tools[own_name] = self._tool(definition, named | options | own)
            tool.described_by = None if reviewed else f"the MCP server {name}"

    def __repr__(self) -> str:
        return f"McpServer({self.name!r})"

    def __iter__(self) -> Iterator[SchemaTool]:
        return iter(self._tools.values())

    def __getitem__(self, name: str) -> SchemaTool:
        if name not in self._tools:
            known = ", ".join(self._tools) or "none"
            raise ConfigError(f"MCP server {self.name!r} has no tool {name!r}. It has: {known}.")
        return self._tools[name]

    def _pinned(self, lock: Path, allowed: list[str] | None) -> dict[str, Definition]:
        if (work := under_way.get()) is not None and work.covers(self.name):
            from tailrace.mcp.surveying import survey

            found = survey(self._endpoint, allowed, work)
            work.note(lock, self.name, found)
        elif self.name in (locked := read_lock(lock)):
            found = locked[self.name]
        else:
            raise ConfigError(f"MCP server {self.name!r} is not in {lock}. Run `tailrace mcp pin`.")
        pinned = {each.name: each for each in found if allowed is None or each.name in allowed}
        if missing := [name for name in allowed or () if name not in pinned]:
            raise ConfigError(
                f"MCP server {self.name!r} has no pin for {', '.join(missing)}. "
                "Run `tailrace mcp pin`."
            )
        return pinned

    def _tool(self, pinned: Definition, options: ToolOptions) -> SchemaTool:
        async def call(ctx: ToolContext[Any], arguments: dict[str, Any]) -> object:
            with setting_up(f"MCP server {self.name}", ctx):
                address = self._endpoint.address_for(ctx)
            links = await residents_here().entered(self._links)
            from tailrace.mcp import calling

            return await calling.call(links, address, pinned, ctx, arguments, self._send_user)

        tool = SchemaTool(call, pinned.description, pinned.input_schema, **options)
        tool.handle = f"{self.name.replace('-', '_')}[{pinned.name!r}]"
        tool.made_by = f"{self.name.replace('-', '_')} = McpServer(...)"
        return tool

    @asynccontextmanager
    async def _links(self) -> AsyncIterator["Links"]:
        # The library takes long enough to import that other runs would notice.
        await asyncio.to_thread(import_module, "tailrace.mcp.calling")
        from tailrace.mcp.links import Links

        async with Links(self._endpoint) as links:
            yield links


def _portable_name(prefix: str, name: str, others: Mapping[str, object]) -> str:
    """MCP allows dots, slashes and 128 characters, and providers do not."""
    plain = _NOT_IN_A_NAME.sub("_", name)
    has_twin = plain != name and sum(_NOT_IN_A_NAME.sub("_", n) == plain for n in others) > 1
    if has_twin or len(prefix + plain) > 64:
        return f"{(prefix + plain)[:55]}_{names.digest(name)[:8]}"
    return prefix + plain
