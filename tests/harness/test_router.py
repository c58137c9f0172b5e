"""The router, on registries that are written by hand."""

from dataclasses import replace
from typing import get_args

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from tailrace import ConfigError
from tailrace.config.harness import BUILT_IN, HarnessConfig, Remedy
from tailrace.harness.capabilities import Harness
from tailrace.harness.router import decide
from tailrace_schemas.routes import PROFILES_OF, ModelClass, Obstacle, Permissions, Route

OBSTACLES = get_args(Obstacle.__value__)
CLASSES = get_args(ModelClass.__value__)
PAIRS = [(role, profile) for role, profiles in PROFILES_OF.items() for profile in profiles]

# What becomes of each profile when its harness cannot be used and another could.
WITHOUT_ITS_HARNESS = {
    "interactive_conversation": "run",
    "fact_extraction": "skip",
    "memory_summarization": "skip",
    "pr_review": "fail",
    "spec_review": "fail",
    "scheduled_status": "run",
    "implementation": "confirm",
    "repo_exploration": "run",
    "small_shell_task": "confirm",
    "research": "run",
}


def registry(**changes):
    """Every built-in harness is available, but for changes: a state, or a table of fields."""
    harnesses = {}
    for name, program in BUILT_IN.items():
        change = changes.get(name.replace("-", "_"), {})
        fields = {"availability": change} if isinstance(change, str) else change
        models = dict.fromkeys(CLASSES, "smart")
        whole = Harness(program.adapter, "available", "", program.profiles, ("smart",), models)
        harnesses[name] = replace(whole, **fields)
    return harnesses


def reasons(routing):
    return {each.harness: each.reason for each in routing.rejected}


@pytest.mark.parametrize("is_configured", [True, False])
@pytest.mark.parametrize("state", ["available", *OBSTACLES])
@pytest.mark.parametrize(("role", "profile"), PAIRS)
def test_every_availability_for_every_role(role, profile, state, is_configured):
    if is_configured:
        wanted, policy = "claude-code", HarnessConfig(routes={role: {"harness": "claude-code"}})
    else:
        wanted = "native" if role == "memory" else "claude-code"
        policy = HarnessConfig(primary="claude-code", fallbacks=["native"])

    routing = decide(role, profile, registry(**{wanted.replace("-", "_"): state}), policy)

    chosen = routing.route and routing.route.harness
    if state == "available":
        reason = "configured_route_available" if is_configured else "preferred_route_available"
        expected = "run", wanted, reason
    else:
        assert reasons(routing)[wanted] == state
        expected = {
            "run": ("run", "native", "fallback_route_selected"),
            "confirm": ("confirm", "native", "operator_confirmation_required"),
            "skip": ("skip", None, state),
            "fail": ("fail", None, state),
        }[WITHOUT_ITS_HARNESS[profile]]
    assert (routing.action, chosen, routing.reason) == expected
    assert routing.availability[wanted] == state


def test_a_job_that_can_write_does_not_fall_back():
    policy = HarnessConfig(routes={"jobs": {"harness": "codex", "permissions": "workspace-write"}})
    routing = decide("jobs", None, registry(codex="missing"), policy)
    assert (routing.action, routing.reason) == ("fail", "missing")
    assert reasons(routing)["native"] == "blocked_by_policy"


def test_each_harness_that_is_not_chosen_has_its_reason():
    policy = HarnessConfig(primary="codex", routes={"research": {"permissions": "read-only"}})
    routing = decide("research", None, registry(codex={"models": {}}), policy)
    assert routing.route == Route("claude-code", "claude-code", "smart", "read-only", ("native",))
    assert reasons(routing) == {
        "codex": "model_unavailable",
        "opencode": "acp_not_verified",
        "native": "lower_priority_by_policy",
    }


@pytest.mark.parametrize(
    ("harness", "role", "route", "change", "reason"),
    [
        ("codex", "review", {"permissions": "no-tools"}, {}, "permission_profile_unsupported"),
        ("codex", "memory", {"permissions": "read-only"}, {}, "blocked_by_policy"),
        ("codex", "review", {}, {"profiles": ("research",)}, "blocked_by_policy"),
        ("codex", "review", {"model": "opus"}, {}, "model_unavailable"),
        ("opencode", "review", {}, {}, "acp_not_verified"),
        ("opencode", "review", {}, {"profiles": ("pr_review",)}, "configured_route_available"),
        ("opencode", "implementation", {}, {}, "configured_route_available"),
    ],
)
def test_eligibility_is_for_each_route(harness, role, route, change, reason):
    policy = HarnessConfig(routes={role: {"harness": harness, **route}})
    assert decide(role, None, registry(**{harness: change}), policy).reason == reason


def test_a_profiles_route_comes_before_its_roles():
    own = {"harness": "native", "timeout": 5}
    route = {
        "harness": "codex",
        "model": "gpt",
        "timeout": 9,
        "profiles": {"repo_exploration": own},
    }
    policy = HarnessConfig(routes={"implementation": route})
    known = registry(codex={"aliases": ("gpt",)})
    found = [decide("implementation", each, known, policy) for each in (None, "repo_exploration")]
    assert [(each.route.harness, each.route.model, each.timeout) for each in found] == [
        ("codex", "gpt", 9),
        ("native", "smart", 5),
    ]


names = st.sampled_from(list(BUILT_IN))


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(
    pair=st.sampled_from(PAIRS),
    states=st.lists(st.sampled_from(["available"] * 4 + list(OBSTACLES)), min_size=4, max_size=4),
    primary=names,
    fallbacks=st.lists(names),
    route=st.fixed_dictionaries(
        {},
        optional={
            "harness": names,
            "permissions": st.sampled_from(get_args(Permissions.__value__)),
            "if_unavailable": st.sampled_from(get_args(Remedy.__value__)),
        },
    ),
)
def test_equal_inputs_give_equal_and_safe_decisions(pair, states, primary, fallbacks, route):
    def decided(order):
        known = registry(**{n.replace("-", "_"): s for n, s in zip(BUILT_IN, states, strict=True)})
        policy = HarnessConfig(primary=primary, fallbacks=fallbacks, routes={pair[0]: route})
        return known, decide(*pair, dict(order(known.items())), policy)

    (known, routing), (_, again) = decided(list), decided(reversed)
    assert repr(routing) == repr(again)
    chosen = [routing.route.harness] if routing.route else []
    assert sorted([*chosen, *(each.harness for each in routing.rejected)]) == sorted(known)
    assert bool(chosen) == (routing.action in ("run", "confirm"))
    for name in [*chosen, *(routing.route.fallbacks if chosen else ())]:
        assert known[name].availability == "available"
        assert routing.permissions in known[name].capabilities.permission_controls
    changes = bool(chosen) and chosen != [routing.wanted]
    assert (routing.action == "confirm") == (changes and routing.permissions == "workspace-write")


@pytest.mark.parametrize(
    ("table", "complaint"),
    [
        ({"primary": "cursor"}, "cursor is not a harness"),
        ({"routes": {"review": {"harness": "cursor"}}}, "cursor is not a harness"),
        ({"routes": {"review": {"profiles": {"research": {}}}}}, "not a profile of review"),
        ({"programs": {"mine": {"command": ["x"]}}}, "needs an adapter"),
        ({"programs": {"mine": {"adapter": "acp"}}}, "needs a command"),
    ],
)
def test_a_policy_that_makes_no_sense_is_refused(table, complaint):
    with pytest.raises(ValidationError, match=complaint):
        HarnessConfig(**table)


def test_a_profile_must_be_its_roles():
    with pytest.raises(ConfigError, match="not a profile of review: pr_review"):
        decide("review", "research", registry(), HarnessConfig())
