"""Datasets as people save them give the same cases, or a message that names the cause."""

import csv
import json
from contextlib import suppress
from datetime import date
from decimal import Decimal
from typing import Literal

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from pydantic import BaseModel

from tailrace import Agent, InvalidInput
from tailrace.evals import Call, Case, Label, add_case, load_cases, load_labels
from tailrace.evals.fitting import fitted


class Ticket(BaseModel):
    message: str
    nights: int = 1


class Answer(BaseModel):
    country: Literal["no", "se"]
    total: Decimal
    day: date


AGENT = Agent("a", input=Ticket, output=Answer)
FIELDS = {
    "id": "007",
    "input": {"message": "Café; so", "nights": 2},
    "expected": {"country": "no", "total": 1.5, "day": "2027-02-01"},
}
WANTED = Case(**FIELDS, tools=[Call("find"), Call("pay")])
JSON = json.dumps(FIELDS | {"tools": ["find", "pay"]})
HEAD = "id,input.message,input.nights,expected.country,expected.total,expected.day,tools"
ROW = '007,"Café; so",2,no,1.5,2027-02-01,find pay'
YAML = """\
id: 007
input: {message: Café; so, nights: 2}
expected: {country: no, total: 1.50, day: 2027-02-01}
tools: [find, pay]
"""


def read(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return fitted(load_cases(folder / name), AGENT, ["find", "pay"])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", f"{HEAD}\n{ROW}"),
        ("a.CSV", f"\ufeff{HEAD.upper()}\r\n\r\n{ROW}\r\n,,,\r\n"),
        ("a.csv", f"sep=;\nGolden cases\n\n{HEAD}\n{ROW}\n{HEAD}\n".replace(",", ";")),
        ("a.csv", f",{HEAD},\n0,{ROW},\n".replace(",", ", ")),
        ("a.tsv", f"{HEAD}\r{ROW}\r".replace(",", "\t")),
        ("a.jsonl", f"\ufeff\r\n{JSON}\r\n\r\n"),
        ("a.json", json.dumps([json.loads(JSON)], indent=2)),
        ("a.yaml", f"---\n{YAML}---\n"),
        ("a.yml", "# Cases\n- " + YAML.replace("\n", "\n  ")),
    ],
)
def test_the_same_case(name, content, tmp_path):
    assert read(tmp_path, name, content) == [WANTED]


def test_a_baseline_survives_an_editor_that_decomposes_accents():
    assert Case("Café a").name == Case("Cafe\u0301\xa0a").name != Case("Cafe a").name


BOMB = "input: x\nl0: &l0 [x, x]\n" + "".join(
    f"l{n}: &l{n} [*l{n - 1}, *l{n - 1}]\n" for n in range(1, 60)
)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", f"{HEAD}\n{ROW}".encode("cp1252"), "not utf-8 text"),
        ("a.csv", f"{HEAD}\n{ROW}".encode("utf-16"), "not utf-8 text"),
        ("a.csv", f"{HEAD}\n\n{ROW},more", "line 3: cell 8 has no heading"),
        ("a.csv", f'{HEAD}\n{ROW}\n8,"open', "line 3: it is not CSV"),
        ("a.csv", f"{HEAD}\n{ROW}".replace("1.5", '"1,5"'), 'total is "1,5", but must be a num'),
        ("a.csv", f"{HEAD}\n{ROW}".replace("1.5", "#DIV/0!"), "must be a number"),
        ("a.csv", f"{HEAD}\n{ROW}".replace("2027-02-01", "1/2/2027"), "must be a date"),
        ("a.csv", f"{HEAD}\n{ROW}".replace(".total", ".totl"), "no field 'totl'"),
        ("a.csv", f"{HEAD}\n{ROW}".replace(".nights", ".night"), "no field 'night'"),
        ("a.csv", f"{HEAD}\n{ROW}\n{ROW}", "'007' is there twice"),
        ("a.csv", "input,input\na,b", "'input' is given twice"),
        ("a.csv", "question,answer\na,b", "no header with a column `input`"),
        ("a.csv", "input,Expected Output\na,b", "Name it 'expected'"),
        ("a.csv", "input\nhello", "must be an object, with fields among message"),
        ("a.csv", HEAD, "holds no cases"),
        ("a.jsonl", f"{JSON}\n{JSON[:-1]}", "line 2: it is not JSON"),
        ("a.jsonl", '{"input": 1, "input": 2}', "'input' is given twice"),
        ("a.jsonl", '{"input": "x", "expcted": 2}', "Name it 'expected'"),
        ("a.jsonl", '{"input": "\\ud800"}', "line 1: "),
        pytest.param("a.jsonl", '{"input": ' + "[" * 100_000, "nested too deeply", id="deep"),
        ("a.yaml", f"{YAML}id: 8", "'id' is given twice"),
        ("a.yaml", f"{YAML}forbidden: [pai]", "no tool 'pai'"),
        ("a.yaml", f"{YAML}schema: {{type: objekt}}", "schema is not valid"),
        ("a.yaml", "input: !!int x", "line 1: "),
        ("a.yaml", "input: &a [*a]", "nested too deeply"),
        pytest.param("a.yaml", BOMB, "aliases expand", id="aliases"),
        ("a.xlsx", "", "name ends in"),
    ],
)
def test_the_cause_is_named(name, content, cause, tmp_path):
    with pytest.raises(InvalidInput) as refusal:
        read(tmp_path, name, content)
    assert cause in refusal.value.message


def test_labels_in_another_encoding_with_a_column_of_notes(tmp_path):
    (tmp_path / "l.csv").write_text("input;output;label;notes\nq;Café;Yes;fine", "utf-16")
    wanted = Label("q", "Café", True, metadata={"notes": "fine"})
    assert load_labels(tmp_path / "l.csv", encoding="utf-16") == [wanted]


@pytest.mark.parametrize("before", [YAML, "[{input: x}]", "  - input: x\n", "- input: x"])
def test_a_case_is_added_to_yaml_of_any_layout(before, tmp_path):
    (tmp_path / "a.yaml").write_text(before, "utf-8")
    add_case(tmp_path / "a.yaml", WANTED.__replace__(id="new"))
    assert load_cases(tmp_path / "a.yaml")[1:] == [WANTED.__replace__(id="new")]


SEEDED = settings(derandomize=True, max_examples=40, deadline=None, database=None)
VALUES = st.recursive(
    st.text() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.booleans(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=6,
)


@SEEDED
@given(VALUES, st.sampled_from(["a.jsonl", "a.yaml"]))
@example([1e100, "a\x85b", "no", "1.5e3", "08"], "a.yaml")
def test_what_is_added_is_read_back(tmp_path_factory, value, name):
    path, case = tmp_path_factory.mktemp("added") / name, Case(value, id="1", context=value)
    add_case(path, case)
    assert load_cases(path) == [case]


@SEEDED
@given(st.text('ab,;"\n\t|é').map(lambda text: f"x{text}x"), st.sampled_from(",;\t|"))
def test_any_cell_is_read_back(tmp_path_factory, text, delimiter):
    path = tmp_path_factory.mktemp("cells") / "a.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter).writerows([["input", "expected"], [text, text]])
    assert load_cases(path) == [Case(text, text)]


@SEEDED
@given(st.data())
def test_damage_is_refused_or_read_and_never_a_crash(tmp_path_factory, data):
    files = [("a.csv", f"{HEAD}\n{ROW}"), ("a.jsonl", JSON), ("a.yaml", YAML)]
    name, text = data.draw(st.sampled_from(files))
    at, junk = data.draw(st.integers(0, len(text))), data.draw(st.text('{}[]:,"\n\0&*!.-? '))
    with suppress(InvalidInput):
        assert read(tmp_path_factory.mktemp("damaged"), name, text[:at] + junk + text[at + 1 :])
