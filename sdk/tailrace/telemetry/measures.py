"""What the spans of runs, model calls and tools say. Whatever recurs is encoded once."""

from functools import lru_cache

from tailrace.telemetry import names, wire
from tailrace.telemetry.wire import attribute, common
from tailrace_schemas.conversation import Reply, Usage
from tailrace_schemas.spending import Charge

_IN_DOLLARS = common(names.CURRENCY, "USD")


@lru_cache(maxsize=256)
def of_model(operation: str, model: str) -> bytes:
    title = wire.name(f"{operation} {model}")
    return title + common(names.OPERATION, operation) + common(names.MODEL, model)


@lru_cache(maxsize=1024)
def of_tool(tool: str, effect: str | None, outcome: str) -> bytes:
    return (
        wire.name(f"execute_tool {tool}")
        + common(names.OPERATION, "execute_tool")
        + common(names.TOOL_TYPE, "function")
        + common(names.TOOL, tool)
        + common(names.EFFECT, effect)
        + common(names.OUTCOME, outcome)
    )


def answered(reply: Reply | None, latency_ms: int) -> bytes:
    if reply is None:
        return b""
    return common(names.FINISH_REASONS, (reply.stop,)) + common(names.LATENCY, latency_ms)


def cost(usd: float) -> bytes:
    return attribute(names.COST, usd) + _IN_DOLLARS


def charged(charge: Charge) -> bytes:
    usage = tokens(charge.usage) if charge.usage else b""
    return usage + cost(float(charge.usd)) + common(names.ESTIMATED, charge.estimated)


def tokens(usage: Usage) -> bytes:
    read, written = usage.cache_read_tokens, usage.cache_write_tokens
    return (
        common(names.INPUT_TOKENS, usage.input_tokens)
        + common(names.OUTPUT_TOKENS, usage.output_tokens)
        + common(names.CACHE_READ_TOKENS, read)
        + common(names.CACHE_WRITE_TOKENS, written)
        + common(names.CACHE, "hit" if read else "write" if written else "miss")
    )
