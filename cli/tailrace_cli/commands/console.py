"""`tailrace console`."""

from tailrace.client import Client
from tailrace_cli.commands.shared import DEFAULTS, Common, Flag, print_json
from tailrace_cli.commands.terminal import err, out
from tailrace_schemas.oversight import ConsoleLink


async def console(*, operator: Flag = False, common: Common = DEFAULTS) -> None:
    """Print a link that signs one browser in to the console, with this command's credential.

    Args:
        operator: Sign in as the operator, who sees every tenant and has the stop switch.
    """
    async with common.connect_as_operator() if operator else common.connect() as client:
        link = await link_for(client)
    if common.json:
        print_json({"url": client.url + link.path, "expires_at": link.expires_at})
    else:
        out.out(client.url + link.path)
        err.print(f"It works once, until {link.expires_at:%T} UTC.", soft_wrap=True)


async def link_for(client: Client) -> ConsoleLink:
    return await client.request("POST", "/v1/console/links", ConsoleLink, repeatable=True)
