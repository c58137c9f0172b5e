"""A route is declared once. Its checks, its parsing and its OpenAPI entry all come from that."""

import logging
import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from tailrace.errors import RequestError, TailraceError, Unavailable
from tailrace_gateway.gateway import Gateway
from tailrace_gateway.identity import TENANT_HEADER, Caller
from tailrace_gateway.refusals import without_secrets
from tailrace_schemas.cloudevent_json import decode
from tailrace_schemas.errors import ErrorCode, ErrorInfo, Invalid, Problem
from tailrace_schemas.task import MAX_TASK_BYTES

log = logging.getLogger("tailrace.gateway")

PROBLEM_TYPE = "application/problem+json"
_encode = msgspec.json.Encoder().encode


@dataclass(slots=True)
class Call:
    gateway: Gateway
    caller: Caller
    request: Request
    query: Any = None
    body: Any = None

    @property
    def tenant(self) -> str:
        return self.caller.tenant

    def path(self, name: str) -> str:
        return str(self.request.path_params[name])

    async def raw_body(self, limit: int = MAX_TASK_BYTES) -> bytes:
        chunks, size = [], 0
        async for chunk in self.request.stream():
            chunks.append(chunk)
            size += len(chunk)
            if size > limit:
                message = f"The request is larger than the limit of {limit} bytes."
                raise RequestError(message, code=ErrorCode.TOO_LARGE)
        return b"".join(chunks)


@dataclass(frozen=True)
class Route:
    """The handler's docstring describes it. It returns a Struct, None, or a Response of its own."""

    method: str
    path: str
    handler: Callable[[Call], Awaitable[object]]
    returns: Any = None
    status: int = 200
    query: type[msgspec.Struct] | None = None
    body: type[msgspec.Struct] | None = None
    operator_only: bool = False
    max_body_bytes: int = MAX_TASK_BYTES
    takes_slashes: bool = False
    """The parameter that ends the path may hold slashes."""

    async def answer(self, gateway: Gateway, request: Request) -> Response:
        try:
            answer = await self.handler(await self._call(gateway, request))
        except (TailraceError, Invalid) as error:
            return problem(
                error.info, error.retry_after if isinstance(error, Unavailable) else None
            )
        except ClientDisconnect:
            return Response(status_code=400)
        except Exception:
            log.exception("%s %s failed", self.method, self.path)
            return problem(ErrorInfo(ErrorCode.INTERNAL, "The gateway failed; see its log."))
        if isinstance(answer, Response):
            return answer
        if answer is None:
            return Response(status_code=self.status)
        return Response(_encode(answer), self.status, media_type="application/json")

    async def _call(self, gateway: Gateway, request: Request) -> Call:
        headers = request.headers
        caller = gateway.identities.identify(
            headers.get("authorization", ""), headers.get(TENANT_HEADER)
        )
        if self.operator_only:
            caller.require_operator()
        call = Call(gateway, caller, request)
        if self.query is not None:
            call.query = _converted(dict(request.query_params), self.query, "query", strict=False)
        if self.body is not None:
            try:
                raw = await call.raw_body(self.max_body_bytes)
                given = decode(raw.strip() or b"{}", "the body")
            except Invalid as error:
                too_large = error.info.code is ErrorCode.TOO_LARGE
                raise error if too_large else RequestError(error.info.message) from None
            call.body = _converted(given, self.body, "body", strict=True)
        return call


def _converted(given: object, shape: type[msgspec.Struct], what: str, *, strict: bool) -> object:
    try:
        return msgspec.convert(given, shape, strict=strict)
    except msgspec.ValidationError as error:
        raise RequestError(f"The {what} is not valid: {str(error)[:500]}") from None


def problem(error: ErrorInfo, retry_after: float | None = None, status: int = 0) -> Response:
    code = error.code
    status = status or code.http_status
    headers = {} if retry_after is None else {"Retry-After": str(math.ceil(retry_after))}
    if code is ErrorCode.UNAUTHENTICATED:
        headers["WWW-Authenticate"] = "Bearer"
    detail = without_secrets(error.message)
    body = Problem(f"urn:tailrace:error:{code}", code.meaning, status, detail, code)
    return Response(_encode(body), status, headers, PROBLEM_TYPE)
