"""One request from a signed-in browser.

A page can reach nothing but the API's routes, with the session's credential. So the console has no
checks of its own to get wrong: identity, scopes, validation and audit are the routes'.
"""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from tailrace.errors import AccessDenied, InvalidInput, NotFound, TailraceError
from tailrace_gateway.console.passes import Pass
from tailrace_gateway.console.wording import url
from tailrace_gateway.gateway import Gateway
from tailrace_gateway.identity import TENANT_HEADER, Caller
from tailrace_gateway.restating import restate
from tailrace_gateway.routing import Route
from tailrace_schemas import names
from tailrace_schemas.cloudevent_json import decode
from tailrace_schemas.errors import ErrorCode, Invalid


@dataclass
class Visit:
    gateway: Gateway
    routes: Mapping[str, Route]
    """By method and path, as in `GET /v1/runs`."""
    request: Request
    held: Pass
    caller: Caller
    csrf: str
    form: Mapping[str, str] = field(default_factory=dict)

    def path(self, name: str) -> str:
        return str(self.request.path_params[name])

    def asked(self, name: str) -> str | None:
        return self.request.query_params.get(name) or None

    def filled(self, name: str) -> str | None:
        return self.form.get(name) or None

    @property
    def repeat_id(self) -> str:
        """The same for a form that is sent twice, so that a double click does one thing."""
        return names.digest(*(part for pair in self.form.items() for part in pair))

    def may(self, route: str) -> bool:
        """Whether to offer it. The route itself decides."""
        try:
            self.routes[route].require_access(self.caller)
        except AccessDenied:
            return False
        return True

    async def respond(
        self, route: str, body: object = None, headers: Mapping[str, str] = {}, /, **values: object
    ) -> Response:
        """Those of `values` that the path does not name are the query."""
        in_path = {name: str(values.pop(name)) for name in list(values) if f"{{{name}}}" in route}
        own = {"authorization": self.held.authorization, **headers}
        if self.held.tenant is not None:
            own[TENANT_HEADER] = self.held.tenant
        target = self.routes[route]
        return await restate(self.gateway, self.request, target, in_path, body, own, values)

    async def ask[T](
        self, shape: type[T], route: str, body: object = None, /, **values: object
    ) -> T:
        return msgspec.json.decode((await self.respond(route, body, **values)).body, type=shape)


class View(NamedTuple):
    template: str
    values: dict[str, Any]


type Handler = Callable[[Visit], Awaitable[View | Response]]


class Page(NamedTuple):
    method: str
    path: str
    handler: Handler
    form_at: Handler | None = None
    """The page that is shown again, with what was typed, if the act is refused."""


def view(template: str, /, **values: Any) -> View:
    return View(f"{template}.html", values)


def go_to(*path: str, **query: object) -> Response:
    return RedirectResponse(url(*path, **query), 303)


async def if_allowed[T](asking: Awaitable[T]) -> T | None:
    """For a part of a page that the rest can do without."""
    try:
        return await asking
    except TailraceError as error:
        if isinstance(error, NotFound) or error.code is ErrorCode.FORBIDDEN:
            return None
        raise


def json_in(text: str, what: str) -> Any:
    try:
        return decode(text.encode(errors="replace"), what)
    except Invalid as error:
        said = error.info.message
        raise InvalidInput(f"{said[:1].upper()}{said[1:]}") from None
