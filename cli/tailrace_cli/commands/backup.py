"""`tailrace backup` and `tailrace restore`."""

import asyncio
from pathlib import Path

from rich.console import Group, RenderableType

from tailrace.config_loader import configured_settings, load_settings
from tailrace.errors import ConfigError
from tailrace.project import find_config
from tailrace_cli.backup.manifest import verified
from tailrace_cli.backup.restoring import Restored, put_back, require_fit
from tailrace_cli.backup.saving import back_up
from tailrace_cli.commands.shared import Common, Flag
from tailrace_cli.commands.terminal import count, one_line, plain
from tailrace_cli.dev.servers_alone import dev_servers

_TO_ENTER_AGAIN = """\
Everything is stopped. What happened since {since:%F %T} UTC may be missing.
Start the services, closed to users, and enter again whatever came after that time:
  Spend        Lower each budget by what providers have billed since (tailrace budget set).
  Erasures     Erase those users again, and forget again what they had had forgotten.
  Revocations  Revoke keys, and disable tenants and rotate their passwords, again.
  Changes      To budgets, policies, schedules and stop switches; and cancelled runs.
Then run `tailrace resume --all`. Work from before now asks before each write, since it may
have made that write already: see `tailrace approvals list`."""


def backup(folder: Path, /, *, json: Flag = False) -> None:
    """Copy every stream and schema to a new folder. The services go on meanwhile.

    It holds users' data and credentials, unencrypted.

    Args:
        folder: It must not exist yet.
        json: Print JSON.
    """
    with dev_servers(find_config(), must_start=False):
        made = asyncio.run(back_up(load_settings(), folder))
    summary = {
        "folder": str(folder),
        "began_at": made.began_at,
        "streams": len(made.streams),
        "tables": sum(len(schema.tables) for schema in made.schemas),
        "bytes": sum((folder / name).stat().st_size for name in made.files),
    }
    said = "Backed up {streams} streams and {tables} tables to {folder} ({bytes:,} bytes)."
    Common(json=json).show(summary, lambda _: one_line(said.format_map(summary)))


def restore(
    folder: Path, /, *, check: Flag = False, copy: Flag = False, json: Flag = False
) -> None:
    """Put a backup into an empty NATS and Postgres, while no service runs.

    Args:
        folder: One that `tailrace backup` made.
        check: Only see that the backup is whole, and fits this release and configuration.
        copy: The original goes on running, so leave what it has in Qdrant and Redis.
        json: Print JSON.
    """
    common, manifest = Common(json=json), verified(folder)
    require_fit(manifest, configured := configured_settings())
    if check:
        said = f"The backup of {manifest.began_at:%F %T} UTC is whole, and can be restored."
        common.show({"ok": True, "began_at": manifest.began_at}, lambda _: plain(said))
        return
    if (config := find_config()) is None and configured.nats_url is None:
        raise ConfigError(
            "There is nowhere to restore to. Run this in a project's folder, "
            "or set TAILRACE_NATS_URL and TAILRACE_POSTGRES_URL."
        )
    with dev_servers(config, must_start=True):
        restored = asyncio.run(put_back(load_settings(), manifest, folder, is_copy=copy))
    common.show(restored, lambda _: _report(restored))


def _report(restored: Restored) -> RenderableType:
    lines = [f"Restored, with {count(restored.unfinished_runs, 'unfinished run')}."]
    if restored.held_deliveries:
        lines.append(
            f"Outgoing webhooks that may have been sent since ({restored.held_deliveries:,}) are "
            "marked as failed. `tailrace webhooks` lists and resends them."
        )
    if restored.unreadable_runs:
        lines.append(f"These journals cannot be read: {', '.join(restored.unreadable_runs)}.")
    lines.append(_TO_ENTER_AGAIN.format(since=restored.lost_since))
    return Group(*map(plain, lines))
