import pytest

from tailrace_schemas.cloudevent_json import decode
from tailrace_schemas.errors import Invalid


@pytest.mark.parametrize(
    "text", [rb'"\ud800"', rb'["\uD83D and more"]', rb'"\ud83d\ude00\ude00"', rb'"\ud83d\u0041"']
)
def test_half_an_emoji_is_named(text):
    with pytest.raises(Invalid, match=r"\(byte \d+\) is half of a surrogate pair"):
        decode(text, "the task")


@pytest.mark.parametrize("text", [rb'["\ud83d\ude00"', rb'["\\ud800"', rb'"\ud83d\ud', b'{"a":'])
def test_text_that_was_cut_off_is_still_called_truncated(text):
    with pytest.raises(Invalid, match="truncated"):
        decode(text, "the task")
