"""GitHub: its signature, its events about issues and pull requests, and comments."""

import textwrap
from datetime import datetime
from hashlib import sha256
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from tailrace_gateway.deliveries import Outgoing, SecretHeader
from tailrace_gateway.webhooks.sender import (
    Handshake,
    Happening,
    Headers,
    Note,
    Poster,
    Reading,
    Thread,
    Unhandled,
    clipped,
    joined,
    lately,
    payload_in,
    require_hmac,
    shaped,
)

_MARK = "<!-- tailrace "
"""Begins each reply, which is so known as ours whichever account has posted it."""
_LONGEST_COMMENT = 65_536
_LONGEST_TEXT = 12_000
"""Even if it is all line breaks, it fits once it is indented."""
_WIDTH = 100
_HEADERS = {"Accept": "application/vnd.github+json", "X-GitHub-Api-Version": "2022-11-28"}

# The header that names the event is not signed, so the payload must have that event's parts.
_PARTS = {
    "issues": {"issue"},
    "issue_comment": {"issue", "comment"},
    "pull_request": {"pull_request"},
    "pull_request_review": {"pull_request", "review"},
    "pull_request_review_comment": {"pull_request", "comment"},
}
_ANY_PART = set[str]().union(*_PARTS.values())
_WRITING = "opened", "created", "submitted", "edited"

type _Time = Annotated[datetime, Meta(tz=True)]


class _Account(Struct):
    id: int
    login: str
    type: str = "User"


class _Label(Struct):
    name: str


class _Writing(Struct, kw_only=True):
    id: int
    user: _Account | None = None
    body: str | None = None
    author_association: str = "NONE"
    updated_at: _Time | None = None
    submitted_at: _Time | None = None


class _Issue(_Writing, kw_only=True):
    number: int
    title: str
    updated_at: _Time
    labels: tuple[_Label, ...] = ()


class _Comment(_Writing, kw_only=True):
    in_reply_to_id: int | None = None
    path: str | None = None
    diff_hunk: str | None = None


class _Repository(Struct):
    full_name: Annotated[str, Meta(pattern=r"\A[A-Za-z0-9_-]+/(?!\.\.?\Z)[A-Za-z0-9_.-]+\Z")]


class _Payload(Struct):
    action: Annotated[str, Meta(pattern=r"\A[a-z_]{1,64}\Z")]
    sender: _Account
    repository: _Repository
    issue: _Issue | None = None
    pull_request: _Issue | None = None
    comment: _Comment | None = None
    review: _Comment | None = None
    label: _Label | None = None


class GitHub(Poster):
    def read(self, headers: Headers, body: bytes, secret: str) -> Reading:
        require_hmac(headers.get("x-hub-signature-256"), "sha256=", secret, body)
        kind = headers.get("x-github-event", "")
        if kind == "ping":
            return Handshake()
        if kind not in _PARTS:
            return Unhandled(kind)
        payload = payload_in(body)
        given = shaped(payload, _Payload)
        issue, comment = given.issue or given.pull_request, given.comment or given.review
        if issue is None or {part for part in _ANY_PART if getattr(given, part)} != _PARTS[kind]:
            return Unhandled(kind)

        actor, latest = given.sender, comment or issue
        names = [actor.login, f"id:{actor.id}"]
        # The association is the author's, who is not always the one who labels or edits.
        if is_author := latest.user is not None and latest.user.id == actor.id:
            names.append(f"association:{latest.author_association}")
        thread = {"repository": given.repository.full_name, "number": str(issue.number)}
        if given.pull_request and given.comment:
            thread["comment"] = str(given.comment.in_reply_to_id or given.comment.id)
        text = joined(issue.title, issue.body)
        said = (comment.body or "") if comment else text
        return Happening(
            id=sha256(body).hexdigest(),  # Nor is X-GitHub-Delivery signed.
            event=f"{kind}.{given.action}",
            actor=str(actor.id),
            names=tuple(names),
            text=joined(text, comment.path, comment.diff_hunk, said) if comment else text,
            said=said if is_author and given.action in _WRITING else "",
            payload=payload,
            place=given.repository.full_name,
            thread=thread,
            labels=tuple(each.name for each in ([given.label] if given.label else issue.labels)),
            is_bot=actor.type == "Bot",
            is_own=(latest.body or "").startswith(_MARK),
            time=max(filter(None, (issue.updated_at, latest.updated_at, latest.submitted_at))),
        )

    def post(self, thread: Thread, note: Note, id: str) -> Outgoing:
        below = listed = f"issues/{thread['number']}/comments"
        if "comment" in thread:
            listed = f"pulls/{thread['number']}/comments"
            below = f"{listed}/{thread['comment']}/replies"
        text = _as_code(clipped(note.text, _LONGEST_TEXT))
        comment = f"{_MARK}{id} -->\n`{note.safe_label}`\n\n{text}"
        assert len(comment) <= _LONGEST_COMMENT
        repository = self.api("https://api.github.com", f"/repos/{thread['repository']}")
        return Outgoing(
            f"{repository}/{below}",
            msgspec.json.encode({"body": comment}),
            _HEADERS,
            secret_header=SecretHeader("Authorization", self.token, "Bearer "),
            receiver="github",
            listed_at=f"{repository}/{listed}?per_page=100&since={lately():%FT%TZ}",
        )


def _as_code(text: str) -> str:
    """An indented block mentions nobody and loads no image, and no text can close it."""
    lines = (
        wrapped
        for line in text.splitlines()
        # GitHub does not wrap code, and a paragraph is one line.
        for wrapped in (_WRAPPER.wrap(line) if len(line) > _WIDTH else [line])
    )
    return "\n".join(f"    {line}" for line in lines)


_WRAPPER = textwrap.TextWrapper(
    _WIDTH, expand_tabs=False, break_long_words=False, break_on_hyphens=False
)
