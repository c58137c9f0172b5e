"""Where a workspace comes from, and the names that may be given to git. No I/O."""

import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from tailrace.errors import InvalidInput

_PART = r"(?![.-])[\w.+#@=,-]+(?<!\.)(?<!\.lock)"
_BRANCH = re.compile(rf"(?!refs/|HEAD$|@$|\+|.*\.\.){_PART}(/{_PART})*", re.ASCII)
_URL = re.compile(
    r"(https?://[a-z0-9][a-z0-9.-]*(:\d{1,5})?)?(/(?!\.\.?(/|$))[\w.~+-]+)+/?", re.ASCII
)


def checked_branch(name: str) -> str:
    if len(name) > 200 or not _BRANCH.fullmatch(name):
        raise InvalidInput(
            f"{name[:80]!r} is not a branch name: write up to 200 ASCII letters, digits and "
            "-_.+#@=, in parts joined by /, none of which starts with - or a dot."
        )
    return name


@dataclass(frozen=True, slots=True)
class Repository:
    url: str
    """https://, or a path under `sandbox.local_repositories`."""
    base: str = "main"
    token: Callable[[], Awaitable[str]] | None = field(default=None, repr=False, compare=False)
    """Asked before each exchange with the server, so it may give short-lived tokens."""
    user: str = "x-access-token"
    """The name that goes with the token."""

    def __post_init__(self) -> None:
        checked_branch(self.base)
        if len(self.url) > 2000 or not _URL.fullmatch(self.url):
            raise InvalidInput(  # Unquoted, since it may hold a token.
                "A repository is an https:// URL with no credentials or query, or an absolute path."
            )

    @property
    def is_local(self) -> bool:
        return self.url.startswith("/")
