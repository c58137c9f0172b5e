"""Finding people and places with a BERT model that labels each word."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import re2  # type: ignore[import-untyped]
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

from tailrace.errors import ConfigError
from tailrace.guards.bert import Bert
from tailrace.guards.redaction import EDGE, Finding, decoded

_FILES = ["config.json", "tokenizer_config.json", "vocab.txt", "model.safetensors"]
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
            folder = Path(model)
            if not folder.is_dir():
                folder = Path(snapshot_download(model, allow_patterns=_FILES))
            config, about_tokens, vocabulary = (
                (folder / name).read_text(encoding="utf-8") for name in _FILES[:3]
            )
            self._load(json.loads(config), folder)
            self._load_tokenizer(vocabulary, json.loads(about_tokens).get("do_lower_case", True))
        except Exception as error:
            raise ConfigError(
                f"guards.ner_model: {model} cannot be loaded ({type(error).__name__}: {error}). "
                f"Name a BERT model for token classification that has {', '.join(_FILES)}."
            ) from error

    def _load(self, config: dict[str, Any], folder: Path) -> None:
        self._labels = [config["id2label"][str(n)] for n in range(len(config["id2label"]))]
        if config["model_type"] != "bert" or "B-PER" not in self._labels:
            raise ValueError("it is not BERT, or has no label B-PER")
        self._bert = Bert(config, load_file(folder / _FILES[3]))

    def _load_tokenizer(self, vocabulary: str, lower_case: bool) -> None:
        self._ids = {piece: number for number, piece in enumerate(vocabulary.split("\n")) if piece}
        tokenizer = Tokenizer(models.WordPiece(self._ids))
        tokenizer.normalizer = normalizers.BertNormalizer(lowercase=lower_case)
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        self._encode = tokenizer.compile().encode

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
        return self._encode(word[:100]).ids[:_MOST_PIECES] or [self._ids["[UNK]"]]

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
        probabilities = self._bert.probabilities([self._ids["[CLS]"], *tokens, self._ids["[SEP]"]])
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
            if word.text not in self._ids
            else word
            for word in words
        ]


def _goes_on(text: bytes, end: int, start: int) -> bool:
    """Whether the word at `start` belongs to the name that ends at `end`: "J. R. O'Neil-Smith"."""
    between = text[end:start]
    after_an_initial = between in (b".", b". ") and not text[max(0, end - 2) : end - 1].isalpha()
    return between in _JOINTS or after_an_initial
