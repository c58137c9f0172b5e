"""JetStream's own snapshots, which keep sequences and times as they were."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

import msgspec
import nats.errors

from tailrace.bus.connection import Bus, Refused, translated
from tailrace.errors import Unavailable
from tailrace.tasks import backoff, until_available
from tailrace_cli.backup.archive import flaw_in
from tailrace_cli.backup.manifest import Stream, new_file

_CHUNK_BYTES = 128 << 10
_CHUNK_SECONDS = 60
_UNPACK_SECONDS = 3600
_MOST_TRIES = 5

type Consumers = dict[str, dict[str, Any]]


async def stream_configs(bus: Bus) -> dict[str, dict[str, Any]]:
    """Of every stream in the services' account."""
    listed = await _listed(bus, "STREAM.LIST", "streams")
    return {each["config"]["name"]: each["config"] for each in listed}


async def consumers_of(bus: Bus, stream: str, config: dict[str, Any]) -> Consumers:
    """Read apart, since a snapshot has them last, when they can be past its last message."""
    found: Consumers = {}
    for info in await _listed(bus, f"CONSUMER.LIST.{stream}", "consumers"):
        if name := (wanted := info["config"]).get("durable_name"):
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
    if flaw := flaw_in(path):
        raise Unavailable(f"The snapshot is not whole: {flaw}")
    return stream


async def load_stream(bus: Bus, stream: Stream, folder: Path) -> None:
    request = {"config": stream.config, "state": stream.state}
    try:
        answer = await bus.api(f"STREAM.RESTORE.{stream.name}", request, timeout=_CHUNK_SECONDS)
        with (folder / stream.file).open("rb") as file:
            while chunk := file.read(_CHUNK_BYTES):
                await _send(bus, answer["deliver_subject"], chunk, _CHUNK_SECONDS)
        await _send(bus, answer["deliver_subject"], b"", _UNPACK_SECONDS)
        # A cluster has yet to elect its leader.
        await until_available(lambda: bus.stored(stream.name, seq=1))
        for name, config in stream.consumers.items():
            wanted = {"stream_name": stream.name, "config": config}
            await bus.api(f"CONSUMER.DURABLE.CREATE.{stream.name}.{name}", wanted)
    except Unavailable as error:
        raise Unavailable(f"Cannot restore the stream {stream.name}. {error}") from None


@contextmanager
def _nats_errors() -> Iterator[None]:
    """Unlike `translated`, this leaves the errors of files as they are."""
    try:
        yield
    except nats.errors.Error as error:
        raise Unavailable(f"NATS is not answering: {error}") from error


async def _send(bus: Bus, subject: str, chunk: bytes, timeout: float) -> None:
    """A chunk is answered with nothing, and the empty one that ends them with the new stream."""
    with translated():
        answer = (await bus.nc.request(subject, chunk, timeout=timeout)).data
    if answer.startswith(b"-ERR"):
        raise Unavailable(answer.decode(errors="replace"))
    if answer and (error := msgspec.json.decode(answer).get("error")):
        raise Refused(error.get("err_code", 0), error["description"])
