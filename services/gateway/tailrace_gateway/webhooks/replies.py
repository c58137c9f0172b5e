"""What is said in the issue or thread that started a run, and in Slack's channels for approvals."""

from collections.abc import Iterator, Mapping
from typing import Any

from tailrace.bus.journal import JetStreamJournal
from tailrace_gateway.deliveries import delivery_id
from tailrace_gateway.gateway import Gateway
from tailrace_gateway.webhooks.sender import Note, Poster, Thread, as_text, at
from tailrace_gateway.webhooks.senders import senders_in
from tailrace_gateway.webhooks.triggers import Origin, Triggers, Waiting
from tailrace_schemas.approvals import Approval
from tailrace_schemas.facts import ModelSwitched, Opinion, RunResult, RunStarted


class Replies:
    """Each method may be repeated."""

    def __init__(self, gateway: Gateway) -> None:
        self._deliveries = gateway.deliveries
        self._journal = JetStreamJournal(gateway.bus)
        self._triggers = Triggers(gateway.pool)
        self._models = gateway.bus.settings.models
        self._posters = {
            (sender.config.tenant, name): sender
            for name, sender in senders_in(gateway.bus.settings).items()
            if isinstance(sender, Poster) and sender.config.token is not None
        }
        self.tenants = {tenant for tenant, _ in self._posters}

    async def result(self, tenant: str, run: str, user: str) -> None:
        origin = await self._triggers.origin_of(tenant, run)
        if origin is None or origin.thread is None:
            return
        model = None
        for entry in await self._journal.read(tenant, run):
            for event in entry.events:
                if isinstance(event.data, RunStarted | ModelSwitched):
                    model = event.data.model
                elif isinstance(event.data, RunResult):
                    notes = [self._note(origin, model, event.data)]
                    notes += [self._note(origin, each.model, each) for each in event.data.opinions]
                    await self._post(tenant, run, user, origin, dict(enumerate(notes)))
                    return

    async def refusal(self, tenant: str, trigger: Waiting, code: str) -> None:
        note = Note(trigger.origin.agent, f"This could not be started: {code}.")
        await self._post(tenant, trigger.run, trigger.user, trigger.origin, {code: note})

    async def approval(self, tenant: str, event_id: str, user: str, approval: Approval) -> None:
        origin = await self._triggers.origin_of(tenant, approval.root)
        for poster, thread in self._audience(tenant, origin, approval):
            id_ = delivery_id(poster.name, *thread.values(), event_id)
            if request := poster.post_approval(thread, approval, id_):
                run, series = approval.run_id, approval.root
                await self._deliveries.enqueue(
                    tenant, id_, request, kind="approval", user=user, run=run, series=series
                )

    def _audience(
        self, tenant: str, origin: Origin | None, approval: Approval
    ) -> Iterator[tuple[Poster, Thread]]:
        for (owner, name), poster in self._posters.items():
            if owner != tenant:
                continue
            if origin is not None and origin.sender == name and origin.thread:
                yield poster, origin.thread
            if (channel := poster.config.approvals_channel) and approval.kind == "approval":
                yield poster, {"channel": channel}

    async def _post(
        self, tenant: str, run: str, user: str | None, origin: Origin, notes: Mapping[Any, Note]
    ) -> None:
        """A note's key tells it from the run's others."""
        poster = self._posters.get((tenant, origin.sender))
        if poster is None or origin.thread is None:
            return
        for key, note in notes.items():
            id_ = delivery_id("reply", run, str(key))
            request = poster.post(origin.thread, note, id_)
            await self._deliveries.enqueue(
                tenant, id_, request, kind="reply", user=user, run=run, series=run
            )

    def _note(self, origin: Origin, alias: str | None, ended: RunResult | Opinion) -> Note:
        if alias in self._models:
            alias = f"{alias} ({self._models[alias].model})"
        label = " · ".join(filter(None, (origin.agent, alias)))
        if ended.status != "completed":
            # The code alone: a message may quote what outsiders are not to read.
            code = f" ({ended.error.code})" if ended.error else ""
            return Note(label, f"The run {ended.run_id} ended as {ended.status}{code}.")
        part = at(ended.output, origin.reply_at)
        return Note(label, "" if part is None else as_text(part))
