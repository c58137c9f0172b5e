"""Images and documents, in a form that every provider takes and whose cost has a bound."""

from base64 import b64encode
from dataclasses import dataclass

from tailrace.models.estimate import text_tokens
from tailrace.models.extras import needs_extra
from tailrace.ports import CallFailed, Capabilities
from tailrace_schemas.conversation import Media
from tailrace_schemas.errors import ErrorCode

PDF = "application/pdf"
MAX_BYTES = 24 << 20
"""In base64 this is 32 MiB, which is Anthropic's limit on a whole request."""

_TEXT_TYPES = ("/json", "+json", "/xml", "/yaml", "/x-ndjson")
# Claude's most for one image. It also covers the providers that cut an image into tiles.
_IMAGE_TOKENS = 4784
# This model bills an image at 33 times its tokens: 2,833, and 5,667 for each of up to 8 tiles.
_INFLATED_MODEL, _INFLATED_IMAGE_TOKENS = "gpt-4o-mini", 48_169
_SMALLEST_PATCH = 16
_TYPICAL_IMAGE_TOKENS = 1600
_FEWEST_PIXELS_PER_TOKEN = 400


class Unusable(Exception):
    """Says what is wrong with an image or a document."""


@dataclass(frozen=True, slots=True)
class Attachment:
    """An image or a PDF."""

    media_type: str
    base64: str
    name: str

    @property
    def url(self) -> str:
        return f"data:{self.media_type};base64,{self.base64}"


type Part = str | Attachment


@dataclass(frozen=True, slots=True)
class Load:
    """What media adds to a request."""

    size: int
    """Bytes of base64, which are not billed as text."""
    bound: int
    estimate: int

    def __add__(self, other: "Load") -> "Load":
        return Load(
            self.size + other.size, self.bound + other.bound, self.estimate + other.estimate
        )


NO_LOAD = Load(0, 0, 0)


@dataclass(frozen=True, slots=True)
class Attacher:
    alias: str
    model: str
    capabilities: Capabilities
    window: int | None
    """The most input that the provider accepts, and so bills."""

    def attach(self, media: Media) -> tuple[Part, Load]:
        media_type = media.media_type.partition(";")[0].strip().lower()
        name = "".join(filter(str.isprintable, media.name[:200]))
        try:
            if len(media.data) > MAX_BYTES:
                raise Unusable(f"it is over {MAX_BYTES >> 20} MiB")
            if media_type.startswith("image/"):
                return self._image(media.data, name)
            if media_type == PDF:
                return self._pdf(media.data, name or "document.pdf")
            if media_type.startswith("text/") or media_type.endswith(_TEXT_TYPES):
                return _text(media.data, name or "document")
            raise Unusable("only images, PDFs and text have a cost that can be bounded")
        except Unusable as reason:
            raise CallFailed(
                f"Model {self.alias!r} cannot be sent {name or media_type[:100]!r}: {reason}.",
                code=ErrorCode.MODEL_REJECTED,
                maybe_billed=False,
            ) from None

    def _image(self, data: bytes, name: str) -> tuple[Part, Load]:
        self._require(self.capabilities.vision, "vision")
        with needs_extra("images", "An image"):
            from tailrace.models.images import fit

        image = fit(data)
        patches = (image.width // _SMALLEST_PATCH + 2) * (image.height // _SMALLEST_PATCH + 2)
        estimate = max(
            _TYPICAL_IMAGE_TOKENS, image.width * image.height // _FEWEST_PIXELS_PER_TOKEN
        )
        encoded = b64encode(image.data).decode()
        load = Load(len(encoded), max(self._image_tokens, patches), estimate)
        return Attachment(image.media_type, encoded, name), load

    def _pdf(self, data: bytes, name: str) -> tuple[Part, Load]:
        """Providers bill each page as a picture, and as the text in it."""
        self._require(self.capabilities.documents, "documents")
        from tailrace.models.pdfs import measure

        pages, content_bytes = measure(data)
        bound = pages * self._image_tokens + content_bytes
        if self.window and _INFLATED_MODEL not in self.model:
            bound = min(bound, self.window)
        # A page's content is mostly positions and drawing.
        estimate = min(pages * 2 * _TYPICAL_IMAGE_TOKENS + content_bytes // 4, bound)
        encoded = b64encode(data).decode()
        return Attachment(PDF, encoded, name), Load(len(encoded), bound, estimate)

    @property
    def _image_tokens(self) -> int:
        return _INFLATED_IMAGE_TOKENS if _INFLATED_MODEL in self.model else _IMAGE_TOKENS

    def _require(self, capable: bool, capability: str) -> None:
        if not capable:
            raise Unusable(
                f"it lacks the capability `{capability}`. If it has it, add "
                f"capabilities = {{ {capability} = true }} to [models.{self.alias}]"
            )


def _text(data: bytes, name: str) -> tuple[Part, Load]:
    try:
        text = f"[{name}]\n{data.decode('utf-8-sig')}"
    except UnicodeDecodeError:
        raise Unusable("it is not UTF-8") from None
    return text, Load(0, 0, text_tokens(text))
