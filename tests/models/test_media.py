import sys
from io import BytesIO
from random import Random

import pytest
from PIL import Image

from tailrace.errors import ConfigError
from tailrace.models.images import fit
from tailrace.models.media import MAX_BYTES, PDF
from tailrace.models.pdfs import measure
from tailrace.ports import CallFailed
from tailrace_schemas.conversation import Media, Reply, ToolCall, ToolResult, UserMessage
from tailrace_schemas.errors import ErrorCode
from tailrace_schemas.phrases import Phrases
from tests.models.asking import HELLO, ask, request
from tests.models.samples import SIGHTED, pdf, picture, saved
from tests.support.fake_openai import FakeOpenAI


async def test_images_and_documents_reach_the_model(provider, either_way):
    media = (
        Media("image/png", picture()),
        Media(PDF, pdf(pages=2), "invoice.pdf"),
        Media("text/csv; charset=utf-8", "naïve,1".encode(), "rows.csv"),
    )
    asked = Reply(
        "tool_calls", calls=(ToolCall("a", "lookup", "{}"), ToolCall("b", "lookup", "{}"))
    )
    results = [ToolResult("a", "lookup", "", media=media), ToolResult("b", "lookup", "plain")]
    model = await either_way(fake := provider(lambda _: "Seen."), capabilities=SIGHTED)
    prepared = model.prepare(request(UserMessage("Look.", media), asked, *results))
    completion = await prepared.send()
    seen = fake.requests[0].conversation
    assert [each.data for each in seen.media] == [each.data for each in media[:2]] * 2
    assert sum("[rows.csv]\nnaïve,1" in said.text for said in seen.messages) == 2
    assert completion.cost == fake.bill.nanos <= prepared.bound
    assert fake.bill.input_tokens <= prepared.input_tokens


@pytest.mark.parametrize(
    "media",
    [
        Media("image/jpeg", picture((4000, 3000), "JPEG")),
        Media("image/png", picture((9000, 30))),
        Media(PDF, pdf("words " * 2000, repeats=20)),
    ],
    ids=["12 megapixels", "a strip", "a dense page"],
)
async def test_the_bound_covers_large_media(api, connect, media):
    model = await connect(fake := api(["Seen."]), capabilities=SIGHTED, max_output_tokens=16)
    prepared = model.prepare(request(UserMessage("", (media,))))
    await prepared.send()
    assert fake.bill.nanos <= prepared.bound


async def test_an_images_bytes_are_not_bounded_as_text(api, connect):
    noise = Image.frombytes("RGB", (500, 500), Random(1).randbytes(750_000))
    model = await connect(api([]), capabilities=SIGHTED)
    prepared = model.prepare(request(UserMessage("", (Media("image/png", saved(noise)),))))
    assert prepared.bound - model.prepare(request()).bound < 5000 * 3750


async def test_a_pdf_is_bounded_by_the_window_too(connect):
    model = await connect(FakeOpenAI([]), capabilities=SIGHTED | {"context_window": 9000})
    prepared = model.prepare(request(UserMessage("", (Media(PDF, pdf(pages=50)),))))
    assert prepared.bound - model.prepare(request()).bound < 9200 * 3000


@pytest.mark.parametrize(
    ("data", "media_type", "size"),
    [
        (picture((3136, 1000), "JPEG", "CMYK"), "image/jpeg", (1568, 500)),
        (picture((10, 2000), mode="P"), "image/png", (8, 1568)),
        (picture(kind="GIF"), "image/png", (64, 48)),
        (picture(kind="WEBP"), "image/webp", (64, 48)),
    ],
    ids=["cmyk", "palette", "gif", "webp"],
)
def test_an_image_is_fitted(data, media_type, size):
    fitted = fit(data)
    sent = Image.open(BytesIO(fitted.data))
    assert (fitted.media_type, fitted.width, fitted.height) == (media_type, *size)
    assert (sent.get_format_mimetype(), sent.size) == (media_type, size)


def test_a_heavy_image_becomes_a_light_one():
    noise = Image.frombytes("RGB", (1200, 1200), Random(1).randbytes(3 * 1200**2))
    assert len(fit(saved(noise, compress_level=0)).data) < 3_750_000


def test_a_shrunk_photograph_stays_upright():
    exif = Image.Exif()
    exif[0x0112] = 6
    fitted = fit(saved(Image.new("RGB", (3136, 1000)), "JPEG", exif=exif))
    assert (fitted.width, fitted.height) == (500, 1568)


def test_a_pdfs_measure_covers_its_text():
    pages, drawn = measure(pdf("x" * 1000, pages=3, repeats=10))
    assert pages == 3
    assert 30_000 < drawn < 32_000


@pytest.mark.parametrize(
    ("media_type", "make", "words"),
    [
        ("audio/wav", lambda: b"RIFF", "only images, PDFs and text"),
        ("image/svg+xml", lambda: b"<svg/>", "not a sound PNG"),
        ("image/png", lambda: picture((2000, 2000))[:200], "not a sound PNG"),
        ("image/png", lambda: picture((8100, 8100), mode="1"), "over 64 megapixels"),
        ("image/png", lambda: bytes(MAX_BYTES + 1), "over 24 MiB"),
        (PDF, lambda: pdf()[:300], "not a sound PDF"),
        (PDF, lambda: pdf(password="x"), "encrypted"),
        (PDF, lambda: pdf(pages=0), "0 pages"),
        ("text/plain", lambda: b"\xff", "not UTF-8"),
    ],
)
async def test_what_cannot_be_bounded_is_refused(connect, media_type, make, words):
    model = await connect(FakeOpenAI([]), capabilities=SIGHTED)
    with pytest.raises(CallFailed, match=f"'file\\.bin': .*{words}") as raised:
        model.prepare(request(UserMessage("", (Media(media_type, make(), "file.bin"),))))
    assert (raised.value.code, raised.value.maybe_billed) == (ErrorCode.MODEL_REJECTED, False)


async def test_a_model_with_no_vision_says_how_to_declare_it(connect):
    model = await connect(FakeOpenAI([]))
    with pytest.raises(CallFailed, match=r"vision = true.*models\.smart"):
        await ask(model, HELLO, UserMessage("", (Media("image/png", picture()),)))


async def test_a_missing_library_names_its_extra(connect, monkeypatch):
    model = await connect(FakeOpenAI([]), capabilities=SIGHTED)
    monkeypatch.setitem(sys.modules, "tailrace.models.images", None)
    with pytest.raises(ConfigError, match=r"tailrace\[images\]"):
        await ask(model, UserMessage("", (Media("image/png", picture()),)))


async def test_each_repair_of_a_history_is_in_the_requests_own_phrases(api, connect):
    model = await connect(fake := api(lambda _: "Seen."), capabilities=SIGHTED)
    calls = ToolCall("a", "lookup", "{}"), ToolCall("b", "lookup", "{}")
    media = Media("image/png", picture()), Media("image/png", b"damaged")
    history = [
        UserMessage(" "),
        Reply("tool_calls", calls=calls),
        ToolResult("a", "lookup", "", media=media),
        Reply("end", ""),
    ]
    names = ["blank", "no_result", "go_on", "unreadable"]
    phrases = Phrases(**{name: f"<{name}>" for name in [*names, "attached_to"]})
    await model.prepare(request(*history, phrases=phrases)).send()
    body = str(fake.requests[0].body)
    assert all(f"<{name}>" in body for name in names)
    assert "no text" not in body and "Attached to" not in body
