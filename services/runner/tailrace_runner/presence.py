"""Tells the gateways that this runner is alive. Only people read that: no run depends on it."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from typing import NoReturn

import msgspec

from tailrace.bus.pool import PoolBus
from tailrace.driver import Hosted
from tailrace.errors import Unavailable
from tailrace.recorder import SYSTEM_CLOCK
from tailrace.tasks import background, until_beat
from tailrace_schemas import subjects
from tailrace_schemas.oversight import PRESENCE_SECONDS, Presence


@asynccontextmanager
async def present(
    bus: PoolBus, name: str, agents: Mapping[str, Hosted], busy: Callable[[], int]
) -> AsyncIterator[None]:
    versions = {agent: hosted.version for agent, hosted in agents.items()}
    own = secrets.token_hex(8), name, versions, SYSTEM_CLOCK.now(), bus.settings.runner.slots

    async def say(*, has_left: bool = False) -> None:
        said = msgspec.json.encode(Presence(*own, busy(), has_left))
        with suppress(Unavailable):
            await bus.publish(subjects.pool_presence(bus.pool), said)

    async def keep_saying() -> NoReturn:
        while True:
            await say()
            await asyncio.sleep(until_beat(PRESENCE_SECONDS))

    try:
        async with background(keep_saying()):
            yield
    finally:
        await say(has_left=True)
