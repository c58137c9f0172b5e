"""The chart, installed as processes: three NATS nodes, Postgres, and the services, all over TLS."""

import json
import os
import secrets
import subprocess
import sys
import sysconfig
from collections import defaultdict
from pathlib import Path

import pytest

from tailrace_cli.dev.nats_server import NatsServer
from tailrace_cli.dev.ports import LOOPBACK, free_port
from tailrace_cli.services import WITH_SCHEMAS
from tests.deploy.certificates import issue, postgres_with_tls
from tests.deploy.chart import dependency, nats_pod, render
from tests.deploy.kubelet import Kubelet
from tests.support.deployment import REPOSITORY
from tests.support.servers import merged, new_nats_server

UV = REPOSITORY / "scripts/uv"


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install_wheel(folder):
    """Its `bin`. The dependencies are this environment's, but the checkout is out of its sight."""
    run(UV, "build", "--wheel", "--python", sys.executable, "--out-dir", folder, cwd=REPOSITORY)
    [wheel], venv = folder.glob("*.whl"), folder / "venv"
    run(UV, "venv", "--python", sys.executable, venv, cwd=REPOSITORY)
    run(UV, "pip", "install", "--python", venv, "--no-deps", wheel, cwd=REPOSITORY)
    [packages] = venv.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    found = run(venv / "bin/python", "-I", "-c", "import tailrace; print(tailrace.__file__)")
    assert found.startswith(str(packages))
    return venv / "bin"


def recent_nats_server(folder):
    if (installed := new_nats_server(folder)).version >= (2, 11):
        return installed.binary
    fetch = [REPOSITORY / "scripts/debian-nats", "sid"]
    if (fetched := subprocess.run(fetch, capture_output=True, text=True)).returncode:
        pytest.skip(f"No nats-server 2.11 or later: {fetched.stderr}")
    return fetched.stdout.strip()


class Installation:
    def __init__(self, folder, closing):
        self._nats_server = recent_nats_server(folder / "unused")
        self._programs = install_wheel(folder / "image")
        self._project = folder / "shop"
        run(self._programs / "tailrace", "init", self._project, env={})
        self.files = issue(folder / "certificates")
        store = defaultdict(secrets.token_hex)
        store |= {f"tailrace-{part}": Path(file).read_text() for part, file in self.files.items()}
        images = {"shop:1.0.0": self._project, "busy:1": Path(__file__).with_name("busy")}
        self.kubelet = Kubelet(folder, self._programs, store, images)
        self._postgres = closing.enter_context(postgres_with_tls(folder / "postgres", self.files))
        closing.callback(self.kubelet.close)
        self._ports = {
            f"nats-{n}": {use: free_port() for use in ("clients", "cluster", "monitor")}
            for n in range(dependency("nats")["config"]["cluster"]["replicas"])
        }
        self.monitors = {name: f"{LOOPBACK}:{p['monitor']}" for name, p in self._ports.items()}
        self._values = {
            "config": {
                "models": {"smart": {"api": "scripted", "model": "script:pretend"}},
            },
            "nats": {
                "host": LOOPBACK,
                "port": self._ports["nats-0"]["clients"],
                "tls": {"enabled": True, "ca": "ca", "cert": "cert", "key": "key"},
            },
            "postgres": {
                "host": LOOPBACK,
                "port": self._postgres.port,
                "database": "postgres",
                "tls": {"enabled": True, "ca": "ca"},
            },
            "qdrant": {"enabled": False},
            "tracing": {"endpoint": ""},
        }
        self._nats_pods = []
        self.services = {}

    def start(self):
        self.upgrade()
        self._make_roles()
        self._start_nats()
        self.services = {name: self.kubelet.start(name) for name in WITH_SCHEMAS}

    def upgrade(self, **values):
        """The files that NATS's pods have mounted follow, as they would."""
        self._values = merged(self._values, values)
        self.kubelet.manifests = render("example", **self._values)
        for pod in self._nats_pods:
            self.kubelet.mount(pod)

    def _make_roles(self):
        sql = run(self._programs / "tailrace", "setup", "postgres", cwd=self._project, env={})
        store = self.kubelet.store
        passwords = (f"--set={s}_password={store[f'tailrace-postgres-{s}']}" for s in WITH_SCHEMAS)
        owner = self._postgres.url.replace("disable", "require")
        run("psql", "--set=ON_ERROR_STOP=1", *passwords, owner, input=sql)

    def _start_nats(self):
        self._nats_pods = pods = [self.kubelet.pod(nats_pod()) for _ in self._ports]
        for first in [self.kubelet.run(pod, *pod.spec["initContainers"]) for pod in pods]:
            assert first.wait() == 0, first.output()
        for name, pod in zip(self._ports, pods, strict=True):
            config = Path(pod.local("/etc/nats-config/nats.conf"))
            config.parent.mkdir()
            config.write_text(self._nats_own_config(name, pod))
            pod.process = self.kubelet.spawn(name, [self._nats_server, "--config", config])
        for pod in pods:
            pod.process.wait_for(NatsServer.ready_line)
            self.kubelet.run(pod, pod.spec["containers"][1])

    def _nats_own_config(self, name, pod):
        """The part that NATS's own chart writes: names, addresses and the include."""
        ports, files = self._ports[name], self.files
        tls = {"ca_file": files["ca"], "cert_file": files["cert"], "key_file": files["key"]}
        config = {
            "server_name": name,
            "listen": f"{LOOPBACK}:{ports['clients']}",
            "http": self.monitors[name],
            "pid_file": pod.local("/var/run/nats/nats.pid"),
            "tls": tls | {"verify": True},
            "cluster": {
                "name": "nats",
                "listen": f"{LOOPBACK}:{ports['cluster']}",
                "no_advertise": True,
                "routes": [f"tls://{LOOPBACK}:{each['cluster']}" for each in self._ports.values()],
                "tls": tls,
            },
        }
        lines = [f"{key}: {json.dumps(value)}" for key, value in config.items()]
        included = dependency("nats")["config"]["merge"]["$include"]
        return os.linesep.join([f"include {included};", *lines])
