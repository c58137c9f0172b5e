"""The HTTP door: the routes as an ASGI application, and the server that runs it."""

import asyncio
import functools
import socket
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

import msgspec
import uvicorn
from starlette import routing
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response

from tailrace.config import GatewayConfig
from tailrace.errors import ConfigError
from tailrace_gateway import (
    proxy_door,
    routes_a2a,
    routes_admin,
    routes_agui,
    routes_approvals,
    routes_erasure,
    routes_export,
    routes_guard,
    routes_identity,
    routes_mcp,
    routes_memory,
    routes_oversight,
    routes_remembering,
    routes_rooms,
    routes_runs,
    routes_schedules,
    routes_sessions,
    routes_spend,
    routes_stepping,
    routes_tenants,
    routes_webhooks,
)
from tailrace_gateway.console.door import console
from tailrace_gateway.gateway import Gateway
from tailrace_gateway.openapi import describe
from tailrace_gateway.routing import Route, problem
from tailrace_schemas.errors import ErrorCode, ErrorInfo

ROUTES = [
    *routes_runs.ROUTES,
    *routes_stepping.ROUTES,
    *routes_export.ROUTES,
    *routes_approvals.ROUTES,
    *routes_sessions.ROUTES,
    *routes_rooms.ROUTES,
    *routes_schedules.ROUTES,
    *routes_webhooks.ROUTES,
    *routes_admin.ROUTES,
    *routes_identity.ROUTES,
    *routes_tenants.ROUTES,
    *routes_spend.ROUTES,
    *routes_guard.ROUTES,
    *routes_memory.ROUTES,
    *routes_remembering.ROUTES,
    *routes_erasure.ROUTES,
    *routes_oversight.ROUTES,
    *routes_mcp.ROUTES,
    *routes_a2a.ROUTES,
    *routes_agui.ROUTES,
]


def application(gateway: Gateway) -> Starlette:
    by_path: defaultdict[str, dict[str, Route]] = defaultdict(dict)
    for route in ROUTES:
        path = ":path}".join(route.path.rsplit("}", 1)) if route.takes_slashes else route.path
        by_path[path][route.method] = route

    def mounted(path: str, methods: dict[str, Route]) -> routing.Route:
        async def endpoint(request: Request) -> Response:
            return await methods[request.method.replace("HEAD", "GET")].answer(gateway, request)

        return routing.Route(path, endpoint, methods=list(methods))

    app = Starlette(
        routes=[
            *(mounted(path, methods) for path, methods in by_path.items()),
            routes_webhooks.door(gateway),
            proxy_door.route(gateway.proxy),
            *console(gateway, ROUTES),
            routing.Route("/openapi.json", _openapi),
        ],
        exception_handlers={HTTPException: _no_such_route},
    )
    app.router.redirect_slashes = False  # An id that ends in a slash is wrong, not elsewhere.
    if origins := gateway.bus.settings.gateway.cors_origins:
        # Cookies are never allowed, so a page can do only what its own token allows.
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["*"],
            allow_headers=["*"],  # A binary CloudEvent may have any `ce-` header.
            expose_headers=["Retry-After", "WWW-Authenticate"],
            max_age=7200,
        )
    return app


@functools.cache
def _openapi_json() -> bytes:
    return msgspec.json.encode(describe(ROUTES))


async def _openapi(_: Request) -> Response:
    return Response(_openapi_json(), media_type="application/json")


async def _no_such_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    code = ErrorCode.NOT_FOUND if error.status_code == 404 else ErrorCode.INVALID_REQUEST
    message = f"There is no {request.method} {request.scope['path'][:200]}. See /openapi.json."
    response = problem(ErrorInfo(code, message), status=error.status_code)
    response.headers.update(error.headers or {})
    return response


class _EmbeddedServer(uvicorn.Server):
    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        self.leave = asyncio.Event()

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # They belong to whoever runs the process.

    async def main_loop(self) -> None:
        await self.leave.wait()


@asynccontextmanager
async def serving(app: Starlette, config: GatewayConfig) -> AsyncIterator[None]:
    family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
    try:
        listener = socket.create_server((config.host, config.port), family=family, backlog=4096)
    except OSError as error:
        raise ConfigError(
            f"The gateway cannot listen on {config.host}:{config.port}: {error.strerror}. "
            "Change gateway.host or gateway.port."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    server = _EmbeddedServer(
        uvicorn.Config(
            app,
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            backlog=4096,
            timeout_keep_alive=75,
            timeout_graceful_shutdown=1,
        )
    )
    running = asyncio.create_task(server.serve([listener]))
    try:
        yield  # The socket already listens, so an early caller only waits a moment.
    finally:
        server.leave.set()
        await running
