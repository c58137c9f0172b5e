"""The `[sandbox]` section."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from tailrace.config.base import Count, Seconds, Section
from tailrace.egress_rules import rule_from

type ProfileName = Literal["no-tools", "read-only", "workspace-write"]

_WEB_PORTS = (80, 443)


def host_and_ports(entry: str) -> tuple[str, tuple[int, ...]]:
    """Read one entry of a network allowlist, or raise ValueError."""
    host, colon, port = entry.lower().partition(":")
    rule_from(host)
    if "/" in host or (colon and not (port.isascii() and port.isdigit() and 0 < int(port) < 65536)):
        raise ValueError('write one host, with a port if it is not 80 or 443: "example.com:8443"')
    return host.removesuffix("."), (int(port),) if colon else _WEB_PORTS


def _destination(entry: str) -> str:
    host_and_ports(entry)
    return entry


AbsolutePath = Annotated[str, Field(pattern=r"^/[^\x00]+$")]
KubernetesName = Annotated[str, Field(pattern=r"^[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?$")]


class SandboxLimits(Section):
    seconds: Seconds = 1800
    memory_mb: Count = 2048
    """For all of a command's processes together."""
    processes: Count = 512
    """Threads count too."""
    output_mb: Count = 32
    """Standard output and standard error together."""
    file_mb: Count = 1024
    """The largest file that a command may write, and the size of its /tmp."""


class KubernetesConfig(Section):
    image: str
    """It needs python3 (3.11 or later), and whatever commands will run."""
    namespace: KubernetesName
    volume_claim: KubernetesName
    """The claim that the runner has mounted at `sandbox.folder`."""
    runtime_class: KubernetesName | Literal[""] = "gvisor"
    """Empty for the cluster's default runtime."""
    user: Count = 10001
    """The runner's own user id, since both write the workspace."""
    start_timeout: Seconds = 120
    api_url: str = "https://kubernetes.default.svc"
    account_folder: AbsolutePath = "/var/run/secrets/kubernetes.io/serviceaccount"
    """Holds the runner's `token`, and the cluster's `ca.crt`."""


class SandboxConfig(Section):
    folder: str = ".tailrace/workspaces"
    limits: SandboxLimits = Field(default_factory=SandboxLimits)
    network: dict[ProfileName, tuple[Annotated[str, AfterValidator(_destination)], ...]] = {}
    """The hosts that each profile may reach."""
    mounts: tuple[AbsolutePath, ...] = ()
    """Shown read-only, each at its own path."""
    path: tuple[AbsolutePath, ...] = ()
    """Searched for programs, before the system's folders."""
    pass_env: tuple[str, ...] = ()
    """The only variables of the runner's that a command gets."""
    local_repositories: tuple[AbsolutePath, ...] = ()
    """Folders under which a repository may be named by its path."""
    git_timeout: Seconds = 300
    checkpoint_mb: Count = 100
    """The most new content in one checkpoint."""
    kubernetes: KubernetesConfig | None = None
    """Run commands as Jobs, and not under bubblewrap."""

    @model_validator(mode="after")
    def _mounts_are_local(self) -> Self:
        if self.kubernetes and self.mounts:
            raise ValueError("a Job cannot see the runner's files, so put mounts in its image")
        return self
