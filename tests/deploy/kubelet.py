"""Runs rendered containers as processes, doing the part of the kubelet and of External Secrets.

Commands, variables and files are as rendered, but for what a container would have to itself: a
mount's path moves under the pod's folder, a port becomes a free one, and 0.0.0.0 becomes loopback.
"""

import re
import shutil
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

from tailrace_cli.dev.ports import LOOPBACK, free_port
from tailrace_cli.dev.process import Process

_PATH = re.compile(r"""(?<![^\s"'=])/(?:app|data|etc|var)(?![^/\s"'])""")


def get(url):
    """The status and the body; 0 if nothing listens."""
    try:
        with build_opener(ProxyHandler({})).open(url, timeout=10) as answer:
            return answer.status, answer.read().decode()
    except HTTPError as error:
        return error.code, error.read().decode()
    except OSError:
        return 0, ""


def _expanded(text, env):
    return re.sub(r"\$\((\w+)\)", lambda found: env[found[1]], text)


@dataclass
class Pod:
    spec: dict
    root: Path
    ports: dict = field(default_factory=dict)
    process: Process = None

    def local(self, text):
        return _PATH.sub(lambda found: f"{self.root}{found[0]}", text)

    def url(self, port):
        return f"http://{LOOPBACK}:{self.ports[port]}"

    def probe(self, kind):
        asked = self.spec["containers"][0][f"{kind}Probe"]["httpGet"]
        return get(self.url(asked["port"]) + asked["path"])[0]

    def is_ready(self):
        if self.process.exit_code is not None:
            raise self.process.failure("has ended")
        return self.probe("readiness") == 200


class Kubelet:
    def __init__(self, folder, programs, store, projects):
        """`store` is the secret store, and `projects` has each pool image's /app."""
        self._folder, self._programs, self._projects = folder, programs, projects
        self._numbers = count()
        self.store = store
        self.manifests = None
        self.processes = []

    def secret(self, name):
        for external in self.manifests.of("ExternalSecret").values():
            if external["spec"]["target"]["name"] == name:
                entries = external["spec"]["data"]
                return {e["secretKey"]: self.store[e["remoteRef"]["key"]] for e in entries}
        raise LookupError(f"No ExternalSecret makes {name}")

    def pod(self, template):
        pod = Pod(template["spec"], self._folder / f"pod-{next(self._numbers)}")
        self.mount(pod)
        return pod

    def mount(self, pod):
        """Also brings a running pod's files up to date."""
        volumes = {volume["name"]: volume for volume in pod.spec["volumes"]}
        for container in pod.spec["containers"]:
            if project := self._projects.get(container.get("image")):
                shutil.copytree(project, pod.local("/app"), dirs_exist_ok=True)
            for mount in container["volumeMounts"]:
                place = pod.root / mount["mountPath"].lstrip("/")
                files = self._files(pod, volumes[mount["name"]])
                if "subPath" in mount:
                    place, files = place.parent, {place.name: files[mount["subPath"]]}
                place.mkdir(parents=True, exist_ok=True)
                for name, text in files.items():
                    (place / ".draft").write_text(text)
                    (place / ".draft").replace(place / name)

    def _files(self, pod, volume):
        if "configMap" in volume:
            name = volume["configMap"]["name"].removeprefix("tailrace-")
            data = self.manifests.of("ConfigMap")[name]["data"]
            return {name: pod.local(text) for name, text in data.items()}
        return self.secret(volume["secret"]["secretName"]) if "secret" in volume else {}

    def run(self, pod, container):
        replaced = {"0.0.0.0": LOOPBACK}
        for port in container.get("ports", ()):
            pod.ports[port["name"]] = replaced[str(port["containerPort"])] = str(free_port())
        env = {}
        for variable in container.get("env", ()):
            if "fieldRef" in variable.get("valueFrom", ()):
                assert variable["valueFrom"]["fieldRef"] == {"fieldPath": "metadata.name"}
                value = pod.root.name
            elif "valueFrom" in variable:
                named = variable["valueFrom"]["secretKeyRef"]
                value = self.secret(named["name"])[named["key"]]
            else:
                value = _expanded(variable["value"], env)
            env[variable["name"]] = pod.local(replaced.get(value, value))
        program, *words = (_expanded(w, env) for w in container["command"] + container["args"])
        return self.spawn(
            container["name"],
            [self._programs / program, *(pod.local(replaced.get(word, word)) for word in words)],
            cwd=pod.local(container["workingDir"]),
            env={"HOME": pod.local("/data"), **env},
        )

    def spawn(self, name, command, **options):
        log = self._folder / f"{len(self.processes)}-{name}.log"
        self.processes.append(Process(name, command, log=log, **options))
        return self.processes[-1]

    def start(self, name):
        """A pod of this Deployment or Job."""
        pod = self.pod(self.manifests.pods[name])
        pod.process = self.run(pod, pod.spec["containers"][0])
        return pod

    def close(self):
        for process in reversed(self.processes):
            process.kill()
