"""Requests to GitHub under the tenant's egress policy: its pages, its limits and its refusals."""

import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import dataclass
from inspect import isawaitable
from itertools import count
from typing import Any
from urllib.parse import urlencode

from tailrace import AccessDenied, Conflict, NotFound, RateLimited, RequestError, Unavailable
from tailrace.egress import FetchFailed, FetchOptions, Response
from tailrace.factory.tracker import Context

type Json = dict[str, Any]
type Secret = str | Callable[[Context], str | Awaitable[str]]

JSON = "application/vnd.github+json"
RAW = "application/vnd.github.raw+json"

_MOST_PAGES = 50
_NEXT = re.compile(r'>;\s*rel="next"')
_SHORTEST_PAUSE = 60.0
"""What GitHub asks for when it names no time."""
_REFUSALS: dict[int, type[RequestError]] = {
    401: AccessDenied,
    403: AccessDenied,
    404: NotFound,
    410: NotFound,
    405: Conflict,
    409: Conflict,
    422: Conflict,
}


@dataclass(frozen=True, slots=True)
class Api:
    url: str
    repository: str
    secret: Secret

    async def token(self, ctx: Context) -> str:
        made = ctx.secret(self.secret) if isinstance(self.secret, str) else self.secret(ctx)
        return await made if isawaitable(made) else made

    async def get(self, ctx: Context, path: str, **query: str | int) -> Any:
        return (await self.request(ctx, "GET", path, query=query)).json()

    async def send(self, ctx: Context, method: str, path: str, **body: object) -> Any:
        response = await self.request(ctx, method, path, body=body or None)
        return response.json() if response.body else None

    async def each(
        self, ctx: Context, path: str, under: str | None = None, **query: str | int
    ) -> AsyncIterator[Json]:
        """All of a list, or an error: a review on a page that was never read could be a veto."""
        for page in count(1):
            if page > _MOST_PAGES:
                raise RequestError(f"GitHub has more than {_MOST_PAGES} pages of {path}.")
            paged = {**query, "per_page": 100, "page": page}
            response = await self.request(ctx, "GET", path, query=paged)
            for item in response.json()[under] if under else response.json():
                yield item
            if not _NEXT.search(response.headers.get("link", "")):
                return

    async def request(
        self,
        ctx: Context,
        method: str,
        path: str,
        *,
        query: Mapping[str, str | int] | None = None,
        body: object = None,
        accept: str = JSON,
    ) -> Response:
        """`path` is below the repository."""
        url = f"{self.url}/repos/{self.repository}/{path}"
        return await self._exchange(
            ctx, method, f"{url}?{urlencode(query)}" if query else url, body, accept
        )

    async def graphql(self, ctx: Context, query: str, **variables: object) -> Any:
        url = f"{self.url.removesuffix('/v3')}/graphql"
        body = {"query": query, "variables": variables}
        response = await self._exchange(ctx, "POST", url, body, JSON)
        answer = response.json()
        if errors := answer.get("errors"):  # These come with 200.
            if errors[0].get("type") in ("NOT_FOUND", "FORBIDDEN"):
                raise RequestError(f"GitHub refused a query: {errors[0]['message']}")
            raise _limited(response)
        return answer["data"]

    async def _exchange(
        self, ctx: Context, method: str, url: str, body: object, accept: str
    ) -> Response:
        headers = {
            "Accept": accept,
            "Authorization": f"Bearer {await self.token(ctx)}",
            "User-Agent": "tailrace",
            "X-GitHub-Api-Version": "2022-11-28",
        }
        # An issue that was moved redirects to another repository, which is not the factory's.
        options = FetchOptions(method=method, headers=headers, follow_redirects=False)
        if body is not None:
            options["json"] = body
        try:
            response = await ctx.fetch(url, **options)
        except FetchFailed as error:
            raise Unavailable(error.message) from error
        status = response.status
        if status < 300:
            return response
        if status == 429 or (status == 403 and "rate limit" in response.text.lower()):
            raise _limited(response)
        asked = f"{method} {url.removeprefix(self.url)}"
        if status >= 500:
            raise Unavailable(f"GitHub answered {asked} with {status}.")
        kind = NotFound if status < 400 else _REFUSALS.get(status, RequestError)
        raise kind(f"GitHub answered {asked} with {status}: {response.text[:500]}")


def _limited(response: Response) -> RateLimited:
    headers, error = response.headers, RateLimited("GitHub asks for a pause.")
    after, reset = headers.get("retry-after", ""), headers.get("x-ratelimit-reset", "")
    if after.isdecimal():
        error.retry_after = int(after)
    elif headers.get("x-ratelimit-remaining") == "0" and reset.isdecimal():
        error.retry_after = max(1.0, int(reset) - time.time())
    else:
        error.retry_after = _SHORTEST_PAUSE
    return error
