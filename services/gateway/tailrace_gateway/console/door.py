"""The console's paths. They alone read the cookie, so it is never a credential for the API."""

import logging
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from starlette import routing
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from tailrace.errors import TailraceError, Unavailable
from tailrace_gateway.console import (
    pages_agents,
    pages_inbox,
    pages_lists,
    pages_memory,
    pages_rooms,
    pages_runs,
    pages_spend,
    signing_in,
)
from tailrace_gateway.console.rendering import HEADERS, asset, rendered
from tailrace_gateway.console.visit import Handler, Page, View, Visit, go_to, view
from tailrace_gateway.console.wording import NOTICES
from tailrace_gateway.gateway import Gateway
from tailrace_gateway.identity import unauthenticated
from tailrace_gateway.routing import Route
from tailrace_schemas.errors import ErrorCode
from tailrace_schemas.tenants import TenantList

log = logging.getLogger("tailrace.gateway")

type Endpoint = Callable[[Request], Awaitable[Response]]

_SECTIONS = (
    ("runs", "Runs", "GET /v1/runs"),
    ("inbox", "Inbox", "GET /v1/approvals"),
    ("spend", "Spend", "GET /v1/usage"),
    ("agents", "Agents", "GET /v1/agents"),
    ("rooms", "Rooms", "GET /v1/rooms"),
    ("memory", "Memory", "GET /v1/memory"),
    ("schedules", "Schedules", "GET /v1/schedules"),
    ("verdicts", "Verdicts", "GET /v1/verdicts"),
    ("deliveries", "Deliveries", "GET /v1/deliveries"),
)


async def home(visit: Visit) -> Response:
    return go_to(next((name for name, _, route in _SECTIONS if visit.may(route)), "runs"))


PAGES = [
    Page("GET", "/", home),
    *signing_in.PAGES,
    *pages_runs.PAGES,
    *pages_inbox.PAGES,
    *pages_spend.PAGES,
    *pages_agents.PAGES,
    *pages_rooms.PAGES,
    *pages_memory.PAGES,
    *pages_lists.PAGES,
]


def console(gateway: Gateway, api: Iterable[Route]) -> list[routing.Route]:
    routes = {f"{route.method} {route.path}": route for route in api}
    by_path: defaultdict[str, dict[str, Page]] = defaultdict(dict)
    for page in PAGES:
        by_path[page.path][page.method] = page
    sign_in = _guarded(partial(signing_in.sign_in, gateway))
    return [
        routing.Route("/static/{name}", asset),
        routing.Route("/sign-in", sign_in, methods=["GET", "POST"]),
        *(
            routing.Route(path, _guarded(partial(_serve, gateway, routes, pages)), methods=[*pages])
            for path, pages in by_path.items()
        ),
    ]


def _guarded(answer: Endpoint) -> Endpoint:
    async def endpoint(request: Request) -> Response:
        try:
            response = await answer(request)
        except ClientDisconnect:
            response = Response(status_code=400)
        except TailraceError as error:
            response = _turned_away(request, error)
        except Exception:
            log.exception("A page of the console failed")
            response = _turned_away(request, TailraceError("The gateway failed; see its log."))
        response.headers.update(HEADERS)
        return response

    return endpoint


def _turned_away(request: Request, error: TailraceError) -> Response:
    if error.code is not ErrorCode.UNAUTHENTICATED:
        return rendered("outage.html", {"failure": error}, error.code.http_status)
    here = f"{request.url.path}?{request.url.query}".rstrip("?")
    onwards = go_to("sign-in", next=here if request.method == "GET" and here != "/" else None)
    # Another site's request comes with no cookie, and must not end the session.
    return signing_in.without_session(onwards) if signing_in.secret_in(request) else onwards


async def _serve(
    gateway: Gateway, routes: Mapping[str, Route], pages: Mapping[str, Page], request: Request
) -> Response:
    if (held := await signing_in.session_of(gateway, request)) is None:
        raise unauthenticated("Sign in.")
    try:
        caller = await gateway.identities.identify(held.authorization, held.tenant)
    except Unavailable:
        raise
    except TailraceError as error:  # The operator's tenant may be gone, too.
        raise unauthenticated(error.message) from None
    csrf = signing_in.csrf_token(signing_in.secret_in(request))
    visit = Visit(gateway, routes, request, held, caller, csrf)
    page = pages[request.method.replace("HEAD", "GET")]

    async def act(visit: Visit) -> View | Response:
        if page.method == "POST":
            visit.form = await signing_in.form_in(request, visit.csrf)
        return await page.handler(visit)

    answer, refusal = await _attempt(act, visit), None
    if isinstance(answer, Response):
        return answer
    if isinstance(answer, TailraceError):
        refusal = answer
        answer = await _attempt(page.form_at, visit) if page.form_at else answer
    if not isinstance(answer, View):
        answer = view("refused", failure=refusal, error=None)
    values = await _frame(visit) | {"error": refusal} | answer.values
    return rendered(answer.template, values, refusal.code.http_status if refusal else 200)


async def _attempt(handler: Handler, visit: Visit) -> View | Response | TailraceError:
    try:
        return await handler(visit)
    except TailraceError as error:
        if error.code is ErrorCode.UNAUTHENTICATED:
            raise
        return error


async def _frame(visit: Visit) -> dict[str, Any]:
    """What is around every page. An outage there must not hide the page itself."""
    tenants, waiting = [], ""
    with suppress(TailraceError):
        if visit.may("GET /v1/tenants"):
            found = (await visit.ask(TenantList, "GET /v1/tenants")).tenants
            tenants = [each.name for each in found if each.state != "removed"]
        waiting = await pages_inbox.badge(visit)
    return {
        "me": visit.caller,
        "csrf": visit.csrf,
        "form": visit.form,
        "query": visit.request.query_params,
        "may": visit.may,
        "sections": [(name, title) for name, title, route in _SECTIONS if visit.may(route)],
        "section": visit.request.url.path.split("/")[1],
        "tenants": tenants,
        "waiting": waiting,
        "notice": NOTICES.get(visit.asked("done") or ""),
        "is_repeatable": visit.request.method == "GET",
    }
