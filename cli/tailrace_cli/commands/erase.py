"""`tailrace erase`."""

from msgspec import structs
from rich.console import Group, RenderableType
from rich.text import Text

from tailrace.errors import RequestError
from tailrace_cli.commands.shared import DEFAULTS, Common, Flag
from tailrace_cli.commands.terminal import table
from tailrace_schemas.erasure import Receipt


async def erase(
    user: str | None = None, *, everything: Flag = False, common: Common = DEFAULTS
) -> None:
    """Cancel a user's runs, and remove all that is kept of the user. It cannot be undone.

    Args:
        user: The user's id, as tasks give it.
        everything: Erase every run and memory of the tenant instead. It needs --tenant.
    """
    if everything == (user is not None):
        raise RequestError("Name one user, or give --everything for all of a tenant's data.")
    if everything and common.tenant is None:
        raise RequestError("Say with --tenant whose data --everything is to erase.")
    async with common.connect(operator=everything) as client:
        receipt = await (client.erase_tenant() if user is None else client.erase_user(user))
    common.show(receipt, _receipt)


def _receipt(receipt: Receipt) -> RenderableType:
    counts = structs.asdict(receipt.removed).items()
    rows = [(kind.replace("_", " "), f"{number:,}") for kind, number in counts if number]
    done = f"Erasure {receipt.id} was done at {receipt.finished_at:%F %T} UTC."
    return Group(table(("Erased", "Count"), rows, empty="Nothing was kept."), Text(done, "green"))
