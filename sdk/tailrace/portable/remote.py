"""What a call to an MCP server and a call to an A2A peer have in common."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any

from tailrace.context import ToolContext
from tailrace.errors import ConfigError, ToolFailed
from tailrace.telemetry.place import here
from tailrace_schemas.phrases import DEFAULT_PHRASES, Phrases

log = logging.getLogger("tailrace.tools")


def phrases_of(ctx: ToolContext[Any]) -> Phrases:
    return DEFAULT_PHRASES if ctx.recorder is None else ctx.recorder.state.started.phrases


def seconds_left(ctx: ToolContext[Any]) -> float:
    return (ctx.deadline - datetime.now(UTC)).total_seconds()


def trace_context() -> dict[str, str]:
    """The call's own span is the parent, if it has one."""
    if (place := here.get()) is None:
        return {}
    within_call = f"00-{place.trace_id}-{place.span.hex()}-01"
    return {"traceparent": within_call if place.span else place.traceparent}


def inheritance(ctx: ToolContext[Any], *, send_user: bool) -> dict[str, Any]:
    """A task's fields that hold a remote run to what a child of this run would be held to."""
    fields: dict[str, Any] = {"user": ctx.user, "project": ctx.project} if send_user else {}
    if ctx.recorder is not None:
        state = ctx.recorder.state
        fields["scopes"] = list(state.started.scopes)
        fields["untrusted"] = True if state.untrusted_source is not None else None
        if state.deadline is not None:
            fields["timeout"] = max((state.deadline - datetime.now(UTC)).total_seconds(), 0.001)
    return {name: value for name, value in fields.items() if value is not None}


@contextmanager
def setting_up(what: str, ctx: ToolContext[Any]) -> Iterator[None]:
    """Around the developer's functions. Else a write that was never sent would be in doubt."""
    try:
        yield
    except Exception as error:
        why = error.message if isinstance(error, ConfigError) else type(error).__name__
        log.warning("%s cannot be called for %s: %s", what, ctx.tenant, why)
        raise ToolFailed(phrases_of(ctx).not_set_up) from error
