"""`tailrace completion`."""

from typing import Literal

from tailrace_cli.main import app


def completion(shell: Literal["bash", "zsh", "fish"], /) -> None:
    """Print a script that completes commands and options. Save it where your shell loads these.

    Args:
        shell: The shell that will read it.
    """
    print(app.generate_completion(shell=shell))
