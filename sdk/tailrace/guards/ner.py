"""People and places, found by a model. It needs the `ner` extra."""

from collections.abc import Iterator
from functools import cache
from typing import Protocol

from tailrace.errors import ConfigError
from tailrace.guards.redaction import Finding

RECOMMENDED_MODEL = "dslim/bert-base-NER"


class NameFinder(Protocol):
    def windows(self, text: bytes) -> Iterator[list[Finding]]:
        """The findings of one stretch of the text after another."""


@cache
def name_finder(model: str | None) -> NameFinder | None:
    """`model` is a name on the Hugging Face Hub, or a folder."""
    if model is None:
        return None
    try:
        from tailrace.guards.tagger import Tagger
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"Finding names needs {error.name}. Install it with: pip install 'tailrace[ner]'"
        ) from None
    return Tagger(model)
