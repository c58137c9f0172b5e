"""What a release is made of: the wheel, its extras, the lockfile and the workflows."""

import ast
import re
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.deployment import REPOSITORY

PYPROJECT = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())
PROJECT = PYPROJECT["project"]
PACKAGES = [
    REPOSITORY / p for p in PYPROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
]
WORKFLOWS = sorted((REPOSITORY / ".github/workflows").glob("*.yml"))

# For each extra: the libraries that it brings, and each way to reach one.
EXTRAS = {
    "azure": (["azure"], ["credentials.entra('x', 'scope')"]),
    "bedrock": (["botocore"], ["credentials.aws('x', 'us-east-1')"]),
    "vertex": (["google.auth"], ["credentials.google('x')"]),
    "images": (["PIL"], ["media.Attacher._image(MagicMock(), b'', '')"]),
    "langchain": (
        ["langchain_core"],
        ["import tailrace.portable.langchain", "import tailrace.portable.langgraph"],
    ),
    "pydantic-ai": (["pydantic_ai"], ["import tailrace.portable.pydantic_ai"]),
    "redis": (["redis"], ["memory._redis('', 'x')"]),
    "temporal": (["temporalio"], ["import tailrace.temporal"]),
    "ner": (["torch", "transformers"], ["ner.name_finder('x')"]),
}

WITHOUT_EXTRAS = """
import importlib, sys
from unittest.mock import MagicMock
libraries, modules, uses = eval(sys.stdin.read())
sys.modules.update(dict.fromkeys(libraries))
from tailrace import ConfigError
from tailrace.guards import ner
from tailrace.models import credentials, media
from tailrace_memory import memory

for extra, use in uses:
    try:
        exec(use)
    except ConfigError as error:
        assert f"tailrace[{extra}]" in str(error), (use, error)
    else:
        sys.exit(f"{use} did not fail")
for module in modules:
    try:
        importlib.import_module(module)
    except ConfigError as error:
        assert "tailrace[" in str(error), (module, error)
    except ImportError:
        print(module)
"""


def test_without_the_extras_all_else_imports_and_each_use_names_its_extra():
    assert EXTRAS.keys() == PROJECT["optional-dependencies"].keys()
    libraries = [name for names, _ in EXTRAS.values() for name in names]
    uses = [(extra, use) for extra, (_, ways) in EXTRAS.items() for use in ways]
    modules = [
        ".".join(file.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__")
        for package in PACKAGES
        for file in package.rglob("*.py")
        if file.stem != "__main__" and _imports_any(file, libraries)
    ]
    asked = repr((libraries, modules, uses))
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_EXTRAS], input=asked, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    # These are private, and are imported only by the uses above.
    assert sorted(done.stdout.split()) == [
        "tailrace.guards.tagger",
        "tailrace.models.images",
        "tailrace_memory.working_redis",
    ]


def _imports_any(file, libraries):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            names = [getattr(node, "module", None) or each.name for each in node.names]
            if any(f"{name}.".startswith(f"{each}.") for name in names for each in libraries):
                return True
    return False


def test_the_wheel_holds_every_file_of_every_package(tmp_path):
    build = [REPOSITORY / "scripts/uv", "build", "--python", sys.executable, "--out-dir", tmp_path]
    done = subprocess.run(build, cwd=REPOSITORY, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    [wheel] = tmp_path.glob("*.whl")  # It is made from the source archive, so that has them too.
    with zipfile.ZipFile(wheel) as archive:
        held = set(archive.namelist())
    wanted = {
        file.relative_to(package.parent).as_posix()
        for package in PACKAGES
        for file in package.rglob("*")
        if file.is_file() and "__pycache__" not in file.parts
    }
    assert {".sql", ".template", ".jinja", ".typed"} < {Path(name).suffix for name in wanted}
    assert {name for name in held if ".dist-info/" not in name} == wanted
    assert f"tailrace-{PROJECT['version']}.dist-info/licenses/LICENSE" in held


def test_the_lockfile_pins_every_dependency_and_names_no_registry():
    lines = (REPOSITORY / "constraints.txt").read_text().splitlines()
    assert not [line for line in lines if not re.fullmatch(r"[a-z0-9-]+==[\w.]+( ; [^/]+)?", line)]
    pins = {(pin := Requirement(line)).name: next(iter(pin.specifier)).version for line in lines}
    groups = [*PROJECT["optional-dependencies"].values(), *PYPROJECT["dependency-groups"].values()]
    for wanted in map(Requirement, sum(groups, PROJECT["dependencies"])):
        pin = pins.get(canonicalize_name(wanted.name))
        assert pin and pin in wanted.specifier, f"{wanted} is pinned at {pin}: run `make lock`."


def test_every_place_names_the_same_version():
    version = PROJECT["version"]
    assert re.fullmatch(r"\d+\.\d+\.\d+", version)
    assert re.search(r"^## (\d.*)", (REPOSITORY / "CHANGELOG.md").read_text(), re.M)[1] == version
    files = [REPOSITORY / "compose.yaml", *(REPOSITORY / "deploy").rglob("*.yaml")]
    pattern = r"(?:image: tailrace(?:-pool)?:|targetRevision: v|^appVersion: |^version: )(\d[\d.]+)"
    assert {v for file in files for v in re.findall(pattern, file.read_text(), re.M)} == {version}


def test_actionlint_accepts_the_workflows():
    look = [REPOSITORY / "scripts/conda-tool", "actionlint"]
    if not (program := subprocess.run(look, capture_output=True, text=True).stdout.strip()):
        pytest.skip("No `actionlint`: install it, or micromamba and `scripts/setup --for-tests`")
    done = subprocess.run([program, *WORKFLOWS], cwd=REPOSITORY, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "")


@pytest.mark.parametrize("file", WORKFLOWS, ids=lambda file: file.name)
def test_no_job_that_runs_the_projects_code_can_write(file):
    workflow = yaml.safe_load(file.read_text())
    assert "write" not in workflow["permissions"].values()
    assert "secrets." not in file.read_text()
    for job in workflow["jobs"].values():
        checkouts = [s for s in job.get("steps", []) if "actions/checkout" in s.get("uses", "")]
        assert all(step["with"]["persist-credentials"] is False for step in checkouts)
        if checkouts or "uses" in job:
            assert "write" not in job.get("permissions", {}).values()
