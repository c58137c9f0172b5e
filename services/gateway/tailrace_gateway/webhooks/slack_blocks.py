"""Slack messages. Others' words go in rich text's `text` elements, which take no markup."""

from typing import Any

from tailrace_gateway.webhooks.sender import Note, as_text, clipped
from tailrace_schemas.approvals import Approval

type Json = dict[str, Any]

# Slack refuses a message whose blocks hold more than about 13,000 characters in all.
_LONGEST_TEXT = 8000
_LONGEST_REASON = 1000
_LONGEST_BUTTON = 75
_MOST_BUTTONS = 25


def for_note(note: Note) -> Json:
    return _message(note.safe_label, [_words(clipped(note.text, _LONGEST_TEXT))])


def for_approval(approval: Approval) -> Json:
    """With the means to decide it, while it is pending."""
    label = Note(" · ".join((approval.agent, approval.id, *approval.notices[-1:])), "").safe_label
    if approval.kind == "question":
        question, options = approval.arguments.get("question"), approval.arguments.get("options")
        options = [as_text(each) for each in options] if isinstance(options, list) else []
        asked = "\n• ".join((as_text(question), *options))
        shown, controls = [_words(clipped(asked, _LONGEST_TEXT))], _answering(options)
    else:
        shown, controls = _call(approval)
    if approval.status != "pending":
        return _message(label, [*shown, _words(outcome_of(approval))])
    return _message(label, [*shown, controls | {"block_id": approval.id}])


def outcome_of(approval: Approval) -> str:
    by = f" by {approval.decided_by}" if approval.decided_by else ""
    return f"{approval.status.capitalize()}{by}."


def _call(approval: Approval) -> tuple[list[Json], Json]:
    intro = [f"May I call {approval.tool}?", approval.why]
    if approval.untrusted_source:
        intro.append(f"The model has read untrusted text: {approval.untrusted_source}.")
    shown = [_words("\n".join(clipped(line, _LONGEST_REASON) for line in intro if line))]
    buttons = [_button("Deny", "deny") | {"style": "danger"}]
    # Nobody may approve what they cannot see, so nothing is cut and no character is invisible.
    arguments = as_text(approval.arguments)[: _LONGEST_TEXT + 1]
    arguments = "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in arguments)
    if len(arguments) <= _LONGEST_TEXT:
        shown.append(_words(arguments, "rich_text_preformatted"))
        buttons.insert(0, _button("Approve", "approve") | {"style": "primary"})
    else:
        shown.append(_words("The arguments are too long to show, or to approve, here."))
    return shown, {"type": "actions", "elements": buttons}


def _answering(options: list[str]) -> Json:
    fit = all(0 < len(option) <= _LONGEST_BUTTON for option in options)
    if fit and 0 < len(options) <= _MOST_BUTTONS:
        buttons = [_button(each, f"answer-{n}") | {"value": each} for n, each in enumerate(options)]
        return {"type": "actions", "elements": buttons}
    field = {"type": "plain_text_input", "action_id": "answer"}
    return {"type": "input", "dispatch_action": True, "label": _plain("Answer"), "element": field}


def _message(label: str, blocks: list[Json]) -> Json:
    return {"text": label, "blocks": [{"type": "context", "elements": [_plain(label)]}, *blocks]}


def _words(text: str, kind: str = "rich_text_section") -> Json:
    part = {"type": kind, "elements": [{"type": "text", "text": text}]}
    return {"type": "rich_text", "elements": [part]}


def _button(text: str, action: str) -> Json:
    return {"type": "button", "text": _plain(text), "action_id": action}


def _plain(text: str) -> Json:
    return {"type": "plain_text", "text": text, "emoji": False}
