"""Workers and histories. As a program, it is a worker that can be killed."""

import asyncio
import secrets
import sys
from contextlib import suppress
from dataclasses import dataclass

import temporalio.client
from temporalio.worker import Replayer, Worker

from tailrace import Client
from tailrace.temporal import SteppedRun, TailracePlugin, Task, start_workflow
from tests.support.waiting import eventually
from tests.temporal.product import Bare, Order

MARKER = "planted-marker"


async def by_agent(key):
    return Task(key, f"Go, {MARKER}.", user=f"user-{MARKER}", context={"note": MARKER})


def worker(temporal, client, queue, tasks, **options):
    plugin = TailracePlugin(client, tasks={"agent": by_agent, **tasks})
    return Worker(temporal, task_queue=queue, workflows=[Order, Bare], plugins=[plugin], **options)


async def assert_replays(history):
    await Replayer(workflows=[Order, Bare], plugins=[TailracePlugin()]).replay_workflow(history)


@dataclass
class Harness:
    temporal: temporalio.client.Client
    client: Client
    url: str
    queue: str
    closing: object

    async def work(self, token=None, tasks=None, **options):
        """Start a worker, which lasts as long as the test."""
        client = self.client
        if token is not None:
            client = await self.closing.enter_async_context(Client(self.url, token))
        started = worker(self.temporal, client, self.queue, tasks or {}, **options)
        await self.closing.enter_async_context(started)

    async def stepped(self, agent, **options):
        task = await by_agent(agent)
        run = await self.client.submit(agent, task.input, stepped=True, **task.options, **options)
        return await start_workflow(self.temporal, run, task_queue=self.queue)

    async def start(self, flow, *args):
        return await self.temporal.start_workflow(
            flow.run, args=args, id=secrets.token_hex(8), task_queue=self.queue
        )

    async def reaches(self, run, state):
        """The run's position, once its workflow has seen it in this state."""

        async def look():
            with suppress(temporalio.service.RPCError):  # It may not have been started.
                seen = await self.temporal.get_workflow_handle(run).query(SteppedRun.progress)
                return seen.position and seen.position.state == state and seen.position

        return await eventually(look, interval=0.1)

    async def histories(self, id, run_id):
        """This execution's, then its children's and its successors'."""
        history = await self.temporal.get_workflow_handle(id, run_id=run_id).fetch_history()
        found = [history]
        for event in history.events:
            child = event.child_workflow_execution_started_event_attributes.workflow_execution
            if child.run_id:
                found += await self.histories(child.workflow_id, child.run_id)
            successor = event.workflow_execution_continued_as_new_event_attributes
            if successor.new_execution_run_id:
                found += await self.histories(id, successor.new_execution_run_id)
        return found

    async def audit(self, handle):
        """Every history below this one replays, and has no marker. Return them."""
        histories = await self.histories(handle.id, handle.result_run_id)
        for history in histories:
            assert MARKER.encode() not in stored(history)
            await assert_replays(history)
        return histories


def stored(history):
    """As protobuf, since its JSON would hide payloads in base64."""
    return b"".join(event.SerializeToString() for event in history.events)


def steps(histories):
    """The summary of each activity that advanced a run."""
    return [
        event.user_metadata.summary.data.decode().strip('"')
        for history in histories
        for event in history.events
        if event.activity_task_scheduled_event_attributes.activity_type.name == "tailrace.advance"
    ]


async def main(address, queue, url, token):
    async with Client(url, token) as client:
        temporal = await temporalio.client.Client.connect(address)
        await worker(temporal, client, queue, {}, max_cached_workflows=0).run()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
