"""`tailrace runs export`."""

import sys
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from tailrace_cli.commands.shared import DEFAULTS, Common
from tailrace_cli.commands.terminal import out, plain


async def export(
    run: str,
    /,
    *,
    output: Annotated[Path | None, Parameter(alias="-o")] = None,
    common: Common = DEFAULTS,
) -> None:
    """Print a run and its children as one JSONL file, for `tailrace replay`.

    Args:
        run: The run's id.
        output: Write it to this file, which only you can read.
    """
    async with common.connect() as client:
        recording = await client.export(run)
    if output is not None:
        recording.write(output)
    elif out.is_terminal:
        out.print(plain(recording.encode().decode()), soft_wrap=True, end="")
    else:
        sys.stdout.buffer.write(recording.encode())
