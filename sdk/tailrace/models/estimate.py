"""How many tokens a request takes, with no tokenizer. It errs high, to fit a context window."""

from collections.abc import Sequence
from string import ascii_lowercase

from msgspec.json import encode

from tailrace.ports import ModelRequest
from tailrace_schemas.conversation import Message, Reply, ToolResult, UserMessage

_PROSE = (ascii_lowercase + " ").encode()
_ASCII = bytes(range(128))
_PER_MESSAGE = 8
_PER_CALL = 40
_TOOL_PREAMBLE = 400
"""What a provider tells its model about calling tools."""


def text_tokens(text: str | bytes) -> int:
    """Tokenizers pack words well, other scripts less so, and digits and symbols hardly at all."""
    data = text.encode(errors="replace") if isinstance(text, str) else text
    dense = data.translate(None, _PROSE)
    wide = len(dense.translate(None, _ASCII))
    # A token for three bytes of prose, for two of other scripts, and for each other ASCII byte.
    return (len(data) - len(dense) + 2) // 3 + len(dense) - wide // 2


class Estimate:
    """One run's text, with each message measured once, and only if someone asks."""

    def __init__(self) -> None:
        self._totals: list[int] = []

    def of(self, request: ModelRequest, length: int) -> int:
        """The tokens of the request up to `length` messages, apart from media."""
        totals = self._totals
        if not totals:
            totals.append(_fixed(request))
        unseen: Sequence[Message] = request.messages[len(totals) - 1 : length]
        for message in unseen:
            totals.append(totals[-1] + _PER_MESSAGE + _tokens(message))
        return totals[length]


def _fixed(request: ModelRequest) -> int:
    tokens = _PER_MESSAGE + text_tokens(request.instructions)
    if request.tools:
        tokens += _TOOL_PREAMBLE + text_tokens(encode(request.tools))
    if request.output_schema:
        tokens += text_tokens(encode(request.output_schema))
    return tokens


def _tokens(message: Message) -> int:
    match message:
        case UserMessage():
            return text_tokens(message.text)
        case ToolResult():
            return _PER_CALL + text_tokens(message.content)
        case Reply():
            calls = sum(_PER_CALL + text_tokens(c.name + c.arguments) for c in message.calls)
            # Reasoning is mostly ciphertext, and what counts is the text inside it.
            reasoning = len(encode(message.native)) // 3 if message.native else 0
            return text_tokens(message.text) + calls + reasoning
