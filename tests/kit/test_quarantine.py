"""Which patterns are narrow enough to leave a quarantine."""

import re
from datetime import date
from typing import Annotated

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import Field

from tailrace import ConfigError, tool
from tailrace.patterns import most_letters

OPEN = [
    *(r"^ORD-.*$", r"^[A-Z][a-z ,]+\.$", r"^.{20,50}$", r"^\S{1,9}$", r"^[^0-9]{5}$", r"^\d\s\d$"),
    *(r"^[ -~]{9}$", "^[a\u00a0]{9}$", r"^ORD-\w+$", r"^(?:[a-z]{1,5}_)+$", r"^(?:\w{9}-){9}$"),
    *(r"^A|B$", r"^A", r"A$", r"(?m)^A$", r"^(?m:A$)", r"^A\$", r"^\d+$|x"),
    *(r"^[[:print:]]+$", r"^[a-z]{1,5}+$", r"^\p{L}+$"),
]
NARROW = [
    *(r"^A-[0-9]+$", r"^[A-Z]{2}\d{2}[A-Z0-9]{11,30}$", r"^(?:EUR|USD)-\d+$", r"^\d+$|^none$"),
    *(r"(?i)^[0-9a-f]{64}$", r"^[+-]?\d*\.?\d*$", r"^\d{4}-\d\d-\d\d$"),
]


def extracting(kind):
    return tool(lambda: "", name="fetch", extract=kind).extract


@pytest.mark.parametrize("pattern", OPEN)
def test_a_pattern_that_could_hold_a_sentence_is_refused(pattern):
    with pytest.raises(ConfigError, match="free text"):
        extracting(Annotated[str, Field(pattern=pattern)])


@pytest.mark.parametrize("pattern", NARROW)
def test_a_code_is_accepted(pattern):
    assert extracting(Annotated[str, Field(pattern=pattern)]).schema["pattern"] == pattern


def test_a_short_length_bounds_letters_and_excuses_no_spaces():
    assert extracting(tuple[date, Annotated[str, Field(pattern=r"^\w+$", max_length=12)]])
    with pytest.raises(ConfigError, match="free text"):
        extracting(Annotated[str, Field(pattern=r"^[\w ]+$", max_length=12)])


BODIES = st.recursive(
    st.sampled_from(["a", "1", " ", ".", r"\d", "[a-c]", "[^a]", "[ -/]", "-"]),
    lambda inner: st.builds(
        str.format, st.sampled_from(["{}{}", "(?:{}|{})", "(?:{}){{0,3}}", "({})+"]), inner, inner
    ),
    max_leaves=4,
)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(BODIES, st.data())
def test_no_match_has_a_space_or_more_letters_than_were_counted(body, data):
    if (most := most_letters(f"^{body}$")) is not None:
        text = data.draw(st.from_regex(re.compile(body), fullmatch=True))
        assert sum(map(str.isalpha, text)) <= most and not any(map(str.isspace, text))
