"""The Python examples in the README and the docs.

A block runs, alone and in an empty folder, if a `print(...)  # output` line says what it prints.
It must print exactly those lines. Any other block is a fragment, and only has to compile.
A block that names `Client()` or `TAILRACE_URL` is given a deployment of the support example.
"""

import ast
import asyncio
import inspect
import os
import re
import shutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest
import pytest_asyncio

from tailrace_schemas.events import FACT_TYPES
from tests.memory import fake_embeddings
from tests.support.deployment import Deployment
from tests.temporal.conftest import temporal_address  # noqa: F401

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
OUTPUT = re.compile(r"^ *print\(.*\)  # (.*)$", re.MULTILINE)

EXAMPLES = {
    f"{page.name}-{number}": source
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for number, source in enumerate(BLOCK.findall(page.read_text(encoding="utf-8")), 1)
}
RUNNABLE = [name for name, source in EXAMPLES.items() if OUTPUT.search(source)]
DEPLOYED = [name for name in RUNNABLE if re.search(r"Client\(\)|TAILRACE_URL", EXAMPLES[name])]

FOR_THE_SERVICES = {"tailrace.bus", "tailrace.config", "tailrace.driver"}
PUBLIC = [
    package
    for path in sorted(ROOT.glob("sdk/tailrace/**/__init__.py"))
    if "__all__" in path.read_text(encoding="utf-8")
    and (package := ".".join(path.parent.relative_to(ROOT / "sdk").parts)) not in FOR_THE_SERVICES
]

AWAITING = """
import ast, asyncio, pathlib
source = pathlib.Path("example.py").read_text(encoding="utf-8")
asyncio.run(eval(compile(source, "example.py", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)))
"""
EMBEDDINGS = """
[memory.embeddings]
api = "openai"
model = "fake-small"
base_url = "{url}"
api_key_env = "EMBEDDING_KEY"
price = "0.10"
"""
ROOM_AGENTS = """
from tailrace import hand_off
from tailrace.testing import ScriptedModel, call

drafting = ScriptedModel([call("hand_off", agent="editor", note="Check it."), "Sale on!"])
writer = Agent("writer", model=drafting, tools=[hand_off()])
editor = Agent("editor", model=ScriptedModel(["The sale is on."]))
"""


def compiled(name):
    return compile(EXAMPLES[name], name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)


def assert_prints_what_it_says(name, folder, **env):
    source = EXAMPLES[name]
    if re.search(r"from tailrace\.(sandbox|harness) import", source) and not shutil.which("bwrap"):
        pytest.skip("The sandbox needs bubblewrap.")
    (folder / "example.py").write_text(source, encoding="utf-8")
    awaits = compiled(name).co_flags & inspect.CO_COROUTINE
    command = [sys.executable, *(["-c", AWAITING] if awaits else ["example.py"])]
    ran = subprocess.run(
        command, cwd=folder, env=os.environ | env, capture_output=True, text=True, timeout=80
    )
    assert (ran.returncode, ran.stderr) == (0, ""), ran.stderr
    assert ran.stdout.splitlines() == OUTPUT.findall(source)


def used_in(source):
    """Each of the kit's names that the source imports and then uses, with what it is."""
    nodes = list(ast.walk(ast.parse(source)))
    read = {node.id for node in nodes if isinstance(node, ast.Name)}
    return [
        (each.name, getattr(import_module(node.module), each.name))
        for node in nodes
        if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "tailrace"
        for each in node.names
        if (each.asname or each.name) in read
    ]


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def deployed(tmp_path_factory):
    """The variables with which an example finds the deployment, and imports its agents."""
    folder = tmp_path_factory.mktemp("docs")
    for name in "agents.py", "script.py", "shop.py", "tailrace.toml":
        shutil.copy(ROOT / "examples/support" / name, folder)
    async with fake_embeddings.FakeEmbeddings() as provider:
        with Deployment(folder) as deployment:
            config = (folder / "tailrace.toml").read_text() + EMBEDDINGS.format(
                url=provider.base_url
            )
            deployment.write(config, agents=(folder / "agents.py").read_text() + ROOM_AGENTS)
            keys = {"EMBEDDING_KEY": fake_embeddings.KEY, "TAILRACE_SECRET_PAYMENTS": "test-1"}
            deployment.dev(env=keys)
            yield {
                "TAILRACE_URL": deployment.gateway,
                "TAILRACE_TOKEN": deployment.token(),
                "PYTHONPATH": str(folder),
            }


def prose_of(page):
    return re.sub(r"^```.*?^```$", "", page.read_text(encoding="utf-8"), flags=re.M | re.S)


def anchors_in(page):
    headings = re.findall(r"^#+ (.*)$", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


def test_every_link_leads_somewhere():
    broken = []
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*/README.md")]:
        for path, anchor in re.findall(r"\]\((?!\w+:)([^)#\s]*)#?([^)\s]*)\)", prose_of(page)):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors_in(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


def test_the_readme_lists_every_page():
    index = prose_of(ROOT / "README.md").partition("## Documentation")[2]
    assert [p.name for p in ROOT.glob("docs/*.md") if f"(docs/{p.name})" not in index] == []


def test_every_type_of_event_is_listed():
    page = prose_of(ROOT / "docs/tasks.md")
    names = (each.removeprefix("tailrace.").removesuffix(".v1") for each in FACT_TYPES)
    assert [name for name in names if f"`{name}`" not in page] == []


def test_the_quick_start_works(deployment):
    page = (ROOT / "docs/quickstart.md").read_text(encoding="utf-8")
    for name, text in re.findall(r"^```\w+\n# (\w+\.\w+)\n(.*?)^```$", page, re.M | re.S):
        (deployment.folder / name).write_text(text, encoding="utf-8")
    secret = dict(re.findall(r"^export (\w+)=(.*)$", page, re.MULTILINE))

    def python(*arguments):
        ran = subprocess.run(
            [sys.executable, *arguments],
            cwd=deployment.folder,
            env=os.environ | secret,
            capture_output=True,
            text=True,
            timeout=80,
        )
        assert ran.returncode == 0, ran.stdout + ran.stderr
        return ran.stdout

    assert "2 passed" in python("-m", "pytest")
    deployment.dev(env=secret)
    assert python("product.py") == "Done. done\n"


def test_every_example_compiles():
    assert DEPLOYED
    for name in EXAMPLES:
        compiled(name)


@pytest.mark.parametrize("package", PUBLIC)
def test_every_public_name_is_used_by_an_example_that_runs(package):
    used = {(name, id(it)) for example in RUNNABLE for name, it in used_in(EXAMPLES[example])}
    module = import_module(package)
    assert [name for name in module.__all__ if (name, id(getattr(module, name))) not in used] == []


@pytest.mark.parametrize("name", [name for name in RUNNABLE if name not in DEPLOYED])
def test_an_example_prints_what_it_says(name, tmp_path):
    assert_prints_what_it_says(name, tmp_path)


@pytest.fixture
def variables(name, deployed, request):
    if "TEMPORAL_ADDRESS" in EXAMPLES[name]:
        return deployed | {"TEMPORAL_ADDRESS": request.getfixturevalue("temporal_address")}
    return deployed


@pytest.mark.asyncio(loop_scope="module")
@pytest.mark.parametrize("name", DEPLOYED)
async def test_an_example_prints_what_it_says_with_a_deployment(name, tmp_path, variables):
    # In a thread, since this loop serves the embeddings.
    await asyncio.to_thread(assert_prints_what_it_says, name, tmp_path, **variables)
