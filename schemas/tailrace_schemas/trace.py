"""W3C trace context."""

import re

from tailrace_schemas.names import digest

_TRACEPARENT = re.compile(
    r"(?!ff)[0-9a-f]{2}-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}(-[!-~]{0,200})?"
)


def is_traceparent(text: str) -> bool:
    match = _TRACEPARENT.fullmatch(text)
    # Only a version after 00 may have further fields.
    return match is not None and (match[1] is None or not text.startswith("00"))


def traceparent_for(run: str, given: str | None) -> str:
    """The caller's trace context if it is valid, else a sampled one whose trace id is the run's."""
    if given is not None and is_traceparent(given):
        return given
    return f"00-{run.removeprefix('run_')}-{run_span_id(run)}-01"


def run_span_id(run: str) -> str:
    return digest(run)[:16]


def callers_span(traceparent: str) -> str:
    """The id of the span that it names; empty if no caller gave one, and a run began the trace."""
    trace, span = traceparent[3:35], traceparent[36:52]
    return "" if span == run_span_id(f"run_{trace}") else span
