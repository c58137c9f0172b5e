"""A factory's settings."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, InstanceOf

from tailrace import Ask, Budget
from tailrace.factory.prompts import Prompts

type _Count = Annotated[int, Field(ge=1, le=1000)]
type _Seconds = Annotated[float, Field(gt=0, le=1e7)]
type _Words = Annotated[str, Field(min_length=1)]


class Rules(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True, extra="forbid")

    checks: Annotated[Sequence[_Words], Field(min_length=1)]
    budget: InstanceOf[Budget]
    label: Annotated[str, Field(pattern=r"^[^,]{1,50}$")]
    people: Annotated[Sequence[_Words], Field(min_length=1)] | None
    approval: _Count | InstanceOf[Ask]
    required_ci: Sequence[_Words]
    max_turns: _Count
    at_once: _Count
    check_seconds: _Seconds
    poll: _Seconds
    timeout: _Seconds
    prompts: InstanceOf[Prompts]

    def names(self, person: str) -> bool:
        return self.people is None or person.lower() in map(str.lower, self.people)
