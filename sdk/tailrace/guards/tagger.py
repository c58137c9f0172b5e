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
            window.append(_Word(*found.span(), word, self._tokens(word)))
            tokens += len(window[-1].tokens)
            if tokens > _WINDOW:
                yield self._findings(window)
                window = window[-_OVERLAP:]
                tokens = sum(len(word.tokens) for word in window)
        if window:
            yield self._findings(window)

    def _tokens(self, word: str) -> Sequence[int]:
        return self._encode(word[:100]).ids[:_MOST_PIECES] or [self._ids["[UNK]"]]

    def _findings(self, words: list[_Word]) -> list[Finding]:
        findings: list[Finding] = []
        last = -1
        for index, label in enumerate(self._labelled(self._recased(words))):
            if kind := _KINDS.get(label[2:]):
                start, end = words[index][:2]
                between = words[last + 1 : index]
                if findings and findings[-1][2] == kind and _joins(label, between, words[last]):
                    start = findings.pop()[0]
                findings.append((start, end, kind))
                last = index
        return findings

    def _labelled(self, words: list[_Word]) -> Iterator[str]:
        tokens = [token for word in words for token in word.tokens]
        probabilities = self._bert.probabilities([self._ids["[CLS]"], *tokens, self._ids["[SEP]"]])
        at = 1
        for word in words:
            # A word's label is its first piece's, as in training.
            yield self._labels[probabilities[at].argmax()] if word.text[0].isalpha() else "O"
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


def _joins(label: str, between: list[_Word], last: _Word) -> bool:
    """Whether a word goes on with the name before it, as in "J. R. O'Neil-Smith"."""
    if not between:
        return label.startswith("I-") or label == "B-PER"
    mark = between[0]
    inside_a_word = mark.text in "-'\u2019" and mark.start == last.end
    return len(between) == 1 and (inside_a_word or (mark.text == "." and len(last.text) == 1))
