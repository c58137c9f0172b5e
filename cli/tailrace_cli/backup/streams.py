"""JetStream's own snapshots, which keep sequences and times as they were."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import msgspec
import nats.errors

from tailrace.bus.connection import Bus, Refused
from tailrace.errors import Unavailable
from tailrace.tasks import backoff, until_available
from tailrace_cli.backup.archive import flaw_in
from tailrace_cli.backup.manifest import Stream, new_file

_CHUNK_BYTES = 128 << 10
_CHUNK_SECONDS = 60
_UNPACK_SECONDS = 3600
_MOST_TRIES = 5
_CLUSTER_IS_FORMING = 10005, 10008
_PAUSE_SECONDS, _MOST_PAUSES = 0.25, 240

type Consumers = dict[str, dict[str, Any]]


async def stream_configs(bus: Bus) -> dict[str, dict[str, Any]]:
    """Of every stream in the services' account."""
    listed = await _listed(bus, "STREAM.LIST", "streams")
    return {each["config"]["name"]: each["config"] for each in listed}


async def consumers_of(bus: Bus, stream: str, config: dict[str, Any]) -> Consumers:
    """Read apart, since a snapshot has them last, when they can be past its last message."""
    found: Consumers = {}
    for info in await _listed(bus, f"CONSUMER.LIST.{stream}", "consumers"):
        wanted = info["config"]
        # Whoever uses one that is kept in memory makes it again.
        if (name := wanted.get("durable_name")) and not wanted.get("mem_storage"):
            found[name] = wanted
            done = info["ack_floor" if info["num_ack_pending"] else "delivered"]["stream_seq"]
            start = max(done + 1, wanted.get("opt_start_seq", 0))
            if config["retention"] != "workqueue":  # That holds only what is left.
                wanted |= {"deliver_policy": "by_start_sequence", "opt_start_seq": start}
    return found


async def _listed(bus: Bus, operation: str, field: str) -> list[dict[str, Any]]:
    found: list[dict[str, Any]] = []
    while True:
        page = await bus.api(operation, {"offset": len(found)})
        if missing := page.get("missing"):
            raise Unavailable(f"These {field} are not answering: {', '.join(missing)}.")
        found += page[field] or ()
        if not page[field] or len(found) >= page["total"]:
            return found


async def save_stream(bus: Bus, name: str, consumers: Consumers, folder: Path) -> Stream:
    for tries in count(1):
        try:
            return await _snapshot(bus, name, consumers, folder)
        except Unavailable as error:
            if tries == _MOST_TRIES:
                raise Unavailable(f"Cannot copy the stream {name}. {error}") from None
            await asyncio.sleep(backoff(tries, first=0.1, cap=2))
    raise AssertionError


async def _snapshot(bus: Bus, name: str, consumers: Consumers, folder: Path) -> Stream:
    inbox = bus.new_inbox()
    request = {"deliver_subject": inbox, "chunk_size": _CHUNK_BYTES, "no_consumers": True}
    with _nats_errors():
        chunks = await bus.nc.subscribe(inbox)
        try:
            answer = await bus.api(f"STREAM.SNAPSHOT.{name}", request, timeout=_CHUNK_SECONDS)
            stream = Stream(name, answer["config"], answer["state"], consumers)
            (path := folder / stream.file).unlink(missing_ok=True)
            with new_file(path) as file:
                while (chunk := await chunks.next_msg(_CHUNK_SECONDS)).data:
                    file.write(chunk.data)
                    await bus.reply(chunk, b"")
        finally:
            await chunks.unsubscribe()
    if flaw := flaw_in(path, chunk.headers or {}):
        raise Unavailable(f"The snapshot is not whole: {flaw}")
    return stream


async def load_stream(bus: Bus, stream: Stream, folder: Path) -> None:
    try:
        subject = await _patiently(partial(_open_restore, bus, stream))
        with (folder / stream.file).open("rb") as file:
            while chunk := file.read(_CHUNK_BYTES):
                await _patiently(partial(_send, bus, subject, chunk, _CHUNK_SECONDS))
        await _send(bus, subject, b"", _UNPACK_SECONDS)
        await until_available(partial(_require_replicas, bus, stream.name))
        for name in stream.consumers:
            await _patiently(partial(_start_consumer, bus, stream, name))
    except Unavailable as error:
        raise Unavailable(f"Cannot restore the stream {stream.name}. {error}") from None


class _NotYet(Unavailable):
    """A cluster has not caught up, and nothing was done."""


async def _patiently[Result](attempt: Callable[[], Awaitable[Result]]) -> Result:
    for _ in range(_MOST_PAUSES):
        with suppress(_NotYet):
            return await attempt()
        await asyncio.sleep(_PAUSE_SECONDS)
    return await attempt()


async def _open_restore(bus: Bus, stream: Stream) -> str:
    """Where to send the snapshot."""
    request = {"config": stream.config, "state": stream.state}
    try:
        answer = await bus.api(f"STREAM.RESTORE.{stream.name}", request, _CHUNK_SECONDS)
    except Refused as error:
        if error.err_code in _CLUSTER_IS_FORMING:
            raise _NotYet(str(error)) from None
        raise
    return str(answer["deliver_subject"])


async def _send(bus: Bus, subject: str, chunk: bytes, timeout: float) -> None:
    """A chunk is answered with nothing, and the empty one that ends them with the new stream."""
    with _nats_errors():
        try:
            answer = (await bus.nc.request(subject, chunk, timeout=timeout)).data
        except nats.errors.NoRespondersError:
            raise _NotYet("No server is listening for its snapshot.") from None
    if answer.startswith(b"-ERR"):
        raise Unavailable(answer.decode(errors="replace"))
    if answer and (error := msgspec.json.decode(answer).get("error")):
        raise Refused(error.get("err_code", 0), error["description"])


async def _require_replicas(bus: Bus, name: str) -> None:
    cluster = (await bus.api(f"STREAM.INFO.{name}", timeout=3)).get("cluster", {})
    if not all(each["current"] for each in cluster.get("replicas", ())):
        raise Unavailable(f"A replica of {name} has yet to catch up.")


async def _start_consumer(bus: Bus, stream: Stream, name: str) -> None:
    config, place = stream.consumers[name], f"{stream.name}.{name}"
    wanted = {"stream_name": stream.name, "config": config}
    made = await bus.api(f"CONSUMER.DURABLE.CREATE.{place}", wanted)
    # On a replica that is still being filled, it is moved back to that replica's end.
    if made["delivered"]["stream_seq"] < config.get("opt_start_seq", 1) - 1:
        await bus.api(f"CONSUMER.DELETE.{place}")
        raise _NotYet(f"The consumer {name} does not start where it had come to.")


@contextmanager
def _nats_errors() -> Iterator[None]:
    """Unlike `translated`, this leaves the errors of files as they are."""
    try:
        yield
    except nats.errors.Error as error:
        raise Unavailable(f"NATS is not answering: {error}") from error
