"""What the factory's agents are given, and what they return."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

type Ending = Literal["idle", "merged", "stopped", "rejected", "gave_up"]


class Job(BaseModel):
    model_config = ConfigDict(extra="forbid")

    issue: int | None = Field(
        None, ge=1, lt=2**31, description="Without one, the oldest issue that is ready."
    )


class Outcome(BaseModel):
    ending: Ending
    why: str = ""
    """Written by code: it has no text of a model's or an issue's."""
    issue: int | None = None
    pull: int | None = None
    commit: str | None = None
    """The head that was merged."""
    turns: int = 0


class Verdict(BaseModel):
    """The review agent's answer."""

    approved: bool
    comments: str
