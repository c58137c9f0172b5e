import json
from enum import StrEnum

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel

from tailrace import Agent, InvalidInput
from tailrace_cli.commands.arguments import input_for, read_text
from tailrace_cli.commands.terminal import one_line, plain, print_json
from tests.client.agents import Note, Stay


class Size(StrEnum):
    SMALL = "small"


class Thread(BaseModel):
    size: Size
    replies: list["Thread"] = []


class Counted(BaseModel):
    number: int


def spec(kind):
    return Agent("a", input=kind).spec


@given(st.text())
def test_a_text_agent_gets_the_text_even_if_it_is_json(text):
    assert input_for(spec(None), text) == text


@pytest.mark.parametrize(
    ("kind", "text", "value"),
    [
        (Note, "hello", {"text": "hello"}),
        (Note, "42", {"text": "42"}),
        (Note, "[draft] hello", {"text": "[draft] hello"}),
        (Note, ' {"text": "a", "urgent": true}', {"text": "a", "urgent": True}),
        (Thread, "small", {"size": "small"}),
        (list[int], "[1]", [1]),
    ],
)
def test_text_fills_the_one_required_string(kind, text, value):
    assert input_for(spec(kind), text) == value


@pytest.mark.parametrize(
    ("kind", "text", "expected"),
    [
        (Note, '{"text": "a"', r"\{text, urgent\?\}"),
        (Stay, "two nights", r"\{firstNight, nights\}"),
        (Counted, "seven", r"\{number\}"),
        (list[int], "[" * 100_000, "array"),
    ],
    ids=["broken", "two-fields", "not-a-string", "deep"],
)
def test_otherwise_the_error_says_what_json_is_expected(kind, text, expected):
    with pytest.raises(InvalidInput, match=expected):
        input_for(spec(kind), text)


@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "No such file"), (b"a\xff", "not UTF-8"), (b"x" * (2 << 20), "limit")],
    ids=["missing", "binary", "huge"],
)
def test_a_file_that_will_not_do_is_explained(tmp_path, content, cause):
    if content:
        (tmp_path / "input").write_bytes(content)
    with pytest.raises(InvalidInput, match=cause):
        read_text(f"@{tmp_path}/input")


@given(st.text(st.characters(categories=["Cc", "Cs", "Zl", "Zp", "Ll"])))
def test_no_text_can_drive_the_terminal(text):
    assert one_line(text).plain.isprintable()
    assert plain(text).plain.replace("\n", "").replace("\t", "").isprintable()


def test_nor_can_json(capsys):
    print_json({"text": "\x1b\x9b\x7f"})
    printed = capsys.readouterr().out
    assert json.loads(printed) == {"text": "\x1b\x9b\x7f"}
    assert printed.replace("\n", "").isprintable()
