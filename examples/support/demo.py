"""Runs the support example on the whole stack, in a temporary copy, and stops it again."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from tailrace import TailraceError
from tailrace_cli.commands.providers import announcement, provider_with_key
from tailrace_cli.dev.command import DEV_READY
from tailrace_cli.dev.process import Process

TAILRACE = [sys.executable, "-m", "tailrace_cli"]

STEPS = (
    (
        "A customer asks for a refund. The card number is redacted before anything is stored.",
        "run support @ticket.json --user ada",
    ),
    (
        "The customer writes again. The order is the refund's key, so nothing is paid twice.",
        "run support 'A-1001 came broken. Where is my refund?' --user ada",
    ),
    ("Both runs are on the record, with what they cost.", "runs list"),
)


def environment() -> dict[str, str]:
    # Nothing that points at a real deployment may reach the demo's commands.
    variables = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("TAILRACE_") or name == "TAILRACE_NATS_SERVER"
    }
    variables["TAILRACE_SECRET_PAYMENTS"] = "test-token"
    provider = provider_with_key()
    if provider:
        variables["TAILRACE_MODELS__SMART__API"] = provider.api
        variables["TAILRACE_MODELS__SMART__MODEL"] = provider.model
    print(announcement(provider), flush=True)
    return variables


def show(project: Path, env: dict[str, str]) -> int:
    print("Starting NATS, Postgres and the services, as `tailrace dev` does...", flush=True)
    dev = Process(
        "tailrace dev",
        [*TAILRACE, "dev"],
        log=project / "dev.log",
        orphan_signal=signal.SIGTERM,
        cwd=project,
        env=env,
    )
    try:
        dev.wait_for(DEV_READY)
        for story, command in STEPS:
            print(f"\n# {story}\n$ tailrace {command}", flush=True)
            done = subprocess.run([*TAILRACE, *shlex.split(command)], cwd=project, env=env)
            if done.returncode:
                return done.returncode
        return 0
    finally:
        dev.stop()
        print("\nThe stack is stopped.", flush=True)


def main() -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with tempfile.TemporaryDirectory(prefix="tailrace-demo-") as folder:
            leftovers = shutil.ignore_patterns(".tailrace", "shop.db", "__pycache__")
            project = Path(folder)
            shutil.copytree(Path(__file__).parent, project, ignore=leftovers, dirs_exist_ok=True)
            return show(project, environment())
    except TailraceError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
