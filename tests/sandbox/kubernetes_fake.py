"""An API server that knows the five calls a sandbox makes, and refuses what a real one would.

Its pods really run, under bubblewrap, with the mounts and the command of their manifest.
"""

import asyncio
import functools
import json
import re
import ssl
import subprocess
import sys
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import kubernetes_validate
from aiohttp import web

from tailrace.sandbox.manifests import LABELS

NAMESPACE, CLAIM, TOKEN = "agents", "workspaces", "the-runners-own-token"
KUBERNETES = "1.33"


def network_policy(namespace):
    """What must be applied before a sandbox will start: its pods have no network at all."""
    return {
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": {"name": "tailrace-sandbox", "namespace": namespace},
        "spec": {"podSelector": {"matchLabels": LABELS}, "policyTypes": ["Ingress", "Egress"]},
    }


def validate(manifest):
    kubernetes_validate.validate(manifest, KUBERNETES, strict=True)


@functools.cache
def _validate_shape(text):
    validate(json.loads(text))


def failure(kind, message):
    status = {"kind": "Status", "status": "Failure", "message": message, "code": kind.status_code}
    return kind(text=json.dumps(status), content_type="application/json")


class FakeCluster:
    def __init__(self, folder, volume):
        self.folder, self.volume = folder, volume
        self.policies = [network_policy(NAMESPACE)]
        self.waiting = None
        """Why containers do not start."""
        self.submitted, self.jobs, self.pods = [], {}, {}

    @asynccontextmanager
    async def serving(self, account):
        @web.middleware
        async def authenticate(request, handler):
            if request.headers.get("authorization") != f"Bearer {TOKEN}":
                raise failure(web.HTTPUnauthorized, "Unauthorized")
            return await handler(request)

        app, here = web.Application(middlewares=[authenticate]), f"namespaces/{NAMESPACE}"
        app.router.add_get(f"/apis/networking.k8s.io/v1/{here}/networkpolicies", self._policies)
        app.router.add_post(f"/apis/batch/v1/{here}/jobs", self._create)
        app.router.add_delete(f"/apis/batch/v1/{here}/jobs/{{name}}", self._delete)
        app.router.add_get(f"/api/v1/{here}/pods", self._list)
        app.router.add_get(f"/api/v1/{here}/pods/{{name}}-abcde/exec", self._exec)
        tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        tls.load_cert_chain(account / "ca.crt", account / "server.key")
        runner = web.AppRunner(app, shutdown_timeout=1)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls).start()
        try:
            yield f"https://127.0.0.1:{runner.addresses[0][1]}"
        finally:
            for pod in self.pods.values():
                await _end(pod)
            await runner.cleanup()

    async def _policies(self, request):
        return web.json_response({"kind": "NetworkPolicyList", "items": self.policies})

    async def _create(self, request):
        job = await request.json()
        name = job["metadata"]["name"]
        if not re.fullmatch(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", name) or name in self.jobs:
            raise failure(web.HTTPUnprocessableEntity, "metadata.name is invalid or taken")
        # Validation is slow, and most Jobs differ only in these.
        _validate_shape(re.sub(r'"tailrace-[^"]+"|"\d+Mi"', '"1"', json.dumps(job)))
        pod = job["spec"]["template"]["spec"]
        if pod.get("runtimeClassName", "gvisor") != "gvisor":
            raise failure(web.HTTPForbidden, "RuntimeClass not found")
        self.submitted.append(job)
        self.jobs[name] = job
        if not self.waiting:
            command = [word.replace("$$", "$") for word in pod["containers"][0]["command"]]
            self.pods[name] = await self._run(name, command, stdin=subprocess.DEVNULL)
        return web.json_response(job, status=201)

    async def _run(self, name, command, **streams):
        pod = self.jobs[name]["spec"]["template"]["spec"]
        (container,), volumes = pod["containers"], {v["name"]: v for v in pod["volumes"]}
        options = ["--unshare-all", "--cap-drop", "ALL", "--as-pid-1", "--die-with-parent"]
        options += ["--proc", "/proc", "--dev", "/dev"]
        for path in ("/usr", "/bin", "/lib", "/lib64", "/etc/alternatives", sys.base_prefix):
            options += ["--ro-bind-try", path, path]
        for mount in container["volumeMounts"]:
            claim = volumes[mount["name"]].get("persistentVolumeClaim")
            assert claim in (None, {"claimName": CLAIM})
            assert not re.search(r"^/|\.\.", mount["subPath"])
            source = (self.volume if claim else self.folder / name) / mount["subPath"]
            source.mkdir(parents=True, exist_ok=True)
            options += ["--ro-bind" if mount.get("readOnly") else "--bind", source]
            options += [mount["mountPath"]]
        if container["securityContext"]["readOnlyRootFilesystem"]:
            options += ["--remount-ro", "/"]
        assert command[0] == "python3"
        options += ["--chdir", container["workingDir"], PYTHON, *command[1:]]
        return await asyncio.create_subprocess_exec("bwrap", *options, **streams)

    async def _list(self, request):
        label, _, name = request.query["labelSelector"].partition("=")
        assert label == "batch.kubernetes.io/job-name"
        labels = {**self.jobs[name]["spec"]["template"]["metadata"]["labels"], label: name}
        state = {"waiting": {"reason": self.waiting}} if self.waiting else {"running": {}}
        status = {
            "phase": "Pending" if self.waiting else "Running",
            "containerStatuses": [{"state": state}],
        }
        pod = {"metadata": {"name": f"{name}-abcde", "labels": labels}, "status": status}
        return web.json_response({"kind": "PodList", "items": [pod]})

    async def _exec(self, request):
        stream, query = web.WebSocketResponse(protocols=["v4.channel.k8s.io"]), request.query
        if stream.can_prepare(request).protocol is None or query["container"] != "sandbox":
            raise failure(web.HTTPBadRequest, "Upgrade request required")
        assert query["stdin"] == query["stdout"] == "true" and "tty" not in query
        await stream.prepare(request)
        await stream.send_bytes(b"\x01")  # A real server opens with an empty message.
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        child = await self._run(request.match_info["name"], query.getall("command"), **pipes)

        async def send():
            with suppress(ConnectionError):
                while data := await child.stdout.read(32768):
                    await stream.send_bytes(b"\x01" + data)
                await stream.close()

        sending = asyncio.create_task(send())
        try:
            async for message in stream:
                assert message.data[0] == 0
                child.stdin.write(message.data[1:])
        finally:
            child.stdin.close()
            sending.cancel()
            await child.communicate()
        return stream

    async def _delete(self, request):
        name = request.match_info["name"]
        if self.jobs.pop(name, None) is None:
            raise failure(web.HTTPNotFound, f'jobs.batch "{name}" not found')
        if name in self.pods and request.query.get("propagationPolicy", "Orphan") != "Orphan":
            await _end(self.pods.pop(name))
        return web.json_response({"kind": "Status", "status": "Success"})


PYTHON = Path(sys.executable).resolve()


async def _end(process):
    with suppress(ProcessLookupError):
        process.kill()
    await process.wait()
