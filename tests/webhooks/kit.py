"""Requests as GitHub, Slack, Plane and a Standard Webhooks sender make them."""

import hmac
import json
import time
import uuid
from datetime import UTC, datetime
from itertools import count
from urllib.parse import urlencode

from standardwebhooks.webhooks import Webhook

from tests.support.fake_trackers import SIGNING_SECRET
from tests.support.waiting import eventually

PROJECT, ITEM, ANN = (str(uuid.UUID(int=n)) for n in (1, 2, 3))
_ids = count(1000)


def _hex(secret, signed):
    return hmac.new(secret.encode(), signed, "sha256").hexdigest()


def _time(age):
    return datetime.fromtimestamp(time.time() - age, UTC)


def account(login="ann", kind="User"):
    return {"id": sum(login.encode()), "login": login, "type": kind}


def github_comment(text, by=None, *, age=0, association="NONE"):
    by, when = by or account(), f"{_time(age):%FT%TZ}"
    issue = {"id": 1, "number": 12, "title": "Leak", "body": "It drips.", "updated_at": when}
    comment = {"id": next(_ids), "user": by, "body": text, "updated_at": when}
    return {
        "action": "created",
        "issue": issue | {"user": account("stranger"), "labels": [{"name": "bug"}]},
        "comment": comment | {"author_association": association},
        "repository": {"full_name": "acme/shop"},
        "sender": by,
    }


def from_github(payload, secret=SIGNING_SECRET, event="issue_comment", *, form=False):
    body = (urlencode({"payload": json.dumps(payload)}) if form else json.dumps(payload)).encode()
    return body, {
        "x-github-event": event,
        "x-github-delivery": str(uuid.uuid4()),
        "x-hub-signature-256": f"sha256={_hex(secret, body)}",
    }


def slack_message(text, user="UANN", kind="app_mention", **more):
    event = {
        "type": kind,
        "user": user,
        "text": text,
        "channel": "C1",
        "ts": f"{next(_ids)}.000200",
    }
    return {
        "token": "verification-token",
        "type": "event_callback",
        "team_id": "T1",
        "api_app_id": "A1",
        "event_id": f"Ev{next(_ids)}",
        "event": event | more,
        "authorizations": [{"team_id": "T1", "user_id": "UBOT", "is_bot": True}],
    }


def slack_click(message, action, user, value=None):
    """On a message that was posted."""
    controls = message["blocks"][-1]
    [element] = [
        each
        for each in controls.get("elements") or [controls["element"]]
        if each["action_id"] == action
    ]
    clicked = {"action_id": action, "block_id": controls["block_id"], "type": element["type"]}
    clicked |= {"value": value or element.get("value"), "action_ts": f"{next(_ids)}.1"}
    container = {"type": "message", "channel_id": message["channel"], "message_ts": "77.000100"}
    if "thread_ts" in message:
        container["thread_ts"] = message["thread_ts"]
    return {"type": "block_actions", "user": {"id": user}, "container": container} | {
        "actions": [clicked]
    }


def from_slack(payload, secret=SIGNING_SECRET, *, age=0):
    body, sent = json.dumps(payload), str(int(time.time() - age))
    body = (urlencode({"payload": body}) if payload["type"] == "block_actions" else body).encode()
    signature = _hex(secret, f"v0:{sent}:".encode() + body)
    return body, {"x-slack-request-timestamp": sent, "x-slack-signature": f"v0={signature}"}


def plane_comment(markup, actor=ANN, *, age=0, **more):
    data = {"id": str(uuid.uuid4()), "comment_html": markup, "project": PROJECT, "issue": ITEM}
    return {
        "event": "issue_comment",
        "action": "created",
        "webhook_id": str(uuid.UUID(int=8)),
        "workspace_id": str(uuid.UUID(int=9)),
        "data": data | {"updated_at": _time(age).isoformat(), "external_source": None} | more,
        "activity": {"field": None, "actor": {"id": actor, "display_name": "ann"}},
    }


def from_plane(payload, secret=SIGNING_SECRET):
    body = json.dumps(payload).encode()
    return body, {
        "x-plane-event": payload["event"],
        "x-plane-delivery": str(uuid.uuid4()),
        "x-plane-signature": _hex(secret, body),
    }


def ticket(text):
    return {"type": "ticket.created", "data": {"id": next(_ids), "by": "ann", "text": text}}


def from_standard(payload, secret=SIGNING_SECRET, *, age=0):
    body, sent, message = json.dumps(payload).encode(), _time(age), f"msg_{payload['data']['id']}"
    return body, {
        "webhook-id": message,
        "webhook-timestamp": str(int(sent.timestamp())),
        "webhook-signature": Webhook(secret).sign(message, sent, body),
    }


def sender_tables(url, **rule):
    """One of each kind, by which Ann may start `echo`."""

    def table(kind, on, allow, **more):
        rules = [{"on": on, "allow": [allow], "agent": "echo", **rule}]
        if kind != "standard":
            more |= {"token": "api", "api_url": f"{url}/{kind}"}
        return {"kind": kind, "tenant": "acme", "secrets": ["hook"], "rules": rules, **more}

    pointers = {"actor_at": "/data/by", "text_at": "/data/text"}
    return {
        "github": table("github", ["issue_comment.created"], "Ann"),
        "slack": table("slack", ["app_mention", "message.*"], "UANN"),
        "plane": table("plane", ["issue_comment.created"], ANN, workspace="acme"),
        "standard": table("standard", ["ticket.*"], "ann", **pointers),
    }


async def send(stack, sender, request):
    body, headers = request
    return await stack.http("POST", f"/webhooks/{sender}", body, who=None, headers=headers)


async def posted(trackers, number):
    await eventually(lambda: len(trackers.posts) >= number)
    assert len(trackers.posts) == number, trackers.posts
    return [body for _, body in trackers.posts]
