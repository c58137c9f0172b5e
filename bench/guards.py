"""How fast the guards scan: `python -m bench.guards`.

Each kind of text is scanned at two sizes. Equal speeds mean that time is linear.
"""

import argparse
import base64
import json
import platform
import random
import string
import time
import uuid
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from stdnum import luhn

from tailrace.config import GuardConfig
from tailrace.guards import DefaultGuardrail, redact_for_telemetry
from tailrace_schemas.checks import Check

type Piece = Callable[[random.Random], str]

SIZES = (500_000, 4_000_000)
TARGET = 20.0

_ROOT = Path(__file__).parents[1]
_PROSE = (
    "the order was sent to a customer who called on Monday about her refund and we told them that "
    "it would take three days because Anna in Zürich had to check the invoice number first"
)
_WORDS = _PROSE.split()


def _digits(rng: random.Random, length: int) -> str:
    return "".join(rng.choices("0123456789", k=length))


def _in_fours(digits: str) -> str:
    return " ".join(digits[at : at + 4] for at in range(0, len(digits), 4))


def _card(rng: random.Random) -> str:
    body = "4" + _digits(rng, 14)
    return body + str(luhn.calc_check_digit(body))


def _key(rng: random.Random) -> str:
    return "ghp" + "_" + rng.randbytes(18).hex()


def _password(rng: random.Random) -> str:
    return "".join(rng.choices(string.ascii_letters + string.digits + "!#+@", k=rng.randint(8, 20)))


def _email(rng: random.Random) -> str:
    return f"{rng.choice(_WORDS)}{_digits(rng, 3)}@example.com"


def _sentence(rng: random.Random) -> str:
    return " ".join(rng.choices(_WORDS, k=rng.randint(6, 20))) + ". "


def _ticket(rng: random.Random) -> str:
    detail = rng.choice([_email(rng), f"+44 20 7946 {_digits(rng, 4)}", _card(rng), _key(rng)])
    return "".join(_sentence(rng) for _ in range(7)) + f"Use {detail} for it.\n"


def _row(rng: random.Random) -> str:
    row = {
        "id": str(uuid.UUID(bytes=rng.randbytes(16))),
        "at": f"2030-01-{rng.randint(10, 28)}T09:{rng.randint(10, 59)}:00Z",
        "total": round(rng.random() * 500, 2),
        "order": _digits(rng, 10),
        "note": _sentence(rng),
    }
    return json.dumps(row) + ","


def _request(rng: random.Random) -> str:
    address = ".".join(str(rng.randint(11, 126)) for _ in range(4))
    return (
        f'{address} - - [31/Jan/2030:09:30:{rng.randint(10, 59)} +0000] "GET /orders/'
        f'{_digits(rng, 8)}?page=2 HTTP/1.1" 200 {_digits(rng, 4)} "https://shop.example/cart" '
        '"Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 Chrome/120.0.0.0 Safari/537.36"\n'
    )


_SOURCES = sorted((_ROOT / "sdk").rglob("*.py"))

ORDINARY: dict[str, Piece] = {
    "prose": _sentence,
    "prose, a finding in 500 bytes": _ticket,
    "source code": lambda rng: rng.choice(_SOURCES).read_text(encoding="utf-8"),
    "JSON rows": _row,
    "access log": _request,
    "Base64": lambda rng: base64.b64encode(rng.randbytes(57)).decode() + "\n",
    "UUIDs and hashes": lambda rng: (
        f"{uuid.UUID(bytes=rng.randbytes(16))} {rng.randbytes(20).hex()}\n"
    ),
    "decimals": lambda rng: f"{rng.uniform(-1000, 1000)}, ",
    "integers of 1 to 19 digits": lambda rng: _digits(rng, rng.randint(1, 19)) + " ",
    "16-digit numbers": lambda rng: _digits(rng, 16) + "\n",
    "card-shaped groups": lambda rng: _in_fours(_digits(rng, 16)) + "\n",
}
ADVERSARIAL: dict[str, Piece] = {
    "one run of digits": lambda _: "4" * 1000,
    "one run of groups": lambda rng: _digits(rng, 4) + " ",
    "beginnings that never end": lambda rng: rng.choice(
        ["a.b-", "a@", "://a:", "sk-", "eyJ", "password=(", "-----BEGIN ", "+1 (", "fe80:", "1."]
    ),
    "nothing but secrets": lambda rng: _key(rng) + "\n",
    "nothing but cards": lambda rng: _in_fours(_card(rng)) + "\n",
    "nothing but labelled cards": lambda rng: f"card: {_card(rng)}\n",
    "cards and orders, mixed": lambda rng: f"{rng.choice(['card', 'order'])}: {_card(rng)}\n",
    "lines of password=": lambda rng: f"password={_password(rng)}\n",
    "passwords within one line": lambda rng: f"password={_password(rng)}&",
    "nothing but e-mail addresses": lambda rng: _email(rng) + "\n",
}


def _text(piece: Piece, size: int) -> str:
    rng, pieces, length = random.Random(0), [], 0
    while length < size:
        pieces.append(piece(rng))
        length += len(pieces[-1])
    return f"[{''.join(pieces)}0]" if piece is _row else "".join(pieces)


def _seconds(work: Callable[[], object], repeats: int) -> float:
    """The least CPU time of several tries."""

    def tries() -> Iterator[float]:
        for _ in range(repeats):
            began = time.process_time()
            work()
            yield time.process_time() - began

    return min(tries())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", default="", help="part of the name of a kind of text")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    judge = DefaultGuardrail(GuardConfig(max_tool_result_bytes=2 * SIZES[-1])).judge

    print(f"MB/s of CPU time at {SIZES[0] / 1e6:g} MB and {SIZES[1] / 1e6:g} MB.", end=" ")
    print(f"Python {platform.python_version()}, {platform.machine()}. * is under {TARGET:g}.\n")
    print(f"{'':32}{'default guards':>16}{'with personal data':>22}")
    for name, piece in (ORDINARY | ADVERSARIAL).items():
        if options.only not in name:
            continue
        default, personal = [], []
        for text in (_text(piece, size) for size in SIZES):
            check = Check("acme", "bench", "tool_result", text, is_json=piece is _row)
            megabytes = len(text.encode()) / 1e6
            default.append(megabytes / _seconds(partial(judge, check), options.repeats))
            scanning = partial(redact_for_telemetry, text)
            personal.append(megabytes / _seconds(scanning, options.repeats))
        default_cells, personal_cells = (
            "".join(f"{speed:7.0f}{' *'[speed < TARGET]}" for speed in speeds)
            for speeds in (default, personal)
        )
        print(f"{name:32}{default_cells:>17}{personal_cells:>22}")

    small = Check("acme", "bench", "input", _text(_sentence, 1000)[:1000])
    each = _seconds(lambda: [judge(small) for _ in range(10_000)], options.repeats) / 10_000
    print(f"\nA check of 1 KB of clean prose: {each * 1e6:.1f} µs")


if __name__ == "__main__":
    main()
