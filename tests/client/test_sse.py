from hypothesis import given
from hypothesis import strategies as st

from tailrace.client.sse import SseParser

lines = st.binary(max_size=20).filter(lambda line: b"\n" not in line and b"\r" not in line)


@given(
    st.lists(st.lists(lines, min_size=1, max_size=3)), st.sampled_from([b"\n", b"\r\n"]), st.data()
)
def test_events_come_out_whole_however_the_stream_is_cut(events, end, data):
    stream = b"".join(
        end.join([b": keep-alive", b"", b"id: 1", *(b"data: " + line for line in event), b"", b""])
        for event in events
    )
    cuts = sorted(data.draw(st.lists(st.integers(0, len(stream)))))
    parser = SseParser()

    chunks = (stream[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True))
    found = [event for chunk in chunks for event in parser.feed(chunk)]

    assert found == [b"\n".join(event) for event in events]


def test_an_event_that_was_cut_short_is_not_given():
    assert SseParser().feed(b"data:1\n\ndata: 2\n") == [b"1"]
