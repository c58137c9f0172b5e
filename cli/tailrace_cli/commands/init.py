"""`tailrace init`."""

import os
import shlex
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path
from string import Template

from tailrace.errors import ConfigError, Conflict
from tailrace_cli.commands.providers import PROVIDERS, Provider, announcement, provider_with_key
from tailrace_cli.commands.terminal import Flag, out, plain, print_json

_KEPT = ("Dockerfile", ".dockerignore", ".gitignore")
"""A repository's own can stay: the project works without them, and .tailrace/ ignores itself."""
_FILES = ("tailrace.toml", "agents.py", "script.py", "test_agents.py", *_KEPT)
_TRY = 'tailrace run orders "Please cancel order A-1001" --user ada'


def init(directory: Path = Path(), /, *, json: Flag = False) -> None:
    """Write a small working project. It overwrites nothing.

    The project uses Anthropic if ANTHROPIC_API_KEY is set, else OpenAI if OPENAI_API_KEY is,
    else a scripted model that needs no key.

    Args:
        directory: Where to write it.
        json: Print JSON.
    """
    present = [name for name in _FILES if os.path.lexists(directory / name)]
    if clashes := [name for name in present if name not in _KEPT]:
        raise Conflict(
            f"{directory.absolute()} already has {', '.join(clashes)}, so nothing was written. "
            "Name another folder: tailrace init DIRECTORY"
        )
    provider = provider_with_key()
    written = [name for name in _FILES if name not in present]
    try:
        directory.mkdir(parents=True, exist_ok=True)
        for name in written:
            with (directory / name).open("x", encoding="utf-8") as file:
                file.write(_content(name, provider))
    except OSError as error:
        raise ConfigError(f"Cannot write {error.filename}: {error.strerror}.") from None
    if json:
        model = provider.model if provider else "scripted"
        print_json({"directory": str(directory.absolute()), "files": written, "model": model})
    else:
        out.print(plain(_welcome(directory, written, provider)), soft_wrap=True)


def _content(name: str, provider: Provider | None) -> str:
    template = files(__package__) / "starter" / f"{name.removeprefix('.')}.template"
    text = Template(template.read_text(encoding="utf-8"))
    return text.substitute(model=_model_table(provider), version=version("tailrace"))


def _model_table(chosen: Provider | None) -> str:
    """The chosen model's lines, then each of the others as a comment."""
    choices: dict[Provider | None, tuple[str, str, str]] = {
        None: ("with no key", "scripted", "script:pretend"),
        **{each: (f"with {each.key_variable}", each.api, each.model) for each in PROVIDERS},
    }
    _, api, model = choices.pop(chosen)
    lines = [f'api = "{api}"', f'model = "{model}"']
    for when, api, model in choices.values():
        lines += [f"# Or, {when}:", f'#   api = "{api}"', f'#   model = "{model}"']
    return "\n".join(lines)


def _welcome(directory: Path, written: list[str], provider: Provider | None) -> str:
    enter = [] if directory.resolve() == Path.cwd() else [f"  cd {shlex.quote(str(directory))}"]
    return "\n".join(
        [
            f"Wrote {', '.join(written)} in {directory.absolute()}",
            announcement(provider),
            "",
            "Start the stack:",
            *enter,
            "  tailrace dev",
            "",
            "Then, in a second terminal in the same folder:",
            f"  {_TRY}",
            "",
            "The tests need no server and no key, only pytest installed beside Tailrace:",
            "  python -m pytest",
        ]
    )
