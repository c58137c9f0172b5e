"""Reading the journal's charges, as rows of `entries`."""

import logging
import re
from collections.abc import Iterable, Iterator

import msgspec

from tailrace.bus.feed import Appended
from tailrace_schemas import events
from tailrace_schemas.conversation import Usage
from tailrace_schemas.money import to_nanos
from tailrace_schemas.spending import Charge

log = logging.getLogger("tailrace.ledger")

CHARGING_TYPES = frozenset(
    {events.MODEL_REPLIED, events.MODEL_FAILED, events.TOOL_FINISHED, events.PROXY_ANSWERED}
)

type EntryRow = tuple[str, str, *tuple[object, ...]]
"""The columns of `entries`, of which the first two are the hold and the tenant."""

_HOLD = re.compile(r"[!-~]{1,256}")
_NO_USAGE = Usage()
_MOST_TOKENS = 2**53


class _Charging(msgspec.Struct):
    """Skips over the reply or the tool's result, which is most of the event."""

    charge: Charge | None = None


_decode = msgspec.json.Decoder(_Charging).decode


def entries_in(batch: Iterable[Appended]) -> Iterator[EntryRow]:
    """Whatever a provider or an agent's author put in a charge, Postgres will accept its row."""
    for appended in batch:
        for event in appended.events:
            if event.type not in CHARGING_TYPES:
                continue
            try:
                charge = _decode(event.data).charge
                if charge is None:
                    continue
                cost = to_nanos(charge.usd)
            except (ValueError, RecursionError) as error:
                # Stopping here would stop every tenant. The hold stays, so the money is not freed.
                log.error("The charge in event %s cannot be read: %s", event.id, error)
                continue
            if not (charge.hold.startswith(event.run) and _HOLD.fullmatch(charge.hold)):
                continue  # Copied from the run that this one continues, or aimed at another's hold.
            usage = charge.usage or _NO_USAGE
            yield (
                charge.hold,
                event.tenant,
                event.user,
                event.agent,
                _label(event.agentversion),
                event.run,
                charge.kind,
                _label(charge.item),
                charge.estimated,
                cost,
                _count(usage.input_tokens),
                _count(usage.output_tokens),
                _count(usage.cache_read_tokens),
                _count(usage.cache_write_tokens),
                event.time,
                appended.position,
                appended.partition,
                None,
            )


def _label(text: str) -> str:
    """Short enough that the key of `daily` fits an index, at four bytes a character."""
    return text[:160].replace("\0", "\ufffd")


def _count(tokens: int) -> int:
    return tokens if 0 <= tokens <= _MOST_TOKENS else 0
