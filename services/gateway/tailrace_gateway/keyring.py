"""Every gateway's copy of the API keys, so that a request never waits for Postgres."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import NoReturn

import asyncpg
from nats.aio.msg import Msg

from tailrace.bus import Bus
from tailrace.config import IdentityConfig
from tailrace.errors import Unavailable
from tailrace.postgres import Pool, reachable
from tailrace.tasks import background, until_available, until_beat
from tailrace_gateway.identity import Caller, Standing
from tailrace_schemas import scopes, subjects
from tailrace_schemas.identity import granted

log = logging.getLogger("tailrace.gateway")

KEY_PREFIX = "sk-tailrace-"
"""The guards know this shape as a secret, and so do most scanners of source code."""

_CHANGED = subjects.changed("api_keys")
_RECHECK_SECONDS = 2.0  # Only makes up for a lost hint.
_REST_SECONDS = 0.05  # However many wrong keys arrive, Postgres is asked no more often.
_PATIENCE_SECONDS = 2.0


def scopes_of(key: asyncpg.Record, config: IdentityConfig) -> tuple[str, ...]:
    """A role follows the configuration, but never lifts a key above whoever made it."""
    held = granted(key["roles"], key["scopes"], config.all_roles)
    return scopes.intersection(held, key["ceiling"])


class Keyring:
    def __init__(self, bus: Bus, pool: Pool) -> None:
        self._bus = bus
        self._pool = pool
        self._config = bus.settings.identity
        self._ids: dict[bytes, str] = {}
        self._keys: dict[str, tuple[Caller, Standing]] = {}
        self._revoked: set[str] = set()
        self._revision = 0
        self._read_at = 0.0
        self._is_away = False
        self._wanted = asyncio.Event()
        self._next_read = asyncio.Event()

    @asynccontextmanager
    async def mirroring(self) -> AsyncIterator[None]:
        async with self._bus.subscribed(_CHANGED, self._on_hint):
            await until_available(self._read)
            async with background(self._keep_reading()):
                yield

    async def holder_of(self, digest: bytes) -> Caller | None:
        if digest not in self._ids:
            await self._catch_up()
        return self._keys[self._ids[digest]][0] if digest in self._ids else None

    async def standing(self, tenant: str, key: str) -> Standing | None:
        if key not in self._keys and key not in self._revoked:
            await self._catch_up()
        if key not in self._keys or key in self._revoked:
            return None
        if time.monotonic() - self._read_at > self._config.key_grace:
            raise Unavailable("Postgres has been away too long to know that this key still holds.")
        caller, standing = self._keys[key]
        return standing if caller.acts_for == tenant else None

    async def announce(self, revoked: str = "") -> None:
        """The hint names a revoked key, so that it dies even where Postgres cannot be reached."""
        self._note(revoked)
        await self._bus.publish(_CHANGED, revoked.encode())

    async def _on_hint(self, message: Msg) -> None:
        self._note(message.data.decode(errors="replace"))

    def _note(self, revoked: str) -> None:
        if revoked:
            self._revoked.add(revoked)
        self._wanted.set()

    async def _catch_up(self) -> None:
        """The key may have been made a moment ago, by another gateway."""
        self._wanted.set()
        await self._next_read.wait()
        if self._is_away:
            raise Unavailable("Postgres is not answering, and this gateway does not know the key.")

    async def _keep_reading(self) -> NoReturn:
        while True:
            with suppress(TimeoutError):
                recheck = min(_RECHECK_SECONDS, self._config.key_grace / 4)
                await asyncio.wait_for(self._wanted.wait(), until_beat(recheck))
            self._wanted.clear()
            done, self._next_read = self._next_read, asyncio.Event()
            try:
                with reachable():
                    await asyncio.wait_for(self._read(), _PATIENCE_SECONDS)
                self._is_away = False
            except Unavailable as error:
                if not self._is_away:
                    log.warning("API keys cannot be read: %s", error)
                self._is_away = True
            done.set()
            await asyncio.sleep(_REST_SECONDS)

    async def _read(self) -> None:
        began = time.monotonic()
        with reachable():
            changed = await self._pool.fetch(
                "SELECT * FROM keys WHERE revision > $1 ORDER BY revision", self._revision
            )
        for key in changed:
            self._revision = key["revision"]
            if key["revoked_at"] is not None:
                self._revoked.add(key["id"])
                self._keys.pop(key["id"], None)
                self._ids.pop(key["digest"], None)
                continue
            held = scopes_of(key, self._config)
            caller = Caller(
                key["tenant"], key["id"], held, key["user_id"], expires_at=key["expires_at"]
            )
            self._keys[key["id"]] = caller, Standing(held, key["digest"])
            self._ids[key["digest"]] = key["id"]
        self._read_at = began
