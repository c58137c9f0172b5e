"""A route is declared once. Its checks, its parsing and its OpenAPI entry all come from that."""

import logging
import math
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse

from tailrace.bus import calls
from tailrace.errors import AccessDenied, RequestError, TailraceError, Unavailable
from tailrace.telemetry.metrics import Histogram
from tailrace_gateway.audit import OK, outcome_of
from tailrace_gateway.audit_details import act_of, details_of
from tailrace_gateway.gateway import Gateway
from tailrace_gateway.identity import TENANT_HEADER, Caller
from tailrace_gateway.refusals import without_secrets
from tailrace_schemas.cloudevent_json import decode
from tailrace_schemas.errors import ErrorCode, ErrorInfo, Invalid, Problem
from tailrace_schemas.scopes import ANY
from tailrace_schemas.task import MAX_TASK_BYTES

log = logging.getLogger("tailrace.gateway")

PROBLEM_TYPE = "application/problem+json"
_REQUESTS = Histogram("tailrace_http_seconds", "Until headers.", "method", "route", "status")
_ONE_RUN = "/v1/runs/{id}"
_encode = msgspec.json.Encoder().encode


@dataclass(slots=True)
class Call:
    gateway: Gateway
    caller: Caller
    request: Request
    query: Any = None
    body: Any = None
    noted: dict[str, Any] = field(default_factory=dict)
    """For the audit log. A handler may add what came of the act, such as a new id."""

    @property
    def tenant(self) -> str:
        return self.caller.tenant

    def path(self, name: str) -> str:
        return str(self.request.path_params[name])

    async def raw_body(self, limit: int = MAX_TASK_BYTES) -> bytes:
        body = await body_of(self.request, limit)
        # A body can take as long to arrive as its sender likes.
        await self.gateway.identities.confirm(self.caller)
        return body

    async def ask[Question, Answer](
        self, method: calls.Method[Question, Answer], question: Question
    ) -> Answer:
        # A Caller of its own, so that no request shares a message with another's slow one.
        return await calls.Caller(self.gateway.bus, method)(question)


async def body_of(request: Request, limit: int) -> bytes:
    chunks, size = [], 0
    async for chunk in request.stream():
        chunks.append(chunk)
        size += len(chunk)
        if size > limit:
            message = f"The request is larger than the limit of {limit} bytes."
            raise RequestError(message, code=ErrorCode.TOO_LARGE)
    return b"".join(chunks)


@dataclass(frozen=True)
class Route:
    """The handler's docstring describes it. It returns a Struct, None, or a Response of its own.

    One that declares no access needs every scope, is closed to users' credentials, and is
    audited unless it is a GET.
    """

    method: str
    path: str
    handler: Callable[[Call], Awaitable[object]]
    returns: Any = None
    status: int = 200
    query: type[msgspec.Struct] | None = None
    body: type[msgspec.Struct] | None = None
    scope: str | None = ANY
    """None lets in any valid credential."""
    users: bool = False
    """Open to a credential that is bound to one user. A run in the path, and `user` in the path,
    query or body, are then held to that user here. Anything else is the handler's to narrow."""
    audit: Literal["yes", "urgent", "count", "no"] = "yes"
    """`urgent` goes ahead without Postgres; `count` keeps only totals. No GET is audited."""
    operator_only: bool = False
    max_body_bytes: int = MAX_TASK_BYTES
    takes_slashes: bool = False
    """The path's last parameter may hold slashes."""
    private_path: bool = False
    """The path names a person, so the audit log gets only its pattern."""
    anonymous: Callable[[Gateway, Request], Awaitable[Response]] | None = None
    """Answers a request that has no credential. It must show nothing of any tenant."""

    async def answer(self, gateway: Gateway, request: Request) -> Response:
        began = time.monotonic()
        response = await self._response(gateway, request)
        labels = self.method, self.path, str(response.status_code)
        _REQUESTS.observe(labels, time.monotonic() - began)
        return response

    async def _response(self, gateway: Gateway, request: Request) -> Response:
        answer = await or_problem(self._answer(gateway, request), self.method, self.path)
        if isinstance(answer, Response):
            return answer
        if answer is None:
            return Response(status_code=self.status)
        return Response(_encode(answer), self.status, media_type="application/json")

    @property
    def is_audited(self) -> bool:
        return self.method != "GET" and self.audit != "no"

    async def _answer(self, gateway: Gateway, request: Request) -> object:
        headers, identities = request.headers, gateway.identities
        if self.anonymous is not None and "authorization" not in headers:
            return await self.anonymous(gateway, request)
        caller = await identities.identify(
            headers.get("authorization", ""), headers.get(TENANT_HEADER)
        )
        call = Call(gateway, caller, request)
        if self.is_audited:
            return await self._audited(call)
        await self._admit(call)
        answer = await self.handler(call)
        if isinstance(answer, StreamingResponse):
            answer.body_iterator = _while_valid(call, answer)
        elif self.method == "GET":
            await identities.confirm(caller)
        return answer

    async def _audited(self, call: Call) -> object:
        audit, kind = call.gateway.audit, f"{self.method} {self.path}"
        try:
            await self._admit(call)
            if self.audit == "count":
                answer = await self.handler(call)
                audit.count(call.caller, kind, OK)
                return answer
        except (TailraceError, Invalid) as refusal:
            # Only counted, or anyone with any credential could fill the log.
            audit.count(call.caller, kind, outcome_of(refusal))
            raise
        if self.scope != ANY or self.operator_only:  # Else nobody has judged its body fit to keep.
            call.noted = details_of(call.query, call.body)
        act = kind if self.private_path else act_of(self.method, call.request.scope["path"])
        async with audit.recording(call.caller, act, call.noted, urgent=self.audit == "urgent"):
            return await self.handler(call)

    def require_access(self, caller: Caller) -> None:
        """All that can be judged before the request is read."""
        if self.operator_only:
            caller.require_operator()
        if self.scope is not None:
            caller.require(self.scope)
        if caller.user is not None and not self.users:
            raise AccessDenied("This is for the whole tenant, and the credential is one user's.")

    async def _admit(self, call: Call) -> None:
        caller = call.caller
        self.require_access(caller)
        await self._parse(call)
        if caller.user is not None:
            caller.user_meant(call.request.path_params.get("user"))
            call.query, call.body = _as_own(caller, call.query), _as_own(caller, call.body)
            if self.path.startswith(_ONE_RUN):
                await call.gateway.require_run(caller, call.path("id"))

    async def _parse(self, call: Call) -> None:
        if self.query is not None:
            call.query = _converted(
                dict(call.request.query_params), self.query, "query", strict=False
            )
        if self.body is not None:
            try:
                raw = await call.raw_body(self.max_body_bytes)
                given = decode(raw.strip() or b"{}", "the body")
            except Invalid as error:
                too_large = error.info.code is ErrorCode.TOO_LARGE
                raise error if too_large else RequestError(error.info.message) from None
            call.body = _converted(given, self.body, "body", strict=True)


def _as_own(caller: Caller, given: Any) -> Any:
    if not hasattr(given, "user"):
        return given
    return msgspec.structs.replace(given, user=caller.user_meant(given.user))


def _while_valid(call: Call, stream: StreamingResponse) -> AsyncIterator[Any]:
    chunks = stream.body_iterator

    async def checked() -> AsyncIterator[Any]:
        try:
            async for chunk in chunks:
                try:
                    await call.gateway.identities.confirm(call.caller)
                except TailraceError:
                    return  # The reader resumes, and is told why or brings a new token.
                yield chunk
        finally:
            if isinstance(chunks, AsyncGenerator):
                await chunks.aclose()

    return checked()


def _converted(given: object, shape: type[msgspec.Struct], what: str, *, strict: bool) -> object:
    try:
        return msgspec.convert(given, shape, strict=strict)
    except msgspec.ValidationError as error:
        raise RequestError(f"The {what} is not valid: {str(error)[:500]}") from None


async def or_problem[Answer](work: Awaitable[Answer], method: str, path: str) -> Answer | Response:
    try:
        return await work
    except (TailraceError, Invalid) as error:
        return problem(error.info, error.retry_after if isinstance(error, Unavailable) else None)
    except ClientDisconnect:
        return Response(status_code=400)
    except Exception:
        log.exception("%s %s failed", method, path)
        return problem(ErrorInfo(ErrorCode.INTERNAL, "The gateway failed; see its log."))


def problem(error: ErrorInfo, retry_after: float | None = None, status: int = 0) -> Response:
    code = error.code
    status = status or code.http_status
    headers = {} if retry_after is None else {"Retry-After": str(math.ceil(retry_after))}
    if code is ErrorCode.UNAUTHENTICATED:
        headers["WWW-Authenticate"] = "Bearer"
    detail = without_secrets(error.message)
    body = Problem(f"urn:tailrace:error:{code}", code.meaning, status, detail, code)
    return Response(_encode(body), status, headers, PROBLEM_TYPE)
