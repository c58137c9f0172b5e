"""`tailrace doctor`."""

import sys
from dataclasses import replace

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from tailrace.client.address import Directory, from_environment
from tailrace.config_loader import configured_settings, load_settings
from tailrace.project import FILE_NAME, find_config, project_root
from tailrace.secret_store import hide_configured
from tailrace_cli.commands.checkup import Checkup, Finding, check_programs, check_project
from tailrace_cli.commands.checkup_servers import check_gateway, check_nats, check_postgres
from tailrace_cli.commands.shared import DEFAULTS, Common
from tailrace_cli.commands.terminal import one_line, plain

_STYLES = {"ok": "green", "warning": "yellow", "failed": "bold red", "skipped": "dim"}


async def doctor(*, common: Common = DEFAULTS) -> None:
    """Check the configuration, keys, prices, agents, servers and runners, and say what to mend.

    It calls no model and changes nothing. Exits with 1 if a check fails.
    """
    checkup = Checkup()
    with checkup.trying("configuration"):
        await _examine(checkup, common)
    common.show({"checks": checkup.findings}, lambda found: _table(found["checks"]))
    if any(each.verdict == "failed" for each in checkup.findings):
        sys.exit(1)


async def _examine(checkup: Checkup, common: Common) -> None:
    config, url = find_config(), from_environment()[0]
    dev = Directory.of_dev(url)
    # What a `tailrace dev` recorded says nothing of another deployment, nor once it has stopped.
    settings = load_settings() if dev else configured_settings()
    hide_configured(settings)
    if config:
        checkup.note("configuration", "ok", str(config))
    else:
        checkup.note("configuration", "warning", f"No {FILE_NAME} is here. Try: tailrace init")
    await check_project(checkup, settings, project_root())

    own = settings.for_service("gateway")
    has_gateway = dev or url or settings.gateway.url
    if not (has_gateway or own.nats_url or own.postgres_url):
        check_programs(checkup)
        checkup.note("deployment", "warning", "None is running or configured. Try: tailrace dev")
        return
    if own.postgres_url:
        await check_postgres(checkup, own.postgres_url.get_secret_value())
    else:
        checkup.note("Postgres", "skipped", "postgres_url is not set here.")
    if own.nats_url:
        await check_nats(checkup, settings, own.nats_url.get_secret_value())
    else:
        checkup.note("NATS and runners", "skipped", "nats_url is not set here.")
    if not has_gateway:
        checkup.note("gateway", "skipped", "Neither TAILRACE_URL nor gateway.url is set.")
    elif common.tenant or from_environment()[1]:
        await check_gateway(checkup, common)
    else:  # Any tenant can show that the services answer.
        await check_gateway(checkup, replace(common, tenant=next(iter(settings.tenants), None)))


def _table(findings: list[Finding]) -> RenderableType:
    grid = Table.grid(padding=(0, 2))
    for overflow in ("ignore", "ignore", "fold"):
        grid.add_column(no_wrap=overflow == "ignore", overflow=overflow)
    for each in findings:
        verdict = Text(each.verdict, _STYLES[each.verdict])
        grid.add_row(verdict, one_line(each.check), plain(each.detail))
    return grid
