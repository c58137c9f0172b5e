"""A pretend model, for running both agents with no key."""

from agents import Announcement, Draft, Review

from tailrace.models.scripted import Turn, call
from tailrace.ports import ModelRequest
from tailrace_schemas.conversation import ToolResult, UserMessage

_MOST_WORDS = 25


def pretend(request: ModelRequest) -> Turn:
    first = request.messages[0]
    assert isinstance(first, UserMessage)
    if not request.tools:
        return _review(Draft.model_validate_json(first.text).text)
    reviews = [each for each in request.messages if isinstance(each, ToolResult)]
    if not reviews:
        return call("reviewer", text=f"We are thrilled to announce: {first.text}!")
    plain = " ".join(first.text.replace("!", "").split()[:_MOST_WORDS]).rstrip(".") + "."
    if Review.model_validate_json(reviews[-1].content).approved:
        return Announcement(text=plain, drafts=len(reviews))
    return call("reviewer", text=plain)


def _review(text: str) -> Review:
    faults = {
        "Drop the exclamation mark.": "!" in text,
        f"Cut it to {_MOST_WORDS} words.": len(text.split()) > _MOST_WORDS,
    }
    notes = [note for note, applies in faults.items() if applies]
    return Review(approved=not notes, notes=notes)
