"""Makes an image small enough for every provider, and for a bound on its cost."""

from dataclasses import dataclass
from io import BytesIO

from PIL import Image, ImageOps

from tailrace.models.media import Unusable

MAX_EDGE = 1568
MAX_PIXELS = 64_000_000

_MAX_SENT_BYTES = 3_750_000  # Claude takes 5 MB of base64.
_TAKEN_EVERYWHERE = ("JPEG", "PNG", "WEBP")


@dataclass(frozen=True, slots=True)
class Fitted:
    media_type: str
    """By its content: providers refuse an image whose declared type is wrong."""
    data: bytes
    width: int
    height: int


def fit(data: bytes) -> Fitted:
    try:
        with Image.open(BytesIO(data), formats=(*_TAKEN_EVERYWHERE, "GIF")) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            small = max(image.size) <= MAX_EDGE and len(data) <= _MAX_SENT_BYTES
            still = not getattr(image, "is_animated", False)
            if small and still and image.format in _TAKEN_EVERYWHERE:
                return Fitted(f"image/{image.format.lower()}", data, *image.size)
            return _shrunk(image)
    except Image.DecompressionBombError:
        raise Unusable(f"it has over {MAX_PIXELS // 10**6} megapixels") from None
    except (OSError, ValueError, SyntaxError, EOFError):
        raise Unusable("it is not a sound PNG, JPEG, WebP or GIF image") from None


def _shrunk(image: Image.Image) -> Fitted:
    photograph = image.format in ("JPEG", "MPO")
    if not photograph:  # Palettes cannot be resampled.
        image = image.convert("RGBA")
    image.thumbnail((MAX_EDGE, MAX_EDGE))
    image = ImageOps.exif_transpose(image)
    if not photograph:
        lossless = _saved(image, "png", compress_level=3)
        if len(lossless.data) <= _MAX_SENT_BYTES:
            return lossless
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    return _saved(image.convert("RGB"), "jpeg", quality=85)


def _saved(image: Image.Image, kind: str, **options: int) -> Fitted:
    image.save(buffer := BytesIO(), kind, **options)
    return Fitted(f"image/{kind}", buffer.getvalue(), *image.size)
