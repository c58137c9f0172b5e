"""Git, run outside the sandbox, on a directory that only the runner can reach."""

import asyncio
import base64
import os
import signal
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path

from tailrace.config import Settings
from tailrace.egress.addresses import INTERNAL, kind_of
from tailrace.egress.policy import EgressDenied, EgressPolicy, host_of
from tailrace.egress.resolving import checked_addresses
from tailrace.errors import AccessDenied, ConfigError, Unavailable
from tailrace.sandbox.contract import MB
from tailrace.sandbox.repository import Repository

_MAX_OUTPUT = 128 * MB
_CONFIG = {
    "core.hooksPath": "/dev/null",
    "core.fsmonitor": "false",
    "gc.auto": "0",
    "maintenance.auto": "false",
    "fetch.recurseSubmodules": "false",
    "http.followRedirects": "false",  # The token, and the egress policy's verdict, are for one URL.
    "protocol.allow": "never",
}
# These outrank any .gitattributes, so files are checked out just as they are stored.
_RAW_FILES = "* -text -eol -filter -ident -working-tree-encoding !diff\n"


class GitFailed(Unavailable):
    """A git command failed. One that talks to the server may still have had its effect."""


class Git:
    def __init__(self, settings: Settings, tenant: str, repository: Repository, folder: Path):
        self._settings, self._tenant = settings, tenant
        self._repository, self._folder = repository, folder

    async def init(self) -> None:
        await self("init", "--quiet", "--bare", "--template=")
        (self._folder / "info").mkdir()
        (self._folder / "info" / "attributes").write_text(_RAW_FILES)

    async def remote(self, action: str, *options: str, refs: list[str]) -> bytes:
        url = self._repository.url
        config = self._local_access() if self._repository.is_local else await self._web_access()
        return await self(action, *options, "--", url, *refs, config=config)

    async def __call__(
        self, *words: str, stdin: bytes = b"", config: dict[str, str] | None = None
    ) -> bytes:
        child = await self._spawn(words, {**_CONFIG, **(config or {})})
        assert child.stdin and child.stdout and child.stderr
        if not child.stdin.is_closing():  # Git may have ended already, and uvloop would raise.
            child.stdin.write(stdin)
        child.stdin.close()
        try:
            async with asyncio.timeout(self._settings.sandbox.git_timeout):
                output, errors = await asyncio.gather(_read(child.stdout), _read(child.stderr))
                await child.wait()
        except TimeoutError:
            raise GitFailed(f"git {words[0]} took longer than sandbox.git_timeout.") from None
        finally:
            if child.returncode is None:
                with suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGKILL)
                await child.wait()
        if child.returncode:
            said = " ".join(errors[-1000:].decode(errors="replace").split())
            raise GitFailed(f"git {words[0]} failed: {''.join(filter(str.isprintable, said))}")
        return output

    async def _spawn(
        self, words: tuple[str, ...], config: dict[str, str]
    ) -> asyncio.subprocess.Process:
        # Settings travel in the environment, which unlike arguments only this user can read.
        env = {
            **{k: v for k in ("PATH", "GIT_SSL_CAINFO") if (v := os.environ.get(k))},
            "GIT_DIR": str(self._folder),
            "GIT_CONFIG_NOSYSTEM": "1",
            "GIT_CONFIG_GLOBAL": "/dev/null",
            "GIT_ATTR_NOSYSTEM": "1",
            "GIT_TERMINAL_PROMPT": "0",
            "HOME": "/dev/null",  # Or curl reads .netrc.
            "GIT_CONFIG_COUNT": str(len(config)),
        }
        for position, (key, value) in enumerate(config.items()):
            env |= {f"GIT_CONFIG_KEY_{position}": key, f"GIT_CONFIG_VALUE_{position}": value}
        pipe = asyncio.subprocess.PIPE
        try:
            return await asyncio.create_subprocess_exec(
                *("setpriv", "--pdeathsig", "KILL", "git", *words),
                stdin=pipe,
                stdout=pipe,
                stderr=pipe,
                env=env,
                cwd=self._folder.parent,
                start_new_session=True,
            )
        except FileNotFoundError as error:
            raise ConfigError("A workspace needs Linux, with util-linux and git.") from error

    def _local_access(self) -> dict[str, str]:
        path = Path(self._repository.url).resolve()
        allowed = [Path(folder).resolve() for folder in self._settings.sandbox.local_repositories]
        # Git would honour the hooks of a repository that a sandbox had made.
        is_workspace = path.is_relative_to(Path(self._settings.sandbox.folder).resolve())
        if is_workspace or not any(map(path.is_relative_to, allowed)):
            raise AccessDenied(f"{self._repository.url} is not in sandbox.local_repositories.")
        return {"protocol.file.allow": "always"}

    async def _web_access(self) -> dict[str, str]:
        policy = EgressPolicy.of(self._settings, self._tenant)
        url = policy.check_url(self._repository.url)
        try:
            addresses = await checked_addresses(policy, host_of(url), url.port or 0)
        except OSError as error:
            raise GitFailed(f"{host_of(url)} cannot be looked up: {error}") from error
        if url.scheme == "http" and any(kind_of(ip_address(a)) not in INTERNAL for a in addresses):
            raise EgressDenied(f"{host_of(url)} is public, so its repository needs https.")
        pinned = ",".join(f"[{each}]" if ":" in each else each for each in addresses)
        config = {
            f"protocol.{url.scheme}.allow": "always",
            "http.curloptResolve": f"{url.raw_host}:{url.port}:{pinned}",
            # So that git's helper ends even if the runner is killed while the server is silent.
            "http.lowSpeedLimit": "1",
            "http.lowSpeedTime": "60",
        }
        if self._repository.token is not None:
            pair = f"{self._repository.user}:{await self._repository.token()}"
            config["http.extraHeader"] = (
                f"Authorization: Basic {base64.b64encode(pair.encode()).decode()}"
            )
        return config


async def _read(stream: asyncio.StreamReader) -> bytes:
    whole = bytearray()
    while data := await stream.read(MB):
        whole += data
        if len(whole) > _MAX_OUTPUT:
            raise GitFailed(f"git wrote more than {_MAX_OUTPUT // MB} MiB.")
    return bytes(whole)
