"""Answers to the JetStream calls that clients make before they bind to a durable consumer.

A tenant's account has no JetStream, and the services' own would name every tenant's streams.
"""

from contextlib import AbstractAsyncContextManager

import msgspec
from nats.aio.msg import Msg

from tailrace.bus import Bus
from tailrace_schemas import subjects

_STORED = (subjects.RESULTS.format(agent=""), subjects.ALERTS)


class _Lookup(msgspec.Struct):
    subject: str = ""


def answering_lookups(bus: Bus) -> AbstractAsyncContextManager[None]:
    async def answer(message: Msg) -> None:
        _, tenant, call, *_ = message.subject.split(".")
        said = _streams(tenant, message.data) if call == "NAMES" else _no_new_consumer(tenant)
        if message.reply:
            await bus.publish(message.reply, msgspec.json.encode(said))

    return bus.subscribed(subjects.lookup("*", ">"), answer, queue="gateway")


def _streams(tenant: str, request: bytes) -> object:
    try:
        subject = msgspec.json.decode(request or b"{}", type=_Lookup).subject
    except (ValueError, RecursionError):
        return _error("The request is not a JSON object.")
    if subject not in ("", ">", f"{subjects.TENANT_PREFIX}.>") and not subject.startswith(_STORED):
        return _error(
            f"Only {subjects.RESULTS.format(agent='*')} and {subjects.ALERTS} are stored."
        )
    return {"total": 1, "offset": 0, "limit": 1, "streams": [subjects.results_stream(tenant)]}


def _no_new_consumer(tenant: str) -> object:
    return _error(
        f"There is no such consumer. Run `tailrace consumer add NAME --tenant {tenant}`, then use "
        "pull_subscribe(subject, durable=NAME). For live results, use a plain subscribe."
    )


def _error(description: str) -> object:
    return {"error": {"code": 400, "err_code": 10003, "description": description}}
