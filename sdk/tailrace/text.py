"""Text on its way into JSON."""


def encodable(text: str) -> str:
    """Python's strings can hold lone surrogates, from file names say; UTF-8 cannot."""
    return text if text.isascii() else text.encode(errors="replace").decode()
