"""What the guardrail is asked, and what it answers."""

from typing import Literal

from msgspec import Struct

from tailrace_schemas.conversation import Effect

type Stage = Literal[
    "input", "context", "tool_arguments", "tool_result", "output", "memory_write", "telemetry"
]
type Action = Literal["allow", "redact", "block", "ask"]

WAITING_STAGES: frozenset[Stage] = frozenset({"tool_arguments"})
"""Where a run can wait for a person. At any other stage a rule that asks, blocks."""

PLACEHOLDER_STAGES: frozenset[Stage] = frozenset({"input", "tool_result"})
"""Where text is on its way to a model, and so where placeholders are made."""

WAIVER_SECONDS = 0.25
"""How long a `Verdict.waiver` lasts, and so how long a change of policy waits to be answered."""


class Check(Struct, frozen=True, omit_defaults=True):
    tenant: str
    agent: str
    stage: Stage
    text: str
    is_json: bool = False
    """The text is meant to be JSON. If it is, it is still JSON after redaction."""
    tool: str = ""
    """The tool's name, at `tool_arguments` and `tool_result`."""
    effect: Effect = "write"
    """As the tool declares it, at `tool_arguments`."""
    sends: bool = False
    """As the tool declares it, at `tool_arguments`."""
    placeholders: dict[str, str] = {}
    """At the PLACEHOLDER_STAGES, all that earlier verdicts gave this run; usually none."""
    partial: bool = False
    """The text is a piece of a stream, and more may follow. See `Verdict.settled`."""
    before: str = ""
    """With `partial`: the end of what came before, which has been judged already."""
    release: str = ""
    """Of a caller that has the built-in guards itself, and would like a waiver."""


class DryRun(Struct, frozen=True, omit_defaults=True):
    """What a rule would have done, had it been in force."""

    policy: str
    rule: str
    action: Action
    findings: tuple[str, ...] = ()


class Verdict(Struct, frozen=True, omit_defaults=True):
    action: Action
    """`allow` means only that the guardrail has no objection: what code declares still holds."""
    text: str = ""
    """The text to use in place of the original: after `redact`, and after `ask` unless empty."""
    findings: tuple[str, ...] = ()
    """The kinds of thing found, never the things themselves."""
    reason: str = ""
    """Why, after `block` and `ask`. It never quotes the text."""
    code: Literal["guard_blocked", "too_large"] = "guard_blocked"
    policy: str = ""
    """The policy that decided, with its version, such as `tenant@3`; or `builtin`."""
    rule: str = ""
    """The rule that decided."""
    dry_run: tuple[DryRun, ...] = ()
    placeholders: dict[str, str] = {}
    """The placeholders that are new in `text`, such as `<EMAIL_1>`, and their real values."""
    settled: int = 0
    """After a `partial` check: how many of the text's characters nothing that follows can turn
    into a finding. The verdict is on those alone, and the rest are to be asked about again."""
    waiver: int = 0
    """The tenant has no policy and the caller the same guards. For WAIVER_SECONDS it need not ask
    about a text of up to so many characters in which they find nothing."""


class ScanRequest(Struct, frozen=True, forbid_unknown_fields=True):
    text: str


class ScanFinding(Struct, frozen=True):
    """Offsets count code points, and `end` is exclusive."""

    start: int
    end: int
    type: str


class ScanReport(Struct, frozen=True):
    findings: list[ScanFinding]
