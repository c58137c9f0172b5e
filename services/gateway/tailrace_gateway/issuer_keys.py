"""An issuer's public keys, found by discovery and kept for a while."""

import asyncio
import logging
import math
import time
from contextlib import suppress
from typing import Any

import aiohttp
import jwt
import msgspec

from tailrace.config import IssuerConfig, is_private_channel
from tailrace.errors import Unavailable
from tailrace.tasks import Spawned
from tailrace_gateway.identity import unauthenticated

log = logging.getLogger("tailrace.gateway")

FRESH_SECONDS = 300.0
USABLE_SECONDS = 86_400.0
"""While the issuer is away."""
REST_SECONDS = 10.0
"""Between two fetches, since anyone can send a token that names an unknown key."""

_TIMEOUT = aiohttp.ClientTimeout(total=5)
_LARGEST_DOCUMENT = 1 << 20


class _Discovery(msgspec.Struct):
    issuer: str
    jwks_uri: str


class _KeySet(msgspec.Struct):
    keys: list[dict[str, Any]]


class IssuerKeys:
    def __init__(self, config: IssuerConfig, spawned: Spawned) -> None:
        self._config = config
        self._spawned = spawned
        self._keys: dict[tuple[str | None, str], jwt.PyJWK] = {}
        self._fetched_at = self._tried_at = -math.inf
        self._is_away = False
        self._fetching: asyncio.Task[None] | None = None

    async def find(self, kid: str | None, algorithm: str) -> jwt.PyJWK:
        key = self._usable(kid, algorithm)
        if key is None or time.monotonic() - self._fetched_at > FRESH_SECONDS:
            if self._fetching is None and time.monotonic() - self._tried_at >= REST_SECONDS:
                self._fetching = self._spawned.start(self._refresh())
            # An issuer that is away must not slow the callers whose key is known.
            if self._fetching is not None and (key is None or not self._is_away):
                await asyncio.wait([self._fetching])
                key = self._usable(kid, algorithm)
        if key is not None:
            return key
        if self._is_away:
            raise Unavailable("The keys of this token's issuer cannot be read; see the log.")
        raise unauthenticated("The token is signed with a key that its issuer does not publish.")

    def _usable(self, kid: str | None, algorithm: str) -> jwt.PyJWK | None:
        is_too_old = time.monotonic() - self._fetched_at > USABLE_SECONDS
        return None if is_too_old else self._keys.get((kid, algorithm))

    async def _refresh(self) -> None:
        try:
            self._keys = self._parsed(await self._fetch())
            self._fetched_at, self._is_away = time.monotonic(), False
        except (aiohttp.ClientError, TimeoutError, ValueError, RecursionError) as error:
            cause = str(error) or type(error).__name__
            log.warning("The keys of the issuer %s cannot be read: %s", self._config.url, cause)
            self._is_away = True
        finally:
            self._tried_at, self._fetching = time.monotonic(), None

    async def _fetch(self) -> list[dict[str, Any]]:
        issuer, address = self._config.url, self._config.jwks_url
        async with aiohttp.ClientSession(timeout=_TIMEOUT) as session:
            if address is None:
                well_known = f"{issuer.rstrip('/')}/.well-known/openid-configuration"
                found = await _get(session, well_known, _Discovery)
                if found.issuer != issuer:
                    raise ValueError(f"it calls itself {found.issuer[:200]!r}; use that as url")
                address = found.jwks_uri
                is_downgrade = issuer.startswith("https:") and not address.startswith("https:")
                if is_downgrade or not is_private_channel(address):
                    raise ValueError(f"its jwks_uri is not https: {address[:200]!r}")
            return (await _get(session, address, _KeySet)).keys

    def _parsed(self, published: list[dict[str, Any]]) -> dict[tuple[str | None, str], jwt.PyJWK]:
        signing = [key for key in published if key.get("use", "sig") == "sig"]
        keys: dict[tuple[str | None, str], jwt.PyJWK] = {}
        for key in signing:
            for algorithm in self._config.algorithms:
                if key.get("alg", algorithm) != algorithm:
                    continue
                with suppress(jwt.PyJWTError, TypeError):  # It is of another kind, or malformed.
                    keys[key.get("kid"), algorithm] = parsed = jwt.PyJWK(key, algorithm)
                    if len(signing) == 1:  # Then a token need not name it.
                        keys[None, algorithm] = parsed
        return keys


async def _get[Document](
    session: aiohttp.ClientSession, url: str, shape: type[Document]
) -> Document:
    async with session.get(url, allow_redirects=False) as response:
        if response.status != 200:
            raise ValueError(f"{url[:200]!r} answered {response.status}")
        body = bytearray()
        async for chunk in response.content.iter_any():
            body += chunk
            if len(body) > _LARGEST_DOCUMENT:
                raise ValueError(f"{url[:200]!r} sent more than {_LARGEST_DOCUMENT} bytes")
    return msgspec.json.decode(body, type=shape)
