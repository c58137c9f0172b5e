"""Asking a server for its tools, and judging which are fit to pin."""

from collections.abc import Collection
from datetime import UTC, datetime

import msgspec

from tailrace.config_loader import load_settings
from tailrace.context import ToolContext
from tailrace.errors import ConfigError
from tailrace.guards.injection import injection_scanner
from tailrace.mcp.endpoint import Endpoint
from tailrace.mcp.faults import McpError
from tailrace.mcp.links import offered_by
from tailrace.mcp.pins import Definition, Pinning
from tailrace.portable.schemas import MAX_SCHEMA_BYTES, Checker
from tailrace.residents import on_shared_loop
from tailrace.shapes import Misfit

MAX_DESCRIPTION_CHARACTERS = 16_000


def survey(endpoint: Endpoint, allowed: Collection[str] | None, work: Pinning) -> list[Definition]:
    settings = work.settings or load_settings()
    context = ToolContext(None, work.tenant, None, "", datetime.now(UTC), settings=settings)
    try:
        listed = on_shared_loop(offered_by(endpoint, endpoint.address_for(context)))
    except McpError as fault:
        raise ConfigError(f"Pinning as the tenant {work.tenant} failed. {fault.message}") from None
    offered: dict[str, Definition] = {}
    for definition in listed:
        offered.setdefault(definition.name, definition)
    if missing := [name for name in allowed or () if name not in offered]:
        raise ConfigError(
            f"MCP server {endpoint.name!r} has no tool {', '.join(missing)}. "
            f"It has: {', '.join(offered)[:2000] or 'none'}."
        )
    fit = []
    for name in sorted(offered if allowed is None else allowed):
        definition, which = offered[name], f"The tool {name[:128]!r} of {endpoint.name}"
        try:
            _require_fit(definition)
        except Misfit as misfit:
            if allowed is not None:
                raise ConfigError(f"{which} cannot be used: {misfit}.") from None
            work.warnings.append(f"{which} is left out: {misfit}.")
            continue
        fit.append(definition)
        text = msgspec.json.encode(definition).replace(rb"\n", b" ")
        if signs := sorted({kind for *_, kind in injection_scanner().find(text)}):
            work.warnings.append(f"{which} has signs of a prompt injection: {', '.join(signs)}.")
    return fit


def _require_fit(definition: Definition) -> None:
    if not 0 < len(definition.name) <= 128:
        raise Misfit("a name is 1 to 128 characters")
    if len(definition.description) > MAX_DESCRIPTION_CHARACTERS:
        raise Misfit(f"its description is over {MAX_DESCRIPTION_CHARACTERS:,} characters")
    if len(msgspec.json.encode(definition.output_schema)) > MAX_SCHEMA_BYTES:
        raise Misfit(f"its output schema is larger than {MAX_SCHEMA_BYTES >> 10} KiB")
    Checker(definition.input_schema)
