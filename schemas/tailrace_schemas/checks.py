"""What the guardrail is asked, and what it answers."""

from typing import Literal

from msgspec import Struct

type Stage = Literal["input", "context", "tool_result", "output"]


class Check(Struct, frozen=True):
    tenant: str
    agent: str
    stage: Stage
    text: str
    is_json: bool = False
    """The text is meant to be JSON. If it is, it is still JSON after redaction."""


class Verdict(Struct, frozen=True, omit_defaults=True):
    action: Literal["allow", "redact", "block"]
    text: str = ""
    """The text to use in place of the original, after `redact`."""
    findings: tuple[str, ...] = ()
    """The kinds of thing found, never the things themselves."""
    reason: str = ""
    """Why, after `block`."""
    code: Literal["guard_blocked", "too_large"] = "guard_blocked"
