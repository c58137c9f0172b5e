"""The Python examples in the README and the docs.

A block runs, alone and in an empty folder, if a `print(...)  # output` line says what it prints.
It must print exactly those lines. Any other block is a fragment, and only has to compile.
"""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
OUTPUT = re.compile(r"^ *print\(.*\)  # (.*)$", re.MULTILINE)

EXAMPLES = {
    f"{page.name}-{number}": source
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for number, source in enumerate(BLOCK.findall(page.read_text(encoding="utf-8")), 1)
}
RUNNABLE = [name for name, source in EXAMPLES.items() if OUTPUT.search(source)]


def test_every_example_compiles():
    assert RUNNABLE
    for name, source in EXAMPLES.items():
        compile(source, name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)


@pytest.mark.parametrize("name", RUNNABLE)
def test_an_example_prints_what_it_says(name, tmp_path):
    (tmp_path / "example.py").write_text(EXAMPLES[name], encoding="utf-8")
    ran = subprocess.run(
        [sys.executable, "example.py"], cwd=tmp_path, capture_output=True, text=True, timeout=60
    )
    assert (ran.returncode, ran.stderr) == (0, "")
    assert ran.stdout.splitlines() == OUTPUT.findall(EXAMPLES[name])
