"""How much a PDF holds, without the slow work of extracting its text."""

from io import BytesIO
from typing import Any

from pypdf import PdfReader

from tailrace.models.media import Unusable

MAX_PAGES = 1000
MAX_CONTENT_BYTES = 128 << 20


def measure(data: bytes) -> tuple[int, int]:
    """Its pages, and the bytes of the instructions that draw them, which include all its text."""
    try:
        reader = PdfReader(BytesIO(data))
        if reader.is_encrypted:
            raise Unusable("it is encrypted")
        if not 0 < len(reader.pages) <= MAX_PAGES:
            raise Unusable(f"it has {len(reader.pages)} pages, and the limit is 1 to {MAX_PAGES}")
        meter = _Meter()
        drawn = 0
        for page in reader.pages:
            contents = page.get_contents()
            drawn += meter.size(b"" if contents is None else contents.get_data(), page)
        return len(reader.pages), drawn
    except Unusable:
        raise
    except Exception:  # pypdf raises every kind of error on a damaged file.
        raise Unusable("it is not a sound PDF") from None


class _Meter:
    def __init__(self) -> None:
        self._forms: dict[int, int] = {}
        self._read = 0

    def size(self, content: bytes, owner: Any) -> int:
        """A form's text counts each time it is drawn, and any `Do` may draw the largest."""
        self._read += len(content)
        if self._read > MAX_CONTENT_BYTES:
            raise Unusable(f"its pages unpack to over {MAX_CONTENT_BYTES >> 20} MiB")
        draws = content.count(b"Do")
        if not draws:
            return len(content)
        objects = (
            each.get_object() for each in _entry(_entry(owner, "/Resources"), "/XObject").values()
        )
        forms = (self._form(each) for each in objects if _entry(each, "/Subtype") == "/Form")
        return len(content) + draws * max(forms, default=0)

    def _form(self, form: Any) -> int:
        if id(form) not in self._forms:
            self._forms[id(form)] = 0  # Forms often share resources that list themselves.
            self._forms[id(form)] = self.size(form.get_data(), form)
        return self._forms[id(form)]


def _entry(dictionary: Any, key: str) -> Any:
    """Unlike pypdf's `get`, indexing follows a reference."""
    return dictionary[key] if key in dictionary else {}  # noqa: SIM401
