import gzip
import time
import traceback
from email.utils import formatdate

import pytest

from tailrace.logs import redacted
from tailrace.models.transport import MAX_RESPONSE_BYTES
from tailrace_schemas.errors import ErrorCode
from tests.models.asking import ask, failure_of
from tests.support.fake_anthropic import FakeAnthropic
from tests.support.fake_provider import Drop, HttpError, Verbatim

AGAIN, QUOTA, REJECTED = (
    ErrorCode.MODEL_UNAVAILABLE,
    ErrorCode.MODEL_QUOTA,
    ErrorCode.MODEL_REJECTED,
)
TOO_LONG = ErrorCode.CONTEXT_OVERFLOW


def error(**fields):
    return {"error": {"message": "No.", **fields}}


@pytest.mark.parametrize(
    ("turn", "code", "maybe_billed"),
    [
        (HttpError(400), REJECTED, False),
        (HttpError(401), REJECTED, False),
        (HttpError(402), QUOTA, False),
        (HttpError(408), AGAIN, True),
        (HttpError(409), AGAIN, False),
        (HttpError(429), AGAIN, False),
        (HttpError(429, quota=True), QUOTA, False),
        (HttpError(400, "Your credit balance is too low to access the API."), QUOTA, False),
        (HttpError(400, "You have reached your specified API usage limits."), QUOTA, False),
        (HttpError(500), AGAIN, True),
        (HttpError(503), AGAIN, False),
        (HttpError(504), AGAIN, True),
        (HttpError(529), AGAIN, False),
        (HttpError(500, headers={"x-should-retry": "false"}), REJECTED, True),
        (HttpError(400, headers={"x-should-retry": "true"}), AGAIN, False),
        (Verbatim(error(code="project_spend_limit_exceeded"), 429), QUOTA, False),
        (Verbatim([error(code=429, details=[])], 429), AGAIN, False),
        (Verbatim(b"upstream reset", 503), AGAIN, True),
        (Verbatim(error(type="overloaded_error")), AGAIN, True),
        (Verbatim(error(type="invalid_request_error")), REJECTED, True),
        (Verbatim(error(code=402)), QUOTA, True),
        (Verbatim(error(code="context_length_exceeded")), TOO_LONG, True),
        (HttpError(413), TOO_LONG, False),
        (HttpError(400, "input length and `max_tokens` exceed context limit: 9"), TOO_LONG, False),
        (HttpError(400, "the request exceeds the available context size"), TOO_LONG, False),
        (HttpError(429, "Tokens per minute: the prompt is too long."), AGAIN, False),
        (Verbatim(error(code="content_filter"), 400), ErrorCode.MODEL_REFUSED, False),
        (Verbatim(b""), AGAIN, True),
        (Verbatim(b"\xff<html>"), AGAIN, True),
        (Verbatim(b'{"x":' + b"[" * 100_000), AGAIN, True),
        (Verbatim({"choices": [], "content": []}), AGAIN, True),
        (Drop(), AGAIN, True),
        (Drop(mid_body=True), AGAIN, True),
    ],
)
async def test_one_attempt_and_its_class(api, either_way, turn, code, maybe_billed):
    failure = await failure_of(await either_way(fake := api([turn])))
    assert (failure.code, failure.maybe_billed) == (code, maybe_billed)
    turned_away = getattr(turn, "status", 0) in (429, 503, 529) and not maybe_billed
    assert failure.outage == (turned_away and code == AGAIN)
    assert len(fake.requests) == 1
    assert "'smart'" in failure.message


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"retry-after-ms": "1500", "retry-after": "9"}, 1.5),
        ({"retry-after-ms": "soon", "retry-after": "9"}, 9),
        ({"retry-after": "nan"}, 0),
        ({"retry-after": "-3"}, 0),
        ({"retry-after": "Mon, 01 Jan 99999 00:00:00 GMT"}, 0),
        ({}, 0),
    ],
)
async def test_retry_after(api, connect, headers, seconds):
    failure = await failure_of(await connect(api([HttpError(429, headers=headers)])))
    assert failure.retry_after == seconds


async def test_retry_after_as_a_date(api, connect):
    headers = {"retry-after": formatdate(time.time() + 3600, usegmt=True)}
    failure = await failure_of(await connect(api([HttpError(429, headers=headers)])))
    assert 3000 < failure.retry_after <= 3600


async def test_a_connection_that_was_never_made_is_not_billed(api, connect):
    async with api([]) as gone:
        model = await connect(api([]), base_url=gone.base_url)
    failure = await failure_of(model)
    assert (failure.code, failure.maybe_billed, failure.outage) == (AGAIN, False, True)


async def test_the_model_works_again_after_a_dropped_connection(api, connect):
    turns = iter([Drop(), "Back."])
    model = await connect(api(lambda _: next(turns)))
    await failure_of(model)
    assert (await ask(model)).reply.text == "Back."


async def test_a_key_that_the_server_echoes_is_hidden(api, connect, monkeypatch):
    monkeypatch.setenv("MY_KEY", key := "sk-" + "wrong" * 200)
    failure = await failure_of(await connect(api([], api_key="right"), api_key_env="MY_KEY"))
    assert "Incorrect API key" in failure.message
    assert key[:10] not in "".join(traceback.format_exception(failure))


async def test_a_servers_words_are_short_and_printable(api, connect):
    failure = await failure_of(await connect(api([HttpError(400, "\x1b[2J\n" * 9999)])))
    assert failure.message.isprintable()
    assert len(failure.message) < 600


@pytest.mark.parametrize("quoted", ["ada.lovelace@example.com", "4242 4242 4242 4242"])
async def test_a_servers_words_are_not_cut_where_redaction_would_miss_the_rest(connect, quoted):
    for length in range(440, 500, 3):
        said = f"{'x' * length} {quoted} and more"
        failure = await failure_of(await connect(FakeAnthropic([HttpError(400, said)])))
        assert quoted[:4] not in redacted(failure.message)


async def test_a_redirect_is_not_followed(api, connect):
    async with FakeAnthropic(["Taken."]) as other:
        moved = Verbatim(b"", 307, {"Location": other.base_url + "/v1/messages"})
        failure = await failure_of(await connect(api([moved])))
    assert (failure.code, failure.maybe_billed, other.requests) == (REJECTED, False, [])


async def test_a_response_is_bounded_after_decompression(api, connect):
    packed = gzip.compress(b" " * (MAX_RESPONSE_BYTES + 1), 1)
    fake = api([Verbatim(packed, headers={"Content-Encoding": "gzip"})])
    failure = await failure_of(await connect(fake))
    assert (failure.code, failure.maybe_billed) == (REJECTED, True)
    assert "16 MiB" in failure.message


async def test_gemini_says_in_its_body_when_to_retry(api, connect):
    details = [{"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": "34.5s"}]
    failure = await failure_of(await connect(api([Verbatim(error(details=details), 429)])))
    assert failure.retry_after == 34.5
