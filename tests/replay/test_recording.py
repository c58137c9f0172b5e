import asyncio
import json
import stat

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tailrace import InvalidInput
from tailrace.config import Settings
from tailrace.replay import Recording, replay_sync
from tests.replay.shop import recorded, shop


@pytest.fixture(scope="module")
def data():
    return asyncio.run(recorded(shop(), "Refund\u2028A1, café.", settings=Settings())).encode()


def test_a_file_holds_the_task_the_calls_and_the_result(data, tmp_path):
    Recording.parse(data).write(path := tmp_path / "run.jsonl")
    recording = Recording.read(path)

    assert (recording.agent, recording.task.input) == ("shop", "Refund\u2028A1, café.")
    assert [each.name for each in recording.calls] == ["find_order", "find_order", "refund"]
    assert (recording.result.run_id, recording.result.status) == (recording.run_id, "completed")
    assert recording == Recording.parse(data)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


@pytest.mark.parametrize(
    "saved",
    [
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: data.replace(b"\n", b"\n\n"),
        lambda data: data.rstrip(),
        lambda data: data.decode().encode("utf-8-sig"),
        lambda data: data.decode().encode("utf-16"),
    ],
)
def test_it_reads_the_same_however_it_was_saved(data, saved):
    assert Recording.parse(saved(data)) == Recording.parse(data)


def without_line(data, number):
    lines = data.splitlines()
    del lines[number]
    return b"\n".join(lines)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "is empty"),
        (lambda data: without_line(data, 0), "is not a recording"),
        (lambda data: b"[" * 100_000, "is not a recording"),
        (lambda data: data.replace(b'"version":1', b'"version":9', 1), "needs a newer Tailrace"),
        (lambda data: data.replace(b"run.claimed.v1", b"run.dreamt.v1"), "line 3: .*newer"),
        (lambda data: data[:-20], r"line \d+ is not an event"),
        (lambda data: without_line(data, -1), "was cut short"),
        (lambda data: without_line(data, 3), "line 4: this event cannot follow"),
        (lambda data: data.replace(b'"call":1', b'"call":7'), "cannot follow"),
    ],
)
def test_a_damaged_file_names_its_fault(data, damage, message):
    with pytest.raises(InvalidInput, match=message):
        Recording.parse(damage(data))


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InvalidInput, match=r"Cannot read .*absent: No such file"):
        Recording.read(tmp_path / "absent")


@given(st.data())
def test_swapped_facts_are_refused_or_replayed_and_never_crash(data, draw):
    header, *events = map(json.loads, data.splitlines())
    places = st.integers(0, len(events) - 1)
    one, other = events[draw.draw(places)], events[draw.draw(places)]
    one.update(type=other["type"], data=other["data"])
    try:
        recording = Recording.parse("\n".join(map(json.dumps, [header, *events])).encode())
    except InvalidInput:
        return
    assert replay_sync(recording, shop(), settings=Settings()).events == len(events)
