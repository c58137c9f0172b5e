"""A2A's push configurations: checking, keeping and showing them."""

import re
from contextlib import AbstractAsyncContextManager

import msgspec
from a2a.types import a2a_pb2 as wire
from yarl import URL

from tailrace.egress import EgressDenied, EgressPolicy
from tailrace.errors import NotFound, RequestError
from tailrace.postgres import reachable
from tailrace_gateway.routing import Call
from tailrace_gateway.schedule_rights import Makers
from tailrace_gateway.stories import Story
from tailrace_schemas import names
from tailrace_schemas.task import is_label

MOST_PER_TASK = 8

_HEADER_VALUE = re.compile(r"[ -~]{0,4096}")
_OTHERS = "SELECT count(*) FROM a2a_push WHERE run = $1 AND id <> $2"
# Nothing is added for someone who is being erased, nor for a run that has been.
_ADD = """
INSERT INTO a2a_push (run, id, tenant, user_id, maker, url, headers)
SELECT $1, $2, $3, $4, $5, $6, $7
WHERE NOT EXISTS (
    SELECT FROM erasures WHERE tenant = $3::text AND user_id IN ('', $4::text)
    AND finished_at IS NULL
) AND NOT EXISTS (SELECT FROM tombstones WHERE run = $1::text)
ON CONFLICT (run, id) DO UPDATE SET maker = $5, url = $6, headers = $7
RETURNING true
"""


class PushConfigs:
    """Each method takes a story, which shows that the caller may read the run."""

    def __init__(self, call: Call) -> None:
        self._call, self._pool = call, call.gateway.pool
        self._makers = Makers(self._pool, call.gateway.identities)

    def require_fit(self, config: wire.TaskPushNotificationConfig) -> None:
        self._call.caller.require("runs:submit")
        if config.id and not is_label(config.id):
            raise RequestError("A push configuration's id is up to 256 characters of plain text.")
        if not all(map(_HEADER_VALUE.fullmatch, _headers_of(config).values())):
            raise RequestError("A push token or credential is up to 4,096 ASCII characters.")
        if not config.url.isprintable():
            raise RequestError("The push URL holds a control code.")
        try:  # What its name resolves to is judged at each delivery.
            EgressPolicy.of(self._call.gateway.bus.settings, self._call.tenant).check_url(
                config.url
            )
        except EgressDenied as denied:
            raise RequestError(f"The push URL cannot be used: {denied.message}") from None

    async def add(
        self, story: Story, config: wire.TaskPushNotificationConfig
    ) -> wire.TaskPushNotificationConfig:
        run, caller = story.run, self._call.caller
        name = config.id or names.digest(config.url)  # So that sending it again adds nothing.
        headers = msgspec.msgpack.encode(_headers_of(config))
        async with self._audited("PUT", run, host=URL(config.url).raw_host):
            with reachable():
                maker = msgspec.msgpack.encode(await self._makers.of(caller))
                row = run, name, caller.tenant, story.first.user, maker, config.url, headers
                async with self._pool.acquire() as db, db.transaction():
                    await db.execute("SELECT pg_advisory_xact_lock(hashtextextended($1, 0))", run)
                    if await db.fetchval(_OTHERS, run, name) >= MOST_PER_TASK:
                        raise RequestError(f"A task has {MOST_PER_TASK} push URLs at most.")
                    if not await db.fetchval(_ADD, *row):
                        raise NotFound("The task is being erased.")
        return wire.TaskPushNotificationConfig(task_id=run, id=name, url=config.url)

    async def of(self, story: Story) -> list[wire.TaskPushNotificationConfig]:
        """Without their credentials."""
        self._call.caller.require("runs:submit")
        with reachable():
            rows = await self._pool.fetch(
                "SELECT id, url FROM a2a_push WHERE run = $1 ORDER BY created_at", story.run
            )
        return [wire.TaskPushNotificationConfig(task_id=story.run, **row) for row in rows]

    async def remove(self, story: Story, id: str) -> None:
        self._call.caller.require("runs:submit")
        if is_label(id):
            async with self._audited("DELETE", story.run):
                with reachable():
                    one = "DELETE FROM a2a_push WHERE run = $1 AND id = $2"
                    await self._pool.execute(one, story.run, id)

    def _audited(self, verb: str, run: str, **noted: object) -> AbstractAsyncContextManager[None]:
        call = self._call
        return call.gateway.audit.recording(call.caller, f"{verb} /a2a/push/{run}", noted)


def _headers_of(config: wire.TaskPushNotificationConfig) -> dict[str, str]:
    headers, proof = {"x-a2a-notification-token": config.token}, config.authentication
    if proof.credentials:
        headers["authorization"] = f"{proof.scheme} {proof.credentials}"
    return {name: value for name, value in headers.items() if value}
