"""Plane: its signature, its events about work items, and comments."""

import html
import re
from datetime import datetime
from typing import Annotated
from uuid import UUID

import msgspec
from msgspec import Meta, Struct

from tailrace_gateway.deliveries import Outgoing, SecretHeader
from tailrace_gateway.webhooks.sender import (
    Happening,
    Headers,
    Note,
    Poster,
    Reading,
    Thread,
    Unhandled,
    clipped,
    joined,
    payload_in,
    require_hmac,
    shaped,
)

_SOURCE = "tailrace"
_LONGEST_TEXT = 50_000
_ACTIONS = {"create": "created", "created": "created", "update": "updated", "updated": "updated"}
_TAG = re.compile(r"<([^<>]*)>")
_MENTIONED = re.compile(r'entity_identifier="([0-9a-f-]{36})"')
_BREAK = re.compile(r"(br|/p|/li|/h[1-6]|/pre|/div|/tr|/blockquote)\b")


class _Kind(Struct):
    event: str
    action: str


class _Actor(Struct):
    id: UUID
    email: str | None = None


class _Activity(Struct):
    actor: _Actor


class _Label(Struct):
    name: str


class _Data(Struct):
    id: UUID
    project: UUID
    updated_at: Annotated[datetime, Meta(tz=True)]
    issue: UUID | None = None
    name: str = ""
    description_html: str | None = None
    comment_html: str | None = None
    external_source: str | None = None
    labels: tuple[_Label | str, ...] = ()


class _Payload(Struct):
    data: _Data
    activity: _Activity


class Plane(Poster):
    def read(self, headers: Headers, body: bytes, secret: str) -> Reading:
        require_hmac(headers.get("x-plane-signature"), "", secret, body)
        payload = payload_in(body)
        kind = shaped(payload, _Kind)
        if kind.event not in ("issue", "issue_comment") or kind.action not in _ACTIONS:
            return Unhandled(f"{kind.event}.{kind.action}")
        given, action = shaped(payload, _Payload), _ACTIONS[kind.action]
        data, actor, is_new = given.data, given.activity.actor, action == "created"
        text = joined(data.name, _text_of(data.comment_html or data.description_html or ""))
        return Happening(
            # X-Plane-Delivery is new in each retry, and one edit is sent once for each field.
            id=str(data.id) if is_new else f"{data.id}@{data.updated_at.timestamp()}",
            event=f"{kind.event}.{action}",
            actor=str(actor.id),
            names=tuple(filter(None, (str(actor.id), actor.email))),
            text=text,
            said=text if is_new else "",
            payload=payload,
            place=str(data.project),
            thread={"project": str(data.project), "work_item": str(data.issue or data.id)},
            labels=tuple(each if isinstance(each, str) else each.name for each in data.labels),
            is_own=kind.event == "issue_comment" and data.external_source == _SOURCE,
            time=data.updated_at,
        )

    def post(self, thread: Thread, note: Note, id: str) -> Outgoing:
        text = "<br>".join(map(html.escape, clipped(note.text, _LONGEST_TEXT).splitlines()))
        comment = {
            "comment_html": f"<p><strong>{note.safe_label}</strong></p><p>{text}</p>",
            # Plane refuses a second comment with these, so a retry posts nothing twice.
            "external_source": _SOURCE,
            "external_id": id,
        }
        project = f"/api/v1/workspaces/{self.config.workspace}/projects/{thread['project']}"
        return Outgoing(
            self.api(
                "https://api.plane.so", f"{project}/work-items/{thread['work_item']}/comments/"
            ),
            msgspec.json.encode(comment),
            secret_header=SecretHeader("X-API-Key", self.token),
            receiver="plane",
        )


def _text_of(markup: str) -> str:
    def in_place_of(tag: re.Match[str]) -> str:
        if tag[1].startswith("mention-component") and (who := _MENTIONED.search(tag[1])):
            return f"@{who[1]}"
        return "\n" if _BREAK.match(tag[1]) else ""

    return html.unescape(_TAG.sub(in_place_of, markup)).strip()
