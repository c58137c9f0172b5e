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
    return f"00-{run.removeprefix('run_')}-{digest(run)[:16]}-01"
