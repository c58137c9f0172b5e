"""How values are written on a page. Each gives plain text, which the template then escapes."""

import re
import unicodedata
from datetime import UTC, datetime
from decimal import Decimal
from urllib.parse import quote, urlencode

import msgspec

from tailrace.recorder import SYSTEM_CLOCK

NOTICES = {
    "continued": "This run carries on from the earlier one, and repeats none of its effects.",
    "deleted": "The schedule was deleted. Its runs go on.",
    "forgotten": "The memory was removed.",
    "forked": "This is the fork. The steps that it copied are not billed or done again.",
    "paused": "The schedule is paused.",
    "resent": "Sending begins again.",
    "resolved": "Your answer is on the record.",
    "resumed": "It goes on from now.",
    "stopped": "The stop switch is on. Runs finish the step in flight, and wait.",
}
"""A redirect names one of these, so that no link can put its own words on a page."""

_NOT_ASCII = re.compile(r"[^\t\n -~]")
_UNSEEN = frozenset({"Cc", "Cf", "Co", "Zl", "Zp"})
_SPANS = (86_400, "d"), (3600, "h"), (60, "min")


def url(*path: str, **query: object) -> str:
    given = urlencode({name: value for name, value in query.items() if value not in (None, "")})
    return "/" + "/".join(quote(part, safe="") for part in path) + (f"?{given}" if given else "")


def usd(amount: str | Decimal | None) -> str:
    """Cents from ten up; below that, enough places to tell small sums apart."""
    if amount is None:
        return ""
    value = Decimal(amount)
    if value == 0 or value >= Decimal("0.1") or value == round(value, 2):
        return f"${value:,.2f}"
    return f"${value:.4f}" if value >= Decimal("0.00005") else "<$0.0001"


def span(seconds: float) -> str:
    for size, unit in _SPANS:
        if seconds >= 2 * size:
            return f"{seconds / size:,.0f} {unit}"
    return f"{seconds:.1f} s" if seconds >= 1 else f"{max(0.0, 1000 * seconds):.0f} ms"


def in_utc(time: datetime) -> datetime:
    return time.replace(tzinfo=UTC) if time.tzinfo is None else time


def stamp(time: datetime) -> str:
    return f"{in_utc(time):%Y-%m-%d %H:%M:%S %Z}"


def from_now(time: datetime) -> str:
    seconds = (SYSTEM_CLOCK.now() - in_utc(time)).total_seconds()
    if -1 < seconds < 10:
        return "just now"
    length = f"{abs(seconds):.0f} s" if abs(seconds) < 120 else span(abs(seconds))
    return f"{length} ago" if seconds > 0 else f"in {length}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def words(name: object) -> str:
    return str(name).replace("_", " ")


def short(id: str) -> str:
    prefix, _, rest = id.partition("_")
    return f"{prefix}_{rest[:8]}" if rest else id[:12]


def as_text(value: object) -> str:
    return value if isinstance(value, str) else as_json(value)


def as_json(value: object) -> str:
    return exact(msgspec.json.format(msgspec.json.encode(value), indent=2).decode())


def exact(text: str) -> str:
    """Characters that hide or reorder text become JSON escapes, so what is approved is seen."""

    def seen(found: re.Match[str]) -> str:
        if unicodedata.category(found[0]) not in _UNSEEN:
            return found[0]
        units = found[0].encode("utf-16-be").hex()
        return "".join(f"\\u{units[at : at + 4]}" for at in range(0, len(units), 4))

    return _NOT_ASCII.sub(seen, text)
