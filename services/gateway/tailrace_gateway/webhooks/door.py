"""Receiving a webhook: check its signature, decide, store, and answer. The run begins later."""

import asyncio
import logging
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import msgspec

from tailrace.errors import (
    AccessDenied,
    ConfigError,
    GuardBlocked,
    NotFound,
    RateLimited,
    RequestError,
    Unavailable,
)
from tailrace.secret_store import read_secret
from tailrace_gateway.audit import outcome_of
from tailrace_gateway.gateway import Gateway
from tailrace_gateway.refusals import without_secrets
from tailrace_gateway.webhooks import rules
from tailrace_gateway.webhooks.clicks import decide
from tailrace_gateway.webhooks.holding import Holding
from tailrace_gateway.webhooks.replies import Replies
from tailrace_gateway.webhooks.screening import Screening
from tailrace_gateway.webhooks.sender import (
    Click,
    Handshake,
    Happening,
    Headers,
    Poster,
    Reading,
    Sender,
    Unhandled,
    wrongly_signed,
)
from tailrace_gateway.webhooks.senders import senders_in, source_of
from tailrace_gateway.webhooks.slack import Slack
from tailrace_gateway.webhooks.triggers import Origin, Triggers, Waiting
from tailrace_schemas import names
from tailrace_schemas.errors import Invalid

log = logging.getLogger("tailrace.gateway")

ANSWER_SECONDS = 2.5
"""Slack waits for 3 s, GitHub for 10, and Plane for 30."""


@dataclass(frozen=True, slots=True)
class Answer:
    body: dict[str, str]
    headers: dict[str, str] = field(default_factory=dict)


class WebhookDoor:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._settings = settings = gateway.bus.settings
        self._senders = senders_in(settings)
        self._triggers = Triggers(gateway.pool)
        self._screening = Screening(gateway)
        self._replies = Replies(gateway)
        self._holding = Holding(gateway.spawned)
        self._remembered = settings.storage.retention

    def sender(self, name: str) -> Sender:
        if name not in self._senders:
            raise NotFound(f"There is no webhook sender named {name[:64]!r}.")
        return self._senders[name]

    async def receive(self, sender: Sender, headers: Headers, body: bytes) -> Answer:
        try:
            reading = self._read(sender, headers, body)
            await self._gateway.identities.confirm(sender.caller())
        except (AccessDenied, RequestError, Invalid, Unavailable) as refusal:
            # Only counted, or anyone could fill the log.
            self._gateway.audit.count(sender.caller(), _act(sender), outcome_of(refusal))
            raise
        # In a task of its own, so that a slow store delays the work and does not abandon it.
        work = self._gateway.spawned.start(self._outcome(sender, reading, len(body)))
        await asyncio.wait([work], timeout=ANSWER_SECONDS)
        if not work.done():
            if isinstance(reading, Click):
                return Answer({})  # The thread will say what came of it.
            raise Unavailable("The event is not stored yet. Sending it again is safe.")
        if isinstance(outcome := work.result(), Unavailable):
            raise outcome
        return outcome

    def _read(self, sender: Sender, headers: Headers, body: bytes) -> Reading:
        for name in sender.config.secrets:
            try:
                secret = read_secret(self._settings, sender.config.tenant, name)
                return sender.read(headers, body, secret)
            except AccessDenied:
                continue
            except ConfigError as error:
                log.warning("The webhook sender %s cannot be checked: %s", sender.name, error)
                raise Unavailable("The gateway cannot check signatures; see its log.") from None
        raise wrongly_signed()

    async def _outcome(self, sender: Sender, reading: Reading, size: int) -> Answer | Unavailable:
        try:
            match reading:
                case Happening():
                    return await self._judge(sender, reading)
                case Click():
                    assert isinstance(sender, Slack)
                    await decide(self._gateway, sender, reading)
                    return Answer({})
                case Handshake():
                    self._gateway.audit.count(sender.caller(), _act(sender), "handshake")
                    return Answer(reading.body or {"decision": "handshake"}, reading.headers)
                case Unhandled():
                    details = {"event": _shown(reading.event), "decision": "no_rule"}
                    await self._note(sender, None, details)
                    return Answer({"decision": "no_rule"})
        except Unavailable as outage:
            if isinstance(reading, Happening) and not isinstance(outage, RateLimited):
                self._holding.hold(sender.name, size, partial(self._judge, sender, reading))
            return outage

    async def _judge(self, sender: Sender, happening: Happening) -> Answer:
        user, tenant = happening.actor and sender.user(happening.actor), sender.config.tenant
        details: dict[str, Any] = {"event": _shown(happening.event), "place": happening.place}
        chosen = rules.choose(sender.config, happening, self._remembered)
        if isinstance(chosen, str):
            await self._note(sender, user, details | {"decision": chosen})
            return Answer({"decision": chosen})

        rule = sender.config.rules[chosen]
        task, task_id = rules.task_for(sender, rule, happening), names.digest(happening.id)
        run = names.run_id(tenant, source_of(sender.name), task_id)
        thread = happening.thread if rule.reply and isinstance(sender, Poster) else None
        origin = Origin(sender.name, task_id, rule.agent, thread, rule.reply_at)
        details |= {"rule": chosen + 1, "agent": rule.agent, "models": task["models"], "run": run}
        try:
            task, details["redacted"] = await self._screening.storable(tenant, task)
        except GuardBlocked as block:
            await self._note(sender, user, details | {"decision": "blocked", "code": block.code})
            await self._replies.refusal(tenant, Waiting(run, user, origin, b""), block.code)
            return Answer({"decision": "blocked"})
        async with self._gateway.audit.recording(sender.caller(user), _act(sender), details):
            trigger = Waiting(run, user, origin, msgspec.json.encode(task))
            is_new = await self._triggers.add(tenant, trigger)
            details["decision"] = "accepted" if is_new else "redelivery"
        return Answer({"decision": details["decision"], "run_id": run})

    async def _note(self, sender: Sender, user: str | None, details: dict[str, Any]) -> None:
        await self._gateway.audit.record(sender.caller(user), _act(sender), details)


def _act(sender: Sender) -> str:
    return f"POST {source_of(sender.name)}"


def _shown(event: str) -> str:
    return without_secrets(event[:256])
