"""Advancing a stepped run from outside, by something that is to learn none of its content."""

from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta, Struct


# A dataclass with inline literals, which Temporal's default converter can read as well.
@dataclass(frozen=True)
class Position:
    """Where a run stands. It holds only ids, codes and numbers."""

    run_id: str
    ordinal: int
    """Of the run's latest event."""
    state: Literal[
        "working",
        "model_step",
        "tool_step",
        "approval",
        "outcome_unknown",
        "children",
        "completed",
        "failed",
        "cancelled",
    ]
    approval: str | None = None
    children: tuple[str, ...] = ()
    """Those that have yet to end."""
    error_code: str | None = None
    cost_usd: str | None = None

    @property
    def is_paused(self) -> bool:
        return self.state in ("model_step", "tool_step")

    @property
    def has_ended(self) -> bool:
        return self.state in ("completed", "failed", "cancelled")


class Advance(Struct, frozen=True, forbid_unknown_fields=True):
    ordinal: Annotated[int, Meta(ge=1, description="That of the position to advance from.")]
