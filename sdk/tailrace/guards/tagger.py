"""Finding people and places with a model that labels each word."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import re2  # type: ignore[import-untyped]
import torch
from transformers import AutoModelForTokenClassification, AutoTokenizer

from tailrace.errors import ConfigError
from tailrace.guards.redaction import EDGE, Finding, decoded

_KINDS = {"PER": "person", "LOC": "place"}

_WINDOW = 192
"""Tokens read at once. The model takes 512, but was trained on sentences."""
_OVERLAP = 16
"""Words that two windows share, so that a name on their border is whole in one of them."""
_MOST_PIECES = 8
"""Of one word. More is a hash or an encoding, and tells the model nothing."""
_LEAST_CONFIDENCE = 0.8
"""In one word of a name, at least."""
_JOINTS = (b" ", b"-", b"'", "\u2019".encode())

_words = re2.compile(rb"[\pL\pN\pM]+|[^\s\pZ\pC]|\x00").finditer


class _Word(NamedTuple):
    start: int
    end: int
    text: str
    tokens: Sequence[int]


class Tagger:
    def __init__(self, model: str) -> None:
        try:
            self._model = AutoModelForTokenClassification.from_pretrained(
                model, use_safetensors=True, trust_remote_code=False
            )
            self._tokenizer = AutoTokenizer.from_pretrained(model, trust_remote_code=False)
            labels = self._model.config.id2label
            self._labels: list[str] = [labels[number] for number in sorted(labels)]
            if "B-PER" not in self._labels:
                raise ValueError("it has no label B-PER")
        except Exception as error:
            raise ConfigError(
                f"guards.ner_model: {model} cannot be loaded ({type(error).__name__}: {error}). "
                "Name a BERT model for token classification that has safetensors weights."
            ) from error

    def windows(self, text: bytes) -> Iterator[list[Finding]]:
        window: list[_Word] = []
        tokens = 0
        for found in _words(text):
            word = decoded(found[0].replace(EDGE, b'"'))
            window.append(_Word(found.start(), found.end(), word, self._tokens(word)))
            tokens += len(window[-1].tokens)
            if tokens > _WINDOW:
                yield self._findings(text, window)
                window = window[-_OVERLAP:]
                tokens = sum(len(word.tokens) for word in window)
        if window:
            yield self._findings(text, window)

    def _tokens(self, word: str) -> Sequence[int]:
        tokens: list[int] = self._tokenizer.encode(word[:100], add_special_tokens=False)
        return tokens[:_MOST_PIECES] or [self._tokenizer.unk_token_id]

    def _findings(self, text: bytes, words: list[_Word]) -> list[Finding]:
        names: list[tuple[int, int, str, float]] = []
        for word, label, confidence in self._labelled(self._recased(words)):
            if kind := _KINDS.get(label[2:]):
                start = word.start
                if names and names[-1][2] == kind and _goes_on(text, names[-1][1], start):
                    start, _, _, so_far = names.pop()
                    confidence = max(confidence, so_far)
                names.append((start, word.end, kind, confidence))
        return [(start, end, kind) for start, end, kind, sure in names if sure >= _LEAST_CONFIDENCE]

    def _labelled(self, words: list[_Word]) -> Iterator[tuple[_Word, str, float]]:
        tokens = [token for word in words for token in word.tokens]
        framed = [self._tokenizer.cls_token_id, *tokens, self._tokenizer.sep_token_id]
        with torch.inference_mode():
            probabilities = self._model(torch.tensor([framed])).logits[0].softmax(-1).numpy()
        at = 1
        for word in words:
            if word.text[0].isalpha():  # A word's label is its first piece's, as in training.
                label = self._labels[probabilities[at].argmax()]
                alike = [each[2:] == label[2:] for each in self._labels]
                yield word, label, float(probabilities[at][alike].sum())
            at += len(word.tokens)

    def _recased(self, words: list[_Word]) -> list[_Word]:
        """A cased model finds no names in text without capitals, so rare words are given one."""
        if not all(word.text == word.text.lower() for word in words):
            return words
        return [
            word._replace(tokens=self._tokens(word.text.capitalize()))
            if len(word.tokens) > 1
            else word
            for word in words
        ]


def _goes_on(text: bytes, end: int, start: int) -> bool:
    """Whether the word at `start` belongs to the name that ends at `end`: "J. R. O'Neil-Smith"."""
    between = text[end:start]
    after_an_initial = between in (b".", b". ") and not text[max(0, end - 2) : end - 1].isalpha()
    return between in _JOINTS or after_an_initial
