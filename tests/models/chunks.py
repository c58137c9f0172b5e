"""Streams with no network."""


async def arriving(*chunks):
    for chunk in chunks:
        yield chunk


def run_at_once(coroutine):
    """For a coroutine that never waits, so that hypothesis needs no event loop for each example."""
    try:
        coroutine.send(None)
    except StopIteration as done:
        return done.value
    raise AssertionError("It waited.")
