"""A provider's own part of a reply has passed no guard, so it stays in the journal."""

from contextlib import suppress

import msgspec
from msgspec import Raw, structs

from tailrace_schemas import events
from tailrace_schemas.conversation import Message, Reply
from tailrace_schemas.events import Event
from tailrace_schemas.facts import Fact, ModelReplied, SessionJoined

_WITH_REPLIES = frozenset({events.MODEL_REPLIED, events.SESSION_JOINED})


def published(event: Event[Fact]) -> bytes:
    """The event's JSON, as readers outside may see it."""
    match fact := event.data:
        case ModelReplied(reply=reply) if reply.native is not None:
            event = structs.replace(event, data=structs.replace(fact, reply=_bare(reply)))
        case SessionJoined(messages=messages):
            bare = structs.replace(fact, messages=tuple(map(_bare, messages)))
            event = structs.replace(event, data=bare)
    return msgspec.json.encode(event)


def published_raw(event: Event[Raw], encoded: Raw) -> bytes:
    """The same, for an event that is decoded only if it has to be."""
    whole = bytes(encoded)
    if event.type in _WITH_REPLIES and b'"native":' in whole:
        with suppress(ValueError, RecursionError):  # Only a runner's forgery cannot be read.
            return published(events.opened(event))
    return whole


def _bare(message: Message) -> Message:
    return structs.replace(message, native=None) if isinstance(message, Reply) else message
