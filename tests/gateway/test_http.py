"""Authentication, status, listing, consumers and the OpenAPI document."""

import asyncio
import re

import jsonschema_rs
import openapi_spec_validator

from tailrace_gateway.web import ROUTES
from tests.gateway.kit import Gate, echo, listed, publish, valid_event
from tests.identity.estate import SAMPLES
from tests.support.servers import TOKENS
from tests.support.stack import task_event
from tests.support.waiting import eventually


def filled(path, value):
    return re.sub(r"{.*?}", value, path)


async def test_every_route_wants_a_token(stack):
    await stack.up(without=["runner"])
    token = TOKENS["acme"]
    wrong = ["", "Bearer", "Bearer é", f"Bearer {token[:-1]}", f"Basic {token}", token]
    for route in ROUTES:
        request = route.method, filled(route.path, "x")
        given = [{"Authorization": value} for value in wrong]
        # An A2A card has a form for those who bring no credential, which says nothing.
        for headers in given[1:] if route.anonymous else [{}, *given]:
            answer = await stack.http(*request, who=None, headers=headers)
            assert answer.problem == (401, "unauthenticated"), request
            assert answer.headers["WWW-Authenticate"] == "Bearer"
        as_another = await stack.http(*request, headers={"Tailrace-Tenant": "globex"})
        assert as_another.problem == (403, "forbidden"), request
        if route.operator_only:
            assert (await stack.http(*request)).problem == (403, "forbidden"), request
    assert all(route.operator_only for route in ROUTES if "switches" in route.path)


async def test_no_route_reaches_another_tenants_run(stack):
    await stack.up(echo(), without=["runner"])
    run = await stack.submit("echo")
    for route in (route for route in ROUTES if "/runs/{id}" in route.path):
        body = SAMPLES.get(route.body.__name__) if route.body else None
        query = {"step": 1} if route.path.endswith("prompt") else {}
        path = filled(route.path, run)
        answer = await stack.http(route.method, path, body, who="globex", **query)
        assert answer.problem == (404, "not_found"), route.path
    assert (await stack.view(run))["status"] == "queued"


async def test_the_operator_acts_for_the_tenant_that_it_names(stack):
    await stack.up(echo(), without=["runner"])
    path = f"/v1/runs/{await stack.submit('echo')}"
    for tenant, status in [("acme", 200), ("globex", 404), ("nobody", 404), (None, 400)]:
        headers = {"Tailrace-Tenant": tenant} if tenant else {}
        assert (await stack.http("GET", path, who="operator", headers=headers)).status == status


async def test_a_wrong_path_method_or_body_is_a_problem(stack):
    await stack.up(without=["runner"])
    assert (await stack.http("GET", "/v2")).problem == (404, "not_found")
    wrong_method = await stack.http("GET", "/v1/tasks")
    assert (wrong_method.problem[0], wrong_method.headers["Allow"]) == (405, "POST")
    for body in (b"{", b"[]", b'{"topic": "all"}', b'{"other": 1}', b'{"agent": ""}'):
        assert (await stack.http("PUT", "/v1/consumers/a", body)).problem[0] == 400, body


async def test_wait_gives_the_status_until_there_is_a_result(stack):
    gate = Gate()
    await stack.up(gate.agent(), without=["runner"])
    run = await stack.submit("held")
    path = f"/v1/runs/{run}"
    assert await stack.ok("GET", path, wait=0.01) == {"run_id": run, "status": "queued"}
    waiting = asyncio.gather(*(stack.ok("GET", path, wait=wait) for wait in (30, 9999, "inf")))
    await stack.start("runner")
    await stack.reaches(run, "running")
    assert not waiting.done()
    gate.open()
    assert [result["output"] for result in await waiting] == ["Done."] * 3
    for wait in ("-1", "soon", "nan"):
        assert (await stack.http("GET", path, wait=wait)).problem == (400, "invalid_request")


async def test_a_gateway_that_stops_first_answers_those_who_wait(stack):
    await stack.up(echo(), without=["runner"])
    run = await stack.submit("echo")
    waiting = asyncio.create_task(stack.ok("GET", f"/v1/runs/{run}", wait=60))
    url = f"{stack.url}/v1/runs/{run}/events"
    async with stack.session.get(url, headers=stack.headers()) as stream:
        await stream.content.readuntil(b"\n\n")
        await stack.stop("gateway")
        assert await stream.read() == b""
    assert (await waiting)["status"] == "queued"


async def test_runs_are_listed_newest_first_in_pages_and_by_filter(stack):
    await stack.up(echo(), Gate().agent())
    runs = [
        await stack.submit("held" if n == 3 else "echo", user="ann" if n % 2 else None)
        for n in range(7)
    ]
    await stack.submit("echo", who="globex")
    done = await listed(stack, 6, status="completed")
    assert done[0]["cost_usd"] == (await stack.result(runs[-1]))["cost_usd"]
    assert done[0]["finished_at"] > done[0]["accepted_at"] and done[0]["user"] is None
    [held] = await listed(stack, 1, status="running", agent="held")
    assert (held["run_id"], held["cost_usd"], held["finished_at"]) == (runs[3], None, None)
    assert [run["run_id"] for run in await listed(stack, 3, user="ann")] == runs[5::-2]

    pages = [await stack.ok("GET", "/v1/runs", limit=3)]
    await stack.submit("echo")  # A newer run must not shift the later pages.
    while pages[-1]["next"]:
        pages.append(await stack.ok("GET", "/v1/runs", limit=3, after=pages[-1]["next"]))
    assert [run["run_id"] for page in pages for run in page["runs"]] == runs[::-1]
    assert len(pages) == 3


async def test_a_consumer_gets_retained_results_of_its_agent_until_it_is_removed(stack):
    await stack.up(echo(), echo("other"))
    client = await stack.nats()
    await publish(client, b"{")
    runs = [await stack.submit(agent) for agent in ("other", "echo")]
    await listed(stack, 2, status="completed")
    await listed(stack, 1, status="failed")
    made = await stack.ok("PUT", "/v1/consumers/shop", {"agent": "echo"})
    assert made == await stack.ok("PUT", "/v1/consumers/shop", {"agent": "echo"})
    assert (await stack.http("PUT", "/v1/consumers/shop")).problem == (409, "conflict")
    assert (await stack.ok("PUT", "/v1/consumers/refusals", {"agent": "_"}))["pending"] == 1

    consumer = await client.jetstream().pull_subscribe_bind("shop", made["stream"])
    [message] = await consumer.fetch(1)
    assert (made["pending"], valid_event(message)["run"]) == (1, runs[1])
    await message.ack_sync()
    await stack.ok("DELETE", "/v1/consumers/refusals")

    async def caught_up():
        return await stack.ok("GET", "/v1/consumers") == {"consumers": [made | {"pending": 0}]}

    await eventually(caught_up)
    assert (await stack.http("DELETE", "/v1/consumers/shop", who="globex")).problem[0] == 404


async def test_the_openapi_document_is_valid_and_true(stack):
    await stack.up(echo())
    document = await stack.ok("GET", "/openapi.json", who=None)
    openapi_spec_validator.validate(document)
    described = {(method.upper(), path) for path, of in document["paths"].items() for method in of}
    assert described == {(route.method, route.path) for route in ROUTES}

    def check(content, media_type, value):
        schema = content["content"][media_type]["schema"]
        jsonschema_rs.validate(schema | {"components": document["components"]}, value)

    event, submit = task_event("echo"), document["paths"]["/v1/tasks"]["post"]
    check(submit["requestBody"], "application/cloudevents+json", event)
    check(submit["responses"]["202"], "application/json", sent := (await stack.offer(event)).json)
    check(submit["responses"]["default"], "application/problem+json", (await stack.offer(1)).json)
    await listed(stack, 1, status="completed")
    for path in ("/v1/runs", "/v1/runs/{id}", "/v1/agents", "/v1/consumers"):
        answer = await stack.ok("GET", filled(path, sent["run_id"]))
        check(document["paths"][path]["get"]["responses"]["200"], "application/json", answer)
