"""Which harness does a coding agent's task, and why no other does."""

from dataclasses import dataclass
from typing import Literal

from msgspec import Struct

type TaskRole = Literal[
    "conversation", "memory", "review", "spec_review", "jobs", "implementation", "research"
]
type TaskProfile = Literal[
    "interactive_conversation",
    "fact_extraction",
    "memory_summarization",
    "pr_review",
    "spec_review",
    "scheduled_status",
    "implementation",
    "repo_exploration",
    "small_shell_task",
    "research",
]
type ModelClass = Literal[
    "small-fast", "structured-cheap", "coding-strong", "reasoning-strong", "long-context-strong"
]
type AdapterName = Literal["native", "claude-code", "codex", "acp"]
type Permissions = Literal["no-tools", "read-only", "workspace-write"]
type Obstacle = Literal[
    "missing", "unconfigured", "unauthenticated", "disabled", "blocked_by_policy"
]
type Availability = Obstacle | Literal["available"]
type Reason = (
    Obstacle
    | Literal[
        "preferred_route_available",
        "configured_route_available",
        "fallback_route_selected",
        "acp_not_verified",
        "model_unavailable",
        "permission_profile_unsupported",
        "lower_priority_by_policy",
        "operator_confirmation_required",
    ]
)

PROFILES_OF: dict[TaskRole, tuple[TaskProfile, ...]] = {
    "conversation": ("interactive_conversation",),
    "memory": ("fact_extraction", "memory_summarization"),
    "review": ("pr_review",),
    "spec_review": ("spec_review",),
    "jobs": ("scheduled_status",),
    "implementation": ("implementation", "repo_exploration", "small_shell_task"),
    "research": ("research",),
}
"""A role's first profile is its default."""


# Dataclasses, so that they can be fields of an event and of an agent's Pydantic types alike.
@dataclass(frozen=True, slots=True)
class Route:
    harness: str
    adapter: AdapterName
    model: str
    """An alias."""
    permission_profile: Permissions
    fallbacks: tuple[str, ...] = ()
    """The harnesses that policy would turn to next, in order."""


@dataclass(frozen=True, slots=True)
class Rejection:
    harness: str
    reason: Reason
    detail: str = ""


@dataclass(frozen=True, slots=True)
class Routing:
    """The router's decision."""

    role: TaskRole
    profile: TaskProfile
    action: Literal["run", "confirm", "skip", "fail"]
    reason: Reason
    """Why this route; or, with none, what is wrong with the wanted harness."""
    wanted: str
    route: Route | None
    model_class: ModelClass
    permissions: Permissions
    timeout: float
    availability: dict[str, Availability]
    rejected: tuple[Rejection, ...]


class RouteDecided(Struct, frozen=True):
    routing: Routing
    repository: str | None
    branch: str | None
    """With the repository, the workspace that the harness is to be given."""
