"""What each kind of task asks for: the defaults, under the operator's routes."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from tailrace.config.harness import HarnessConfig, Remedy, RoleConfig, RouteConfig
from tailrace.errors import ConfigError
from tailrace_schemas.routes import PROFILES_OF, ModelClass, Permissions, TaskProfile, TaskRole

type Mode = Literal["one-shot", "agentic"]


class _Defaults(NamedTuple):
    model_class: ModelClass
    permissions: Permissions
    timeout: float


_PROFILES: dict[TaskProfile, _Defaults] = {
    "interactive_conversation": _Defaults("coding-strong", "read-only", 600),
    "fact_extraction": _Defaults("structured-cheap", "no-tools", 120),
    "memory_summarization": _Defaults("small-fast", "no-tools", 120),
    "pr_review": _Defaults("reasoning-strong", "read-only", 900),
    "spec_review": _Defaults("reasoning-strong", "read-only", 900),
    "scheduled_status": _Defaults("small-fast", "read-only", 300),
    "implementation": _Defaults("coding-strong", "workspace-write", 1800),
    "repo_exploration": _Defaults("long-context-strong", "read-only", 900),
    "small_shell_task": _Defaults("small-fast", "workspace-write", 300),
    "research": _Defaults("long-context-strong", "read-only", 1800),
}
_REMEDIES: dict[TaskRole, Remedy] = {
    "conversation": "fall-back",
    "memory": "skip",
    "review": "fail",
    "spec_review": "fail",
    "jobs": "fall-back-if-read-only",
    "implementation": "fall-back",
    "research": "fall-back",
}


@dataclass(frozen=True, slots=True)
class Wish:
    harness: str
    is_configured: bool
    """A route names the harness."""
    mode: Mode
    structured_output: bool
    model: str | None
    model_class: ModelClass
    permissions: Permissions
    timeout: float
    remedy: Remedy


def profile_of(role: TaskRole, profile: TaskProfile | None) -> TaskProfile:
    if role not in PROFILES_OF:
        raise ConfigError(f"{role!r} is not a role. The roles are {', '.join(PROFILES_OF)}.")
    profiles = PROFILES_OF[role]
    if profile is not None and profile not in profiles:
        raise ConfigError(f"{profile!r} is not a profile of {role}: {', '.join(profiles)}.")
    return profile or profiles[0]


def wish_for(role: TaskRole, profile: TaskProfile, policy: HarnessConfig) -> Wish:
    """A profile's route comes before its role's, key by key."""
    of_role = policy.routes.get(role, RoleConfig())
    own, default = of_role.profiles.get(profile, RouteConfig()), _PROFILES[profile]
    named = own.harness or of_role.harness
    is_memory = role == "memory"
    return Wish(
        harness=named or ("native" if is_memory else policy.primary),
        is_configured=named is not None,
        mode="one-shot" if is_memory else "agentic",
        structured_output=profile == "fact_extraction",
        # A role's alias goes with the role's harness and class, and may not suit the profile's.
        model=own.model or (None if own.harness or own.model_class else of_role.model),
        model_class=own.model_class or of_role.model_class or default.model_class,
        permissions=own.permissions or of_role.permissions or default.permissions,
        timeout=own.timeout or of_role.timeout or default.timeout,
        remedy=own.if_unavailable or of_role.if_unavailable or _REMEDIES[role],
    )
