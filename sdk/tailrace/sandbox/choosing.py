"""Which sandbox a deployment has."""

from tailrace.config import Settings
from tailrace.sandbox.bubblewrap import Bubblewrap
from tailrace.sandbox.contract import Sandbox
from tailrace.sandbox.kubernetes import KubernetesJobs


def sandbox_for(settings: Settings) -> Sandbox:
    """The configured one, or raise NoSandbox. Nothing ever runs without one."""
    cluster = settings.sandbox.kubernetes
    return KubernetesJobs(settings, cluster) if cluster else Bubblewrap(settings)
