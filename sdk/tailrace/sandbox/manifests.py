"""The Kubernetes objects of a sandbox. No I/O."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tailrace.config import Settings
from tailrace.config.sandbox import KubernetesConfig
from tailrace.sandbox.contract import HOME, WORKSPACE, Command, NoSandbox
from tailrace.sandbox.session import limits_of, supervisor_argv

type Manifest = dict[str, Any]

LABELS = {"app.kubernetes.io/name": "tailrace-sandbox"}
CONTAINER = "sandbox"
SOCKET = "/tmp/.runner"
_SUPERVISOR_MB = 128


def job(settings: Settings, cluster: KubernetesConfig, name: str, command: Command) -> Manifest:
    """It holds neither the command nor its environment, which come later by the runner's stream."""
    limits = limits_of(settings, command)
    # The supervisor's own check comes first, and can name the limit. This one cannot be outrun.
    memory = {"memory": f"{limits.memory_mb + _SUPERVISOR_MB}Mi"}
    argv = (*supervisor_argv("python3"), SOCKET, str(cluster.start_timeout))
    container = {
        "name": CONTAINER,
        "image": cluster.image,
        "command": [word.replace("$", "$$") for word in argv],  # The kubelet expands $(NAME).
        "workingDir": WORKSPACE,
        "resources": {"requests": memory, "limits": memory},
        "volumeMounts": _mounts(Path(settings.sandbox.folder).resolve(), command),
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
    }
    pod = {
        **({"runtimeClassName": cluster.runtime_class} if cluster.runtime_class else {}),
        "restartPolicy": "Never",
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": 1,
        "dnsPolicy": "None",
        "dnsConfig": {"nameservers": ["127.0.0.1"]},
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": cluster.user,
            "runAsGroup": cluster.user,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "containers": [container],
        "volumes": [
            {"name": "workspaces", "persistentVolumeClaim": {"claimName": cluster.volume_claim}},
            {"name": "scratch", "emptyDir": {"sizeLimit": f"{limits.file_mb}Mi"}},
        ],
    }
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": name, "namespace": cluster.namespace, "labels": LABELS},
        "spec": {
            "backoffLimit": 0,
            "activeDeadlineSeconds": math.ceil(cluster.start_timeout + limits.seconds) + 10,
            "ttlSecondsAfterFinished": 60,
            "template": {"metadata": {"labels": LABELS}, "spec": pod},
        },
    }


def _mounts(root: Path, command: Command) -> list[Manifest]:
    def on_claim(folder: Path, at: str, *, read_only: bool) -> Manifest:
        if root not in folder.parents:
            raise NoSandbox(f"{folder} is not under sandbox.folder, so a Job cannot mount it.")
        inside = str(folder.relative_to(root))
        return {"name": "workspaces", "mountPath": at, "subPath": inside, "readOnly": read_only}

    folders, profile = command.folders, command.profile
    return [
        {"name": "scratch", "mountPath": "/tmp", "subPath": "tmp"},
        on_claim(folders.home, HOME, read_only=False),
        {"name": "scratch", "mountPath": WORKSPACE, "subPath": "empty", "readOnly": True}
        if profile == "no-tools"
        else on_claim(folders.files, WORKSPACE, read_only=profile == "read-only"),
    ]


def require_isolation(policies: list[Manifest], labels: Mapping[str, str]) -> None:
    """Policies add up, so it takes one that isolates the pod and none that opens it."""
    closed: set[str] = set()
    for policy in policies:
        spec = policy["spec"]
        if _selects(spec.get("podSelector", {}), labels):
            closed.update(spec["policyTypes"])
            if any(spec.get(direction.lower()) for direction in spec["policyTypes"]):
                raise NoSandbox(
                    f"The NetworkPolicy {policy['metadata']['name']} gives sandboxes a network. "
                    "Narrow its podSelector."
                )
    if closed != {"Ingress", "Egress"}:
        raise NoSandbox(
            "No NetworkPolicy denies all ingress and egress to pods labelled "
            "app.kubernetes.io/name=tailrace-sandbox. Apply the one in docs/sandbox.md."
        )


def _selects(selector: Manifest, labels: Mapping[str, str]) -> bool:
    def holds(term: Manifest) -> bool:
        value, values = labels.get(term["key"]), term.get("values", ())
        return {
            "In": value in values,
            "NotIn": value not in values,
            "Exists": value is not None,
            "DoesNotExist": value is None,
        }[term["operator"]]

    return selector.get("matchLabels", {}).items() <= labels.items() and all(
        map(holds, selector.get("matchExpressions", ()))
    )
