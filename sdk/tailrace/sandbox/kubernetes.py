"""A sandbox as a Kubernetes Job. The pod has no network: all travels by one `exec` stream."""

import asyncio
import logging
import secrets
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import aiohttp

from tailrace.config import Settings
from tailrace.config.sandbox import KubernetesConfig
from tailrace.errors import TailraceError, Unavailable
from tailrace.sandbox import manifests
from tailrace.sandbox.contract import Command, NoSandbox, Process
from tailrace.sandbox.link import Link
from tailrace.sandbox.manifests import Manifest
from tailrace.sandbox.session import Session

log = logging.getLogger("tailrace")

_PROTOCOL = "v4.channel.k8s.io"
_STDIN, _STDOUT = b"\x00", b"\x01"
_POLL_SECONDS = 0.25
_HOPELESS = (
    "ImagePullBackOff",
    "InvalidImageName",
    "ErrImageNeverPull",
    "CreateContainerConfigError",
)

# Joins the exec stream to the supervisor's socket, and ends with either.
_RELAY = """
import os, socket, sys, threading, time
link = socket.socket(socket.AF_UNIX)
while link.connect_ex(sys.argv[1]):
    time.sleep(0.02)
def copy(read, write):
    try:
        while data := read(65536):
            write(data)
    finally:
        os._exit(0)
def output(data):
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()
threading.Thread(target=copy, args=(link.recv, output)).start()
copy(sys.stdin.buffer.read1, link.sendall)
"""


class KubernetesJobs:
    def __init__(self, settings: Settings, cluster: KubernetesConfig) -> None:
        self._settings, self._cluster = settings, cluster

    @asynccontextmanager
    async def start(self, command: Command) -> AsyncIterator[Process]:
        name = f"tailrace-sandbox-{secrets.token_hex(8)}"
        job = manifests.job(self._settings, self._cluster, name, command)
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(30)) as http:
            api = _Api(http, self._cluster)
            policies = (await api.call("GET", "networking.k8s.io/v1", "networkpolicies"))["items"]
            manifests.require_isolation(policies, manifests.LABELS)
            try:
                await api.call("POST", "batch/v1", "jobs", json=job)
                pod = (await self._running_pod(api, name))["metadata"]
                manifests.require_isolation(policies, pod["labels"])  # Others have added labels.
                async with self._session(await api.exec(pod["name"]), command) as session:
                    yield session
            finally:
                await api.delete_job(name)

    async def _running_pod(self, api: "_Api", job: str) -> Manifest:
        selector = {"labelSelector": f"batch.kubernetes.io/job-name={job}"}
        why = "it has no pod; see the Job's events, and check the runtime class and quotas"
        with suppress(TimeoutError):
            async with asyncio.timeout(self._cluster.start_timeout):
                while True:
                    for pod in (await api.call("GET", "v1", "pods", params=selector))["items"]:
                        phase, why = pod["status"]["phase"], _trouble(pod["status"])
                        if phase == "Running":
                            running: Manifest = pod
                            return running
                        if phase != "Pending" or why.startswith(_HOPELESS):
                            raise NoSandbox(f"The Job {job} cannot start: {why}.")
                    await asyncio.sleep(_POLL_SECONDS)
        raise Unavailable(f"The Job {job} did not start within start_timeout: {why}.")

    @asynccontextmanager
    async def _session(
        self, stream: aiohttp.ClientWebSocketResponse, command: Command
    ) -> AsyncIterator[Session]:
        reader, complaints = asyncio.StreamReader(), bytearray()

        async def receive() -> None:
            try:
                async for message in stream:
                    if message.type is not aiohttp.WSMsgType.BINARY:
                        break
                    if message.data[:1] == _STDOUT:
                        reader.feed_data(message.data[1:])
                        await asyncio.sleep(0)  # The link empties the reader, or ends.
                    elif len(complaints) < 2000:
                        complaints.extend(message.data[1:2000])
            finally:
                reader.feed_eof()

        async def kill() -> None:
            receiving.cancel()
            await stream.close()

        async def why_not() -> str:
            return complaints.decode(errors="replace").strip() or "the pod closed its stream"

        receiving = asyncio.create_task(receive())
        link = Link(reader, lambda data: stream.send_bytes(_STDIN + data))
        session = Session(self._settings, command, link, kill)
        try:
            # No RLIMIT_NPROC: it would be shared by every pod of this user on the node.
            async with session.running({}, why_not):
                yield session
        finally:
            await kill()


def _trouble(status: Manifest) -> str:
    states = [
        state for each in status.get("containerStatuses", ()) for state in each["state"].values()
    ]
    unmet = [each for each in status.get("conditions", ()) if each["status"] == "False"]
    for each in (*states, *unmet, status):
        if "reason" in each:
            return f"{each['reason']} {each.get('message', '')}".strip()
    return f"its pod is {status['phase']}"


class _Api:
    def __init__(self, http: aiohttp.ClientSession, cluster: KubernetesConfig) -> None:
        self._http, self._cluster = http, cluster
        self._account = Path(cluster.account_folder)
        try:
            self._tls = ssl.create_default_context(cafile=self._account / "ca.crt")
            self._headers()
        except OSError as error:
            raise NoSandbox(
                f"{self._account} needs the runner's service account token and ca.crt: {error}"
            ) from error

    async def call(self, method: str, version: str, path: str, **options: Any) -> Manifest:
        try:
            async with self._http.request(
                method, self._url(version, path), headers=self._headers(), ssl=self._tls, **options
            ) as response:
                if not response.ok:
                    raise _refusal(response.status, (await response.text())[:600])
                answer: Manifest = await response.json()
                return answer
        except (aiohttp.ClientError, TimeoutError) as error:
            raise Unavailable(f"Kubernetes did not answer: {error}") from error

    async def exec(self, pod: str) -> aiohttp.ClientWebSocketResponse:
        argv = ("python3", "-I", "-S", "-c", _RELAY, manifests.SOCKET)
        try:
            return await self._http.ws_connect(
                self._url("v1", f"pods/{pod}/exec"),
                params=[
                    ("container", manifests.CONTAINER),
                    *((stream, "true") for stream in ("stdin", "stdout", "stderr")),
                    *(("command", word) for word in argv),
                ],
                protocols=[_PROTOCOL],
                headers=self._headers(),
                ssl=self._tls,
            )
        except aiohttp.WSServerHandshakeError as error:
            raise _refusal(error.status, "pods/exec") from None  # The error holds the token.
        except (aiohttp.ClientError, TimeoutError) as error:
            raise Unavailable(f"Kubernetes did not answer: {error}") from error

    async def delete_job(self, name: str) -> None:
        # It does not wait, so a pod that is stopped early may outlast its block by a moment.
        try:  # By default a Job's pods outlive it.
            await self.call(
                "DELETE", "batch/v1", f"jobs/{name}", params={"propagationPolicy": "Background"}
            )
        except TailraceError as error:
            log.warning("The Job %s, if it exists, is left to expire. %s", name, error)

    def _url(self, version: str, path: str) -> str:
        root = "api" if version == "v1" else "apis"
        cluster = self._cluster
        return f"{cluster.api_url}/{root}/{version}/namespaces/{cluster.namespace}/{path}"

    def _headers(self) -> dict[str, str]:
        """The kubelet rotates the token, so it is read each time."""
        return {"authorization": f"Bearer {(self._account / 'token').read_text().strip()}"}


def _refusal(status: int, detail: str) -> TailraceError:
    kind = Unavailable if status == 429 or status >= 500 else NoSandbox
    return kind(f"Kubernetes answered {status}: {detail}")
