"""Reading a CloudEvent from an HTTP request or a NATS message, and the task in it."""

from base64 import b64decode
from codecs import BOM_UTF8
from collections.abc import Mapping
from contextlib import suppress
from enum import Enum
from typing import Any

from msgspec import DecodeError, Raw, Struct, defstruct, json, structs

from tailrace_schemas import names
from tailrace_schemas.cloudevent_attributes import check, check_all, from_header, invalid
from tailrace_schemas.cloudevent_json import decode, leading_members
from tailrace_schemas.errors import ErrorCode, Invalid
from tailrace_schemas.events import CONTENT_TYPE
from tailrace_schemas.task import (
    MAX_BATCH_BYTES,
    MAX_BATCH_TASKS,
    MAX_TASK_BYTES,
    TASK_REQUESTED,
    Task,
    is_label,
    task_from,
)
from tailrace_schemas.trace import is_traceparent

BATCH_CONTENT_TYPE = "application/cloudevents-batch+json"
MAX_SALVAGED_BYTES = 8 << 10

_ANY_FORMAT = "application/cloudevents"
# curl sends the form type unless told otherwise, so it says no more than no type at all.
_UNDECLARED = ("", "application/x-www-form-urlencoded")


class NoData(Enum):
    """Why an event has no JSON value."""

    ABSENT = "it has no data"
    NOT_JSON = "its data is not JSON; send it as application/json"


class Incoming(Struct, frozen=True):
    """A valid CloudEvent of any type."""

    id: str
    source: str
    type: str
    data: Any
    """The decoded JSON value, or a member of NoData."""
    traceparent: str | None


class Salvaged(Struct, frozen=True):
    """What could be read of a refused message. A string is empty unless it was valid."""

    task_id: str
    source: str
    agent: str
    user: str
    context: Any
    traceparent: str | None


def from_http(headers: Mapping[str, str], body: bytes) -> Incoming | list[Incoming]:
    """Read a request in structured, binary or batch mode, or raise Invalid."""
    headers = _lower(headers)
    content_type = headers.get("content-type", "")
    media_type = _essence(content_type)
    if media_type == BATCH_CONTENT_TYPE:
        return _batch(headers, body)
    if media_type.startswith(_ANY_FORMAT):
        return _structured(headers, body)
    if attributes := _attributes_in(headers):
        if "datacontenttype" in attributes:
            raise invalid("over HTTP, send Content-Type in place of ce-datacontenttype")
        attributes["datacontenttype"] = content_type.replace("\t", " ").strip() or None
        return _binary(attributes, headers, body)
    if media_type == "application/json" or media_type in _UNDECLARED:
        return _structured(headers, body)
    raise invalid(
        f"the request is not a CloudEvent; send Content-Type: {CONTENT_TYPE}, or ce- headers"
    )


def from_nats(headers: Mapping[str, str] | None, body: bytes) -> Incoming:
    """Read a message in structured or binary mode, or raise Invalid."""
    headers = _lower(headers)
    if _is_binary_nats(headers):
        return _binary(_attributes_in(headers), headers, body)
    if _essence(headers.get("content-type", "")) == BATCH_CONTENT_TYPE:
        raise invalid("NATS has no batch mode; publish each task as its own message")
    return _structured(headers, body)


def task_in(event: Incoming) -> Task:
    """The task that an event asks for, or raise Invalid."""
    if event.type != TASK_REQUESTED:
        raise Invalid(
            ErrorCode.INVALID_TASK,
            f"the event's type is {event.type[:100]!r}; a task's is {TASK_REQUESTED!r}",
        )
    if isinstance(event.data, NoData):
        raise Invalid(ErrorCode.INVALID_TASK, f"the event is not a task: {event.data.value}")
    return task_from(event.data)


def salvage(headers: Mapping[str, str] | None, body: bytes) -> Salvaged:
    """Read enough of a refused NATS message for its sender to recognise the result."""
    headers = _lower(headers)
    attributes: dict[str, Any] = {}
    data = body
    if _is_binary_nats(headers):
        for name in ("id", "source", "traceparent"):
            with suppress(Invalid):
                attributes[name] = from_header(name, headers.get(f"ce-{name}", ""))
    else:
        envelope = _members(body)
        attributes = {name: _small(envelope, name) for name in ("id", "source", "traceparent")}
        data = envelope.get("data", b"")
        if encoded := envelope.get("data_base64"):
            with suppress(Invalid):
                data = _from_base64(decode(encoded, "data_base64"))

    task = _members(data)
    agent, user = _small(task, "agent"), _small(task, "user")
    return Salvaged(
        task_id=_if_valid(attributes, "id"),
        source=_if_valid(attributes, "source"),
        agent=agent if isinstance(agent, str) and names.AGENT.fullmatch(agent) else names.NO_AGENT,
        user=user if is_label(user) else "",
        context=_small(task, "context"),
        traceparent=_traceparent(attributes, headers),
    )


def _batch(headers: Mapping[str, str], body: bytes) -> list[Incoming]:
    _check_size("the batch", body, MAX_BATCH_BYTES)
    items = decode(body, "the batch", envelopes=2, shape=list[Raw])
    if len(items) > MAX_BATCH_TASKS:
        raise Invalid(
            ErrorCode.TOO_LARGE,
            f"the batch has {len(items)} events; the limit is {MAX_BATCH_TASKS}",
        )
    events = []
    for index, item in enumerate(items):
        try:
            events.append(_from_json(headers, bytes(item)))
        except Invalid as error:
            raise Invalid(error.info.code, f"at index {index} of the batch, {error}") from error
    return events


def _structured(headers: Mapping[str, str], body: bytes) -> Incoming:
    media_type = _essence(headers.get("content-type", ""))
    if media_type.startswith(_ANY_FORMAT) and media_type not in (CONTENT_TYPE, _ANY_FORMAT):
        raise invalid(f"the format {media_type[:100]!r} is not supported; send {CONTENT_TYPE}")
    return _from_json(headers, body)


def _from_json(headers: Mapping[str, str], text: bytes) -> Incoming:
    _check_size("the event", text, MAX_TASK_BYTES)
    attributes = decode(text, "the event", envelopes=1)
    if not isinstance(attributes, dict):
        raise invalid("the event must be a JSON object")
    data, encoded = attributes.pop("data", None), attributes.pop("data_base64", None)
    check_all(attributes)

    media_type = _essence(attributes.get("datacontenttype") or "")
    if encoded is not None:
        if data is not None:
            raise invalid("the event has both data and data_base64")
        data = _data_in(_from_base64(encoded), media_type)
    elif data is None:
        data = NoData.ABSENT
    elif media_type and not _is_json(media_type):
        if not isinstance(data, str):
            raise invalid("data must be a string, as datacontenttype is not a JSON type")
        data = NoData.NOT_JSON
    return _incoming(attributes, headers, data)


def _binary(attributes: Mapping[str, Any], headers: Mapping[str, str], body: bytes) -> Incoming:
    _check_size("the event", body, MAX_TASK_BYTES)
    check_all(attributes)
    media_type = _essence(attributes.get("datacontenttype") or "")
    return _incoming(attributes, headers, _data_in(body, media_type))


def _incoming(attributes: Mapping[str, Any], headers: Mapping[str, str], data: Any) -> Incoming:
    traceparent = _traceparent(attributes, headers)
    return Incoming(attributes["id"], attributes["source"], attributes["type"], data, traceparent)


def _data_in(payload: bytes, media_type: str) -> Any:
    if not payload:
        return NoData.ABSENT
    if not _is_json(media_type) and media_type not in _UNDECLARED:
        return NoData.NOT_JSON
    try:
        return decode(payload, "the event's data")
    except Invalid as error:
        if media_type in _UNDECLARED and error.info.code is ErrorCode.INVALID_EVENT:
            return NoData.NOT_JSON  # It never claimed to be, so the event is valid.
        raise


def _from_base64(encoded: Any) -> bytes:
    try:
        return b64decode(encoded, validate=True)
    except (TypeError, ValueError) as error:
        raise invalid("data_base64 must be a string in Base64") from error


def _traceparent(attributes: Mapping[str, Any], headers: Mapping[str, str]) -> str | None:
    for given in (attributes.get("traceparent"), headers.get("traceparent")):
        if isinstance(given, str) and is_traceparent(given):
            return given
    return None


def _check_size(what: str, body: bytes, limit: int) -> None:
    if len(body) > limit:
        raise Invalid(
            ErrorCode.TOO_LARGE, f"{what} is too large: {len(body)} bytes; the limit is {limit}"
        )


def _lower(headers: Mapping[str, str] | None) -> dict[str, str]:
    return {name.lower(): value for name, value in headers.items()} if headers else {}


def _attributes_in(headers: Mapping[str, str]) -> dict[str, str | None]:
    return {
        name[3:]: from_header(name, value)
        for name, value in headers.items()
        if name.startswith("ce-")
    }


def _is_binary_nats(headers: Mapping[str, str]) -> bool:
    # Version 1.0.2 of the binding has only structured mode, and sends no headers.
    marked = _essence(headers.get("content-type", "")).startswith(_ANY_FORMAT)
    return not marked and "ce-specversion" in headers


def _essence(content_type: str) -> str:
    return content_type.partition(";")[0].strip().lower()


def _is_json(media_type: str) -> bool:
    return media_type.endswith(("/json", "+json"))


_SALVAGED = ("id", "source", "traceparent", "data", "data_base64", "agent", "user", "context")
_WANTED = json.Decoder(defstruct("Wanted", [(name, Raw, Raw()) for name in _SALVAGED]))


def _members(text: bytes) -> dict[str, bytes]:
    text = text.removeprefix(BOM_UTF8)
    try:
        return {name: bytes(raw) for name, raw in structs.asdict(_WANTED.decode(text)).items()}
    except (DecodeError, UnicodeDecodeError, RecursionError):
        return leading_members(text[:MAX_TASK_BYTES])


def _small(members: Mapping[str, bytes], name: str) -> Any:
    text = members.get(name, b"")
    with suppress(Invalid):
        return decode(text, name, envelopes=-1) if len(text) <= MAX_SALVAGED_BYTES else None
    return None


def _if_valid(attributes: Mapping[str, Any], name: str) -> str:
    try:
        check(name, attributes.get(name))
    except Invalid:
        return ""
    return str(attributes[name])
