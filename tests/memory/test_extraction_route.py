"""Extraction is routed as the role `memory`."""

import pytest

from tailrace.config import Settings
from tailrace.errors import ConfigError
from tailrace.harness.extraction import route_extraction
from tailrace_schemas.events import MODEL_REQUESTED, ROUTE_DECIDED
from tests.memory.test_agents import Profile, agent
from tests.support.waiting import eventually

BY_CLASS = {"programs": {"native": {"models": {"structured-cheap": ["absent", "cheap"]}}}}
NAMED = {"routes": {"memory": {"model": "named"}}}
FOREIGN = {"harness": "claude-code"}


def models(alias):
    if alias == "absent":
        raise ConfigError("No model has that alias.")


@pytest.mark.parametrize(
    ("policy", "extract_with", "action", "outcome"),
    [
        ({}, None, "run", "own"),
        ({"primary": "codex"}, None, "run", "own"),
        (BY_CLASS, None, "run", "cheap"),
        (BY_CLASS, "chosen", "run", "chosen"),
        (BY_CLASS | NAMED, "chosen", "run", "named"),
        ({"routes": {"memory": {"model": "absent"}}}, None, "skip", "model_unavailable"),
        ({"programs": {"native": {"enabled": False}}}, None, "skip", "disabled"),
        ({"programs": {"native": {"tenants": ["globex"]}}}, None, "skip", "blocked_by_policy"),
        ({"routes": {"memory": FOREIGN}}, None, "skip", "blocked_by_policy"),
        ({"routes": {"memory": FOREIGN | {"if_unavailable": "fall-back"}}}, None, "run", "own"),
    ],
)
def test_policy_chooses_the_model_or_skips(policy, extract_with, action, outcome):
    routing = route_extraction(
        Settings(harness=policy).harness, "acme", models, extract_with, "own"
    )
    assert (routing.action, routing.route.model if routing.route else routing.reason) == (
        action,
        outcome,
    )


async def test_with_no_route_it_is_skipped_logged_and_on_the_record(stack, caplog):
    policy = {"programs": {"native": {"tenants": ["globex"]}}}
    await stack.up(agent(profile=Profile, extract=True), harness=policy)
    await stack.start("memory")
    for tenant, is_extracted in (("acme", False), ("globex", True)):
        run = await stack.submit("a", "I moved to Paris.", user="ann", who=tenant)
        extraction = (await stack.result(run, tenant))["extraction"]
        await eventually(lambda: stack.ok("GET", f"/v1/runs/{extraction}", who=tenant))  # noqa: B023
        result = await stack.result(extraction, tenant)
        kinds = [event["type"] for event in await stack.events(extraction, tenant)]
        assert (result["status"], kinds.count(ROUTE_DECIDED)) == ("completed", 1)
        assert bool(result["output"]["remembered"]) == (MODEL_REQUESTED in kinds) == is_extracted
        assert (f"{extraction} extracts no facts" in caplog.text) != is_extracted
