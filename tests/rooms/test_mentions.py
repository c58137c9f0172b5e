"""Mentions and attribution, as text."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tailrace.engine.rooms import attributed
from tailrace_gateway.rooms.mentions import mentioned


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("@writer, then @editor-2. Again @writer!", ["writer", "editor-2"]),
        ("(@ann@example.com) and @zoë", ["ann@example.com", "zoë"]),
        ("Write to ann@writer or see example.com/@writer", []),
    ],
)
def test_mentions(text, names):
    assert mentioned(text) == names


@settings(derandomize=True, max_examples=200)
@given(st.text('@.ab-" \n\\{}:,', max_size=40))
def test_no_text_mentions_what_it_lacks_or_changes_who_wrote_it(text):
    assert all(f"@{name}" in text for name in mentioned(text))
    line = attributed("person", "bob", text)
    assert "\n" not in line and json.loads(line) == {"person": "bob", "text": text}
