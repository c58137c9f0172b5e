"""A fact as a model states it, to the `remember` tool or in an extraction."""

from datetime import UTC, date, datetime, time
from typing import Annotated, Any

from pydantic import BaseModel, Field, StringConstraints, create_model

from tailrace.memory.profile import ProfileType
from tailrace.shapes import Shape
from tailrace_schemas.remembering import Fact

Sentence = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=2000)]
Label = Annotated[str, Field(max_length=256)]
Ids = Annotated[list[Label], Field(max_length=100)]


class Stated(BaseModel):
    text: Sentence
    subject: Label | None = None
    predicate: Label | None = None
    object: Label | None = None
    many: bool = False
    since: date | None = None
    replaces: Ids = []

    def as_fact(self, now: datetime) -> Fact:
        """Models fill in what they should leave out, so a useless part is dropped, not refused."""
        parts = [_tidy(part) for part in (self.subject, self.predicate, self.object)]
        subject, predicate, value = parts if all(parts) else (None, None, None)
        since = None
        # Midnight today would put it before what it contradicts, if that was said this morning.
        if self.since is not None and self.since != now.date() and 1000 < self.since.year < 9000:
            since = datetime.combine(self.since, time(), UTC)
        replaces = tuple(filter(None, map(_tidy, self.replaces)))
        return Fact(self.text, subject, predicate, value, self.many, since or now, None, replaces)


def _tidy(label: str | None) -> str:
    return " ".join("".join(c if c.isprintable() else " " for c in label or "").split())


def learnt_shape(profile: ProfileType[Any] | None) -> Shape[Any]:
    """The answer of an extraction."""
    fields: dict[str, Any] = {"facts": (list[Stated], Field(max_length=30))}
    if profile is not None:
        fields["profile"] = (profile.change | None, None)
    return Shape(create_model("Learnt", **fields), "What is learnt from a run")
