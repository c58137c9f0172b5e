"""Slack: its signature, its message events and button clicks, and posts."""

import re
from typing import Annotated, Any
from urllib.parse import urlencode
from xml.sax.saxutils import unescape

import msgspec
from msgspec import Meta, Struct

from tailrace.recorder import SYSTEM_CLOCK
from tailrace_gateway.deliveries import Outgoing, SecretHeader
from tailrace_gateway.webhooks import slack_blocks
from tailrace_gateway.webhooks.sender import (
    Click,
    Handshake,
    Happening,
    Headers,
    Note,
    Poster,
    Reading,
    Thread,
    Unhandled,
    lately,
    payload_in,
    require_hmac,
    shaped,
    wrongly_signed,
)
from tailrace_schemas.approvals import Approval, Decision, run_of

_API = "https://slack.com/api"
_TOLERANCE_SECONDS = 300
_TIMESTAMP = re.compile(r"[0-9]{1,12}")
_NEW_MESSAGES = None, "thread_broadcast", "file_share", "bot_message"
_SUBSCRIPTIONS = {"channel": "channels", "group": "groups"}

type _Id = Annotated[str, Meta(pattern=r"\A[A-Z0-9]{1,64}\Z")]
type _Ts = Annotated[str, Meta(pattern=r"\A[0-9]{1,16}\.[0-9]{1,16}\Z")]


class _Kind(Struct):
    type: str
    subtype: str | None = None


class _Envelope(_Kind):
    challenge: str = ""
    event: _Kind | None = None


class _Message(Struct):
    type: str
    channel: _Id
    ts: _Ts
    text: str = ""
    user: _Id | None = None
    thread_ts: _Ts | None = None
    channel_type: str = "channel"
    bot_id: _Id | None = None
    app_id: str | None = None


class _Authorization(Struct):
    user_id: str
    is_bot: bool = False


class _Callback(Struct):
    api_app_id: str
    event: _Message
    authorizations: tuple[_Authorization, ...] = ()


class _User(Struct):
    id: _Id


class _Container(Struct):
    channel_id: _Id | None = None
    message_ts: _Ts | None = None
    thread_ts: _Ts | None = None


class _Action(Struct):
    action_id: str
    block_id: str
    action_ts: str
    value: str | None = None


class _Interaction(Struct):
    user: _User
    container: _Container
    actions: Annotated[list[_Action], Meta(min_length=1)]


class Slack(Poster):
    def read(self, headers: Headers, body: bytes, secret: str) -> Reading:
        sent = headers.get("x-slack-request-timestamp", "")
        now = SYSTEM_CLOCK.now().timestamp()
        if not _TIMESTAMP.fullmatch(sent) or abs(now - int(sent)) > _TOLERANCE_SECONDS:
            raise wrongly_signed()
        require_hmac(headers.get("x-slack-signature"), "v0=", secret, f"v0:{sent}:".encode() + body)
        payload = payload_in(body)
        envelope = shaped(payload, _Envelope)
        if envelope.type == "url_verification":
            return Handshake({"challenge": envelope.challenge})
        if envelope.type == "block_actions":
            return _click(shaped(payload, _Interaction))
        event = envelope.event or envelope
        if event.type not in ("app_mention", "message") or event.subtype not in _NEW_MESSAGES:
            return Unhandled(".".join(filter(None, (event.type, event.subtype))))
        return _happening(shaped(payload, _Callback), payload)

    def post(self, thread: Thread, note: Note, id: str) -> Outgoing:
        return self._post(thread, slack_blocks.for_note(note), id)

    def post_approval(self, thread: Thread, approval: Approval, id: str) -> Outgoing:
        if approval.status != "pending":
            closing = f"{approval.tool}: {slack_blocks.outcome_of(approval)}"
            return self.post(thread, Note(f"{approval.agent} · {approval.id}", closing), id)
        return self._post(thread, slack_blocks.for_approval(approval), id)

    def without_buttons(self, click: Click, closed: Approval) -> Outgoing:
        where = {"channel": click.message["channel"], "ts": click.message["ts"]}
        return self._call("chat.update", where | slack_blocks.for_approval(closed))

    def whisper(self, click: Click, note: Note) -> Outgoing:
        where = {key: value for key, value in click.message.items() if key != "ts"}
        return self._call(
            "chat.postEphemeral", where | {"user": click.actor} | slack_blocks.for_note(note)
        )

    def _post(self, thread: Thread, message: dict[str, Any], id: str) -> Outgoing:
        message["blocks"][0]["block_id"] = id
        # To unfurl a link is to fetch it.
        message |= {"mrkdwn": False, "unfurl_links": False, "unfurl_media": False}
        wanted = {
            "channel": thread["channel"],
            "oldest": f"{lately().timestamp():.6f}",
            "limit": 200,
        }
        listing = f"conversations.history?{urlencode(wanted)}"
        if "thread_ts" in thread:
            listing = f"conversations.replies?{urlencode(wanted | {'ts': thread['thread_ts']})}"
        return self._call("chat.postMessage", thread | message, self.api(_API, f"/{listing}"))

    def _call(
        self, method: str, arguments: dict[str, Any], listed_at: str | None = None
    ) -> Outgoing:
        return Outgoing(
            self.api(_API, f"/{method}"),
            msgspec.json.encode(arguments),
            {"Content-Type": "application/json; charset=utf-8"},
            secret_header=SecretHeader("Authorization", self.token, "Bearer "),
            receiver="slack",
            listed_at=listed_at,
        )


def _happening(callback: _Callback, payload: Any) -> Happening:
    message = callback.event
    ours = [each.user_id for each in callback.authorizations if each.is_bot]
    text = message.text
    for bot in ours:
        text = text.replace(f"<@{bot}>", "")
    where = _SUBSCRIPTIONS.get(message.channel_type, message.channel_type)
    return Happening(
        # Not the event's id: one message can come both as a mention and as a message.
        id=f"{message.channel}/{message.ts}",
        event=f"message.{where}" if message.type == "message" else message.type,
        actor=message.user or message.bot_id,
        names=tuple(filter(None, (message.user, message.bot_id))),
        text=unescape(text).strip(),
        said=unescape(message.text),
        payload={key: value for key, value in payload.items() if key != "token"},
        place=message.channel,
        thread={"channel": message.channel, "thread_ts": message.thread_ts or message.ts},
        is_bot=message.bot_id is not None,
        is_own=message.app_id == callback.api_app_id or message.user in ours,
    )


def _click(interaction: _Interaction) -> Click | Unhandled:
    action, container, actor = interaction.actions[0], interaction.container, interaction.user.id
    if not (run_of(action.block_id) and container.channel_id and container.message_ts):
        return Unhandled("block_actions")
    match action.action_id.partition("-")[0]:
        case "approve":
            decision = Decision("approve")
        case "deny":
            decision = Decision("deny")
        case "answer":
            decision = Decision("answer", answer=action.value)
        case _:
            return Unhandled("block_actions")
    message = {"channel": container.channel_id, "ts": container.message_ts}
    if container.thread_ts:
        message["thread_ts"] = container.thread_ts
    return Click(f"{actor}/{action.action_ts}", actor, action.block_id, decision, message)
