"""Which harness gets a task. A pure function, with no model in it."""

from dataclasses import replace
from typing import Literal

from tailrace.config.harness import HarnessConfig
from tailrace.harness.capabilities import Harness, Registry
from tailrace.harness.policy import Wish, profile_of, wish_for
from tailrace_schemas.routes import Reason, Rejection, Route, Routing, TaskProfile, TaskRole

type _Action = Literal["run", "confirm", "skip", "fail"]


def decide(
    role: TaskRole, profile: TaskProfile | None, registry: Registry, policy: HarnessConfig
) -> Routing:
    profile = profile_of(role, profile)
    wish = wish_for(role, profile, policy)
    order = list(dict.fromkeys([wish.harness, policy.primary, *policy.fallbacks]))
    verdicts = {
        name: _judge(name, registry[name], profile, wish)
        for name in dict.fromkeys([*order, *sorted(registry)])
    }
    permitted = order if _may_fall_back(wish) else [wish.harness]
    usable = [verdict for name in permitted if isinstance(verdict := verdicts[name], Route)]
    route = replace(usable[0], fallbacks=tuple(r.harness for r in usable[1:])) if usable else None
    action, reason = _verdict(wish, verdicts[wish.harness], route)
    return Routing(
        role,
        profile,
        action,
        reason,
        wish.harness,
        route,
        wish.model_class,
        wish.permissions,
        wish.timeout,
        {name: registry[name].availability for name in verdicts},
        tuple(
            verdict if isinstance(verdict, Rejection) else _passed_over(name, name in permitted)
            for name, verdict in verdicts.items()
            if route is None or name != route.harness
        ),
    )


def explained(routing: Routing) -> str:
    """For a person, when the wanted harness cannot be used."""
    [detail] = (each for each in routing.rejected if each.harness == routing.wanted)
    return f"{routing.wanted} cannot do {routing.profile} ({detail.reason}): {detail.detail}"


def _judge(name: str, harness: Harness, profile: TaskProfile, wish: Wish) -> Route | Rejection:
    can = harness.capabilities
    if harness.availability != "available":
        return Rejection(name, harness.availability, harness.detail)
    if wish.permissions not in can.permission_controls:
        detail = f"It cannot be held to {wish.permissions}."
        return Rejection(name, "permission_profile_unsupported", detail)
    if harness.profiles is not None and profile not in harness.profiles:
        reason: Reason = "acp_not_verified" if can.protocol == "acp" else "blocked_by_policy"
        return Rejection(name, reason, f"harness.programs.{name}.profiles lacks {profile}.")
    if wish.mode not in can.modes or (wish.structured_output and not can.structured_output):
        detail = f"{profile} needs a {wish.mode} route"
        detail += " with structured output." if wish.structured_output else "."
        return Rejection(name, "blocked_by_policy", detail)
    # A route's own alias is for its own harness. Any other resolves the class.
    alias = (wish.model if name == wish.harness else None) or harness.models.get(wish.model_class)
    if alias is None or alias not in harness.aliases:
        detail = f"It cannot call {alias or f'any {wish.model_class} model'}."
        return Rejection(name, "model_unavailable", detail)
    return Route(name, harness.adapter, alias, wish.permissions)


def _may_fall_back(wish: Wish) -> bool:
    if wish.remedy == "fall-back-if-read-only":
        return wish.permissions != "workspace-write"
    return wish.remedy == "fall-back"


def _verdict(wish: Wish, wanted: Route | Rejection, route: Route | None) -> tuple[_Action, Reason]:
    if isinstance(wanted, Route):
        if wish.is_configured:
            return "run", "configured_route_available"
        return "run", "preferred_route_available"
    if route is None:
        return "skip" if wish.remedy == "skip" else "fail", wanted.reason
    if wish.permissions == "workspace-write":
        return "confirm", "operator_confirmation_required"
    return "run", "fallback_route_selected"


def _passed_over(name: str, is_permitted: bool) -> Rejection:
    if is_permitted:
        return Rejection(name, "lower_priority_by_policy")
    return Rejection(name, "blocked_by_policy", "Policy does not let this task fall back to it.")
