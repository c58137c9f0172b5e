"""What a coding agent is given, and what it returns."""

from typing import Generic, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator
from typing_extensions import TypeVar

from tailrace_schemas.routes import Route

Answer = TypeVar("Answer", default=None)


class CodingTask(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    prompt: str = Field(min_length=1)
    repository: str | None = Field(None, description="Without one, the workspace starts empty.")
    branch: str | None = Field(
        None, description="The branch to read, or to continue and push. It need not exist yet."
    )
    base: str | None = Field(None, description="Where a new branch starts, if not at main.")

    @model_validator(mode="after")
    def _branches_have_a_repository(self) -> Self:
        if self.repository is None and (self.branch or self.base):
            raise ValueError("branch and base need a repository")
        return self


class CodingOutcome(BaseModel, Generic[Answer]):
    summary: str
    """The harness's last message."""
    answer: Answer | None = None
    """That message as the agent's `answer=` type."""
    branch: str | None = None
    commit: str | None = None
    """The head of the branch, as pushed or as read."""
    changed: bool = False
    """This run pushed something."""
    route: Route | None
    """None if policy skipped the task."""
