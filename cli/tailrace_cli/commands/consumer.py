"""`tailrace consumer`."""

from types import NoneType
from typing import Literal

from cyclopts import App
from rich.console import RenderableType

from tailrace.errors import RequestError
from tailrace_cli.commands.shared import DEFAULTS, Common, print_json
from tailrace_cli.commands.terminal import count, out, table
from tailrace_schemas import names
from tailrace_schemas.api import Consumer, ConsumerList, NewConsumer

app = App(name="consumer", help="Durable NATS consumers of results, one for each product.")

_BIND = """\
Stream    {stream}
Consumer  {consumer}
Pending   {pending}

Bind to it with the tenant's nats_url (under `tailrace dev`, in .tailrace/connection.json):

    connection = await nats.connect(nats_url)
    inbox = await connection.jetstream().pull_subscribe_bind("{consumer}", stream="{stream}")
    for message in await inbox.fetch(10, timeout=30):
        print(json.loads(message.data)["data"])
        await message.ack()"""


@app.command(sort_key=1)
async def add(
    name: str,
    /,
    *,
    topic: Literal["results", "approvals", "alerts"] = "results",
    agent: str | None = None,
    common: Common = DEFAULTS,
) -> None:
    """Make a consumer, which keeps its place while its product is offline.

    Args:
        name: The consumer's name, such as the product's.
        topic: Runs' results, approvals, or budget alerts.
        agent: Only this agent's results.
    """
    path = _path(name)
    async with common.connect() as client:
        made = await client.request("PUT", path, Consumer, body=NewConsumer(topic, agent))
    if common.json:
        print_json(made)
    else:
        pending = count(made.pending, "message")
        bind = _BIND.format(stream=made.stream, consumer=made.consumer, pending=pending)
        out.print(bind, soft_wrap=True)


@app.command(name="list", sort_key=2)
async def list_consumers(*, common: Common = DEFAULTS) -> None:
    """List the consumers, and how many messages each has yet to take."""
    async with common.connect() as client:
        common.show(await client.request("GET", "/v1/consumers", ConsumerList), _consumer_table)


@app.command(sort_key=3)
async def remove(name: str, /, *, common: Common = DEFAULTS) -> None:
    """Delete a consumer, and forget its place.

    Args:
        name: The consumer's name.
    """
    path = _path(name)
    async with common.connect() as client:
        await client.request("DELETE", path, NoneType)
    common.show({"removed": name}, lambda _: f"Removed {name}.")


def _path(name: str) -> str:
    if not names.CONSUMER.fullmatch(name):
        raise RequestError(
            f"{name!r} cannot name a consumer. Use up to 64 letters, digits, - and _, "
            "beginning with a letter or a digit."
        )
    return f"/v1/consumers/{name}"


def _consumer_table(found: ConsumerList) -> RenderableType:
    rows = ((each.consumer, each.stream, f"{each.pending:,}") for each in found.consumers)
    return table(("Consumer", "Stream", "Pending"), rows, empty="No consumers.")
