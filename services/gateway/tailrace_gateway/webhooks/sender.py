"""What every kind of sender makes of a request, and how it posts. No I/O."""

import hmac
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any
from urllib.parse import unquote_to_bytes

import msgspec

from tailrace.config.webhooks import SenderConfig, principal_of
from tailrace.errors import AccessDenied, RequestError
from tailrace.recorder import SYSTEM_CLOCK
from tailrace_gateway.deliveries import Outgoing
from tailrace_gateway.identity import Caller, unauthenticated
from tailrace_schemas.approvals import Approval, Decision
from tailrace_schemas.cloudevent_json import decode

type Headers = Mapping[str, str]
"""Looked up in lower case."""
type Thread = dict[str, str]
"""The sender's own names for an issue or a thread."""

_UNSAFE_IN_A_LABEL = re.compile(r"[^A-Za-z0-9 _.,:/()·-]")
_CUT = "\n[The rest is in the run's result.]"


@dataclass(frozen=True, slots=True, kw_only=True)
class Happening:
    """Something that a rule may start a run for. All of it is from the signed part of a request."""

    id: str
    """The same in each redelivery."""
    event: str
    actor: str | None
    """An id that is never given to another."""
    names: tuple[str, ...]
    """By which a rule may allow the actor."""
    text: str
    said: str
    """The part of the text that the actor wrote. Only this can mention the bot, or hold tags."""
    payload: Any
    place: str = ""
    thread: Thread = field(default_factory=dict)
    labels: tuple[str, ...] = ()
    is_bot: bool = False
    is_own: bool = False
    time: datetime | None = None
    """For a sender whose signature has no timestamp."""


@dataclass(frozen=True, slots=True)
class Click:
    """A person's answer to an approval request."""

    id: str
    actor: str
    approval: str
    decision: Decision
    message: Thread


@dataclass(frozen=True, slots=True)
class Handshake:
    """The sender is trying out the URL."""

    body: dict[str, str] = field(default_factory=dict)
    headers: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Unhandled:
    event: str


type Reading = Happening | Click | Handshake | Unhandled


@dataclass(frozen=True, slots=True)
class Note:
    label: str
    text: str

    @property
    def safe_label(self) -> str:
        """A runner chooses the names in it."""
        return _UNSAFE_IN_A_LABEL.sub("?", self.label[:200])


class Sender(ABC):
    def __init__(self, name: str, config: SenderConfig) -> None:
        self.name = name
        self.config = config

    @abstractmethod
    def read(self, headers: Headers, body: bytes, secret: str) -> Reading:
        """Raises AccessDenied, before any parsing, unless `secret` has signed it."""

    def user(self, actor: str) -> str:
        prefix = self.config.user_prefix
        return f"{self.config.kind}:{actor}" if prefix is None else prefix + actor

    def caller(self, user: str | None = None) -> Caller:
        config = self.config
        return Caller(config.tenant, principal_of(self.name), config.all_scopes, subject=user)


class Poster(Sender):
    """A sender that takes replies. A note's text is a model's, and must stay text."""

    @abstractmethod
    def post(self, thread: Thread, note: Note, id: str) -> Outgoing:
        """`id` is the delivery's."""

    def post_approval(self, thread: Thread, approval: Approval, id: str) -> Outgoing | None:
        """Without the arguments, since anyone may be able to read the issue."""
        if approval.status != "pending" or approval.notices:
            return None
        wanted = "an answer" if approval.kind == "question" else f"approval of {approval.tool}"
        return self.post(thread, Note(approval.agent, f"Waiting for {wanted}: {approval.id}"), id)

    def api(self, default: str, path: str) -> str:
        return (self.config.api_url or default).rstrip("/") + path

    @property
    def token(self) -> str:
        assert self.config.token is not None, "the configuration requires one for any post"
        return self.config.token


def lately() -> datetime:
    """Before anything that is posted from now on, even by a clock that lags."""
    return SYSTEM_CLOCK.now() - timedelta(minutes=5)


def wrongly_signed() -> AccessDenied:
    return unauthenticated("The signature is missing, wrong, or more than five minutes off.")


def require_hmac(given: str | None, prefix: str, secret: str, signed: bytes) -> None:
    expected = prefix + hmac.new(secret.encode(), signed, "sha256").hexdigest()
    if not hmac.compare_digest(expected.encode(), (given or "").encode(errors="replace")):
        raise wrongly_signed()


def payload_in(body: bytes) -> Any:
    """JSON, bare or as the one field of a form."""
    if body.startswith(b"payload="):
        body = unquote_to_bytes(body.removeprefix(b"payload=").replace(b"+", b" "))
    return decode(body, "the payload")


def shaped[Shape](payload: object, shape: type[Shape]) -> Shape:
    try:
        return msgspec.convert(payload, shape)
    except msgspec.ValidationError as error:
        raise RequestError(f"The payload is not this sender's: {str(error)[:300]}") from None


def at(value: Any, pointer: str) -> Any:
    """What a JSON pointer names, or None."""
    for escaped in pointer.split("/")[1:]:
        key = escaped.replace("~1", "/").replace("~0", "~")
        if isinstance(value, list) and key.isdecimal() and int(key) < len(value):
            value = value[int(key)]
        elif isinstance(value, dict):
            value = value.get(key)
        else:
            return None
    return value


def as_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    return msgspec.json.format(msgspec.json.encode(value)).decode()


def joined(*parts: str | None) -> str:
    return "\n\n".join(part for part in parts if part)


def clipped(text: str, most: int) -> str:
    text = text.replace("\0", "\ufffd").strip("\r\n")
    if not text.strip():
        return "[The output is empty.]"
    return text if len(text) <= most else text[: most - len(_CUT)] + _CUT
