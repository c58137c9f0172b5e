"""How a gateway passes one request of the model proxy to the runner that holds the run.

The gateway knocks once. The runner then takes each step as a request, which the gateway answers
only when the client has caught up, so neither side buffers more than one piece.
"""

from typing import Annotated

from msgspec import Meta, Struct, msgpack

PIECE_BYTES = 512 << 10

SILENCE_SECONDS = 15.0
"""After this long without a word, each side takes the other for gone."""

OK = b"+"
"""The gateway's answer to a step. To a `Read` it adds the body's next piece, if any."""


class TokenWanted(Struct, frozen=True):
    runner: Annotated[str, Meta(pattern=r"\A[0-9a-f]{16}\Z")]
    seconds: Annotated[float, Meta(gt=0, le=1e9)]


class Admission(Struct, frozen=True):
    url: str
    token: str


class Knock(Struct, frozen=True):
    answer_on: str
    token: str
    method: str
    path: str
    headers: dict[str, str]


class Working(Struct, tag=True):
    """So that a slow model is not taken for a lost runner. It needs no answer."""


class Read(Struct, tag=True):
    pass


class Begin(Struct, tag=True):
    status: Annotated[int, Meta(ge=200, le=599)]
    headers: dict[str, Annotated[str, Meta(pattern=r"\A[ -~]*\Z")]]


class Write(Struct, tag=True):
    data: bytes


class End(Struct, tag=True):
    pass


type Step = Working | Read | Begin | Write | End

encode = msgpack.Encoder().encode
decode_step = msgpack.Decoder(Step).decode
decode_knock = msgpack.Decoder(Knock).decode
decode_admission = msgpack.Decoder(Admission).decode
decode_token_wanted = msgpack.Decoder(TokenWanted).decode
