"""Every route in the table, with every wrong credential: nothing is read or changed."""

from dataclasses import replace
from unittest.mock import MagicMock

import pytest

from tailrace.config import Settings
from tailrace_gateway.routing import Route
from tailrace_gateway.web import ROUTES, application, console
from tailrace_schemas import subjects
from tests.identity import console_walk
from tests.identity.doors import door_requests
from tests.identity.estate import AGENT, CONTENT, USER, furnish, requests_for
from tests.identity.kit import bearer
from tests.memory.conftest import provider, settings_overrides  # noqa: F401

NAMED_SCOPES = {route.scope for route in ROUTES} - {None, "*"}
ERASES = {"/v1/users/{user}", "/v1/data"}  # They leave nothing for other routes to find.
NAMES_THE_CALLER = {("GET", "/v1/whoami"), ("POST", "/v1/rooms")}  # Some strangers are USER too.
IGNORES_PUNCTUATION = {"/v1/vocabulary/terms/{term}"}  # A term is its words.


def odd_ids(real):
    around = ["{}.*", "{}.>", "{} x", "{}/", "../{}", "acme.{}", "acme/{}", "*.{}", "{}\0"]
    return [".", "..", "*", ">", " ", "%", "a\r\nb", *(each.format(real) for each in around)]


class Walk:
    def __init__(self, stack, bus, ids, operator):
        self.stack, self.bus = stack, bus
        # Reads come first, before strangers make things of their own under the same names.
        routes = sorted(
            ROUTES,
            key=lambda r: (r.method != "GET", r.method == "DELETE", r.path in ERASES, -len(r.path)),
        )
        self.requests = [
            each
            for route in routes
            for each in door_requests(route, ids, stack.url) or requests_for(route, ids)
        ]
        self.private = [CONTENT, USER, *(each for some in ids.values() for each in some)]
        self.overseer = bearer(operator.token) | {"Tailrace-Tenant": "acme"}

    def with_odd_ids(self, request):
        places = enumerate(request.values)
        return [request.with_id(place, odd) for place, real in places for odd in odd_ids(real)]

    async def learns_nothing(self, request, headers):
        answer = await request.send(self.stack, headers)
        assert answer.status < 300 or 400 <= answer.status < 500, (request, answer)
        asked = f"{request.values} {request.query} {request.body}"
        asked += USER if (request.route.method, request.route.path) in NAMES_THE_CALLER else ""
        told = [word for word in self.private if word not in asked and word.encode() in answer.body]
        assert not told, (request, answer)
        return answer

    async def is_refused(self, request, headers, status):
        assert (await self.learns_nothing(request, headers)).problem[0] == status, request
        for odd in self.with_odd_ids(request):
            assert (await self.learns_nothing(odd, headers)).problem[0] in (status, 404, 405), odd

    async def state(self):
        """All that the API shows of acme, and its journals. The audit log is meant to grow."""
        seen = {}
        for request in self.requests:
            if request.route.method == "GET" and request.route.path != "/v1/audit":
                owner = {"owner": "tenant"} if "/policy" in request.route.path else {}
                asking = replace(request, query=request.query | owner)
                seen[repr(request)] = (await asking.send(self.stack, self.overseer)).body
        for partition in range(self.stack.settings.storage.partitions):
            only = {"subjects_filter": subjects.journal(partition, "acme", "*")}
            info = await self.bus.api(f"STREAM.INFO.{subjects.journal_stream(partition)}", only)
            seen[partition] = info["state"].get("subjects")
        return seen


@pytest.mark.settings(gateway={"default_agent": AGENT.name}, egress={"allow": ["127.0.0.1"]})
async def test_no_wrong_credential_reads_or_changes_anything(
    stack, bus, acme, globex, operator, monkeypatch
):
    monkeypatch.setattr("tailrace_gateway.provisioning.PROBE_SECONDS", 0)  # Nothing reloads NATS.
    await stack.up(AGENT)
    await stack.start("memory")
    ids = await furnish(stack, acme, operator)
    walk = Walk(stack, bus, ids, operator)
    revoked = await acme.key(roles=["admin"])
    orphan = await revoked.mint(USER, roles=["admin"])
    await acme.revoke(revoked)
    all_but = {
        scope: await acme.key(scopes=[*(NAMED_SCOPES - {scope})]) for scope in [*NAMED_SCOPES, "*"]
    }
    onlooker = await acme.key(scopes=["agents:read"])
    other_tenants = [globex, await globex.mint(USER, roles=["admin"])]
    other_users = [
        await acme.key(user="bob", roles=["admin"]),
        *[await acme.mint(name, roles=["admin"]) for name in ("*", ">", "%", USER.upper())],
    ]
    before = await walk.state()

    for request in walk.requests:
        route = request.route
        if route.anonymous is None:
            await walk.is_refused(request, {}, 401)
        else:
            for each in [request, *walk.with_odd_ids(request)]:
                await walk.learns_nothing(each, {})
        for dead in (revoked, orphan):
            assert (await walk.learns_nothing(request, bearer(dead.token))).status == 401, request
        if route.scope is not None:
            await walk.is_refused(request, bearer(all_but[route.scope].token), 403)
        if route.operator_only:
            await walk.is_refused(request, bearer(acme.token), 403)
        for tenant in ("*", ">", "acme.*", "acme globex"):
            headers = bearer(operator.token) | {"Tailrace-Tenant": tenant}
            assert (await walk.learns_nothing(request, headers)).status == 404, request

        for stranger in other_tenants:
            posing = bearer(stranger.token) | {"Tailrace-Tenant": "acme"}
            assert (await walk.learns_nothing(request, posing)).status == 403, request
            for each in [request, *walk.with_odd_ids(request)]:
                await walk.learns_nothing(each, bearer(stranger.token))
        if not route.users or USER in f"{request.query} {request.body}":
            for neighbour in other_users:
                answer = await walk.learns_nothing(request, bearer(neighbour.token))
                assert answer.status == 403, request
        # Even for the owner, an id is never a pattern or a path. Its PUT may make a new thing.
        is_exact = route.method != "PUT" and route.path not in IGNORES_PUNCTUATION
        for odd in walk.with_odd_ids(request) if is_exact else ():
            await walk.learns_nothing(odd, bearer(acme.token))
    for stranger in globex, onlooker:
        await console_walk.shows_nothing(stack, stranger.token, ids, walk.private)
    for holder in acme, globex, operator:  # No credential of the API opens the model proxy.
        for method, path in ("GET", "/proxy/v1/models"), ("POST", "/proxy/v1/messages"):
            assert (await holder.http(method, path)).status == 401
    assert await walk.state() == before

    # Acting as themselves, other users change acme's totals, but nothing of its first user's.
    for request in (each for each in walk.requests if each.route.users):
        for neighbour in other_users:
            await _as_themselves(walk, request, bearer(neighbour.token))
    await console_walk.shows_nothing(stack, other_users[0].token, ids, walk.private)
    after = await walk.state()
    for asked in before:
        if any(word in str(asked) for word in walk.private):
            assert after[asked] == before[asked], asked

    await console_walk.shows_its_owner(stack, acme.token, ids)
    await _the_samples_work(walk, acme, operator)
    assert await walk.state() != after


async def _as_themselves(walk, request, headers):
    request = replace(request, query={k: v for k, v in request.query.items() if k != "user"})
    answer = await walk.learns_nothing(request, headers)
    for odd in walk.with_odd_ids(request):
        await walk.learns_nothing(odd, headers)
    is_shared = request.values[-1:] == (AGENT.name,)  # Every user may know which agents there are.
    if request.values and request.route.method != "PUT" and not is_shared:
        real = request.values[-1]
        absent = real[:-1] + ("0" if real[-1] != "0" else "1")
        of_none = await request.with_id(len(request.values) - 1, absent).send(walk.stack, headers)
        assert answer.status == of_none.status, request
        assert answer.body.decode().replace(real, absent) == of_none.body.decode(), request


async def _the_samples_work(walk, acme, operator):
    """Or a refusal above might mean only that the request was wrong."""
    reached = set()
    for request in walk.requests:
        owner = operator if request.route.operator_only else acme
        headers = walk.overseer if request.route.path == "/v1/data" else bearer(owner.token)
        answer = await request.send(walk.stack, headers)
        if request.route.path == "/a2a":  # Its refusals are 200s.
            assert b"There is no run" not in answer.body and b"-3260" not in answer.body, answer
        if answer.status < 300 or answer.status == 409:
            reached.add(request.route)
    assert [(route.method, route.path) for route in ROUTES if route not in reached] == []


def test_nothing_is_served_outside_the_table_but_what_has_a_walk_of_its_own():
    gateway = MagicMock()
    gateway.bus.settings = Settings()
    served = {each.path_format for each in application(gateway).routes}
    elsewhere = {"/webhooks/{sender}", "/proxy/{path}", "/openapi.json"}
    elsewhere |= {each.path_format for each in console(gateway, ROUTES)}
    assert served - {route.path for route in ROUTES} == elsewhere


def test_a_route_that_the_walk_cannot_fill_asks_for_a_sample():
    with pytest.raises(pytest.fail.Exception, match=r"Make a thing for /v1/rooms/\{id\}"):
        requests_for(Route("GET", "/v1/rooms/{id}/seats", print), {})
