"""Noticing that the project's code, prompts or configuration have been edited."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from watchfiles import watch

from tailrace_cli.dev.supervisor import say

_PROMPTS = "prompts"
_PROMPT_TYPES = (".md", ".txt", ".j2", ".jinja")
_NOT_THE_PROJECTS = {"__pycache__", "node_modules", "site-packages"}


@contextmanager
def watching_edits(config: Path, on_edit: Callable[[], None]) -> Iterator[None]:
    """`on_edit` is called from another thread."""
    stop = threading.Event()
    thread = threading.Thread(target=_watch, args=(config.resolve(), on_edit, stop), name="edits")
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def _watch(config: Path, on_edit: Callable[[], None], stop: threading.Event) -> None:
    root = config.parent
    while not stop.is_set():
        # Each by itself: a recursive watch would take in every write of NATS and Postgres.
        folders = set(folders_of(root))
        try:
            for changes in watch(
                *folders,
                watch_filter=None,
                step=200,  # Milliseconds between the library's looks at its queue.
                recursive=False,
                stop_event=stop,
                ignore_permission_denied=True,
            ):
                paths = {Path(path) for _, path in changes}
                edited = {path for path in paths if is_source(path, config)}
                moved = {path for path in paths if path in folders or _is_own_folder(path)}
                for folder in moved - folders:  # It may have come with files in it.
                    edited |= {f for each in folders_of(folder) for f in _sources(each, config)}
                if edited:
                    _report(edited, config)
                    on_edit()
                if moved:
                    break
        except FileNotFoundError:  # A folder went before its watch began.
            stop.wait(0.1)
        except (OSError, RuntimeError) as error:
            say(f"Edits will not be reloaded, since {root} cannot be watched: {error}")
            return


def folders_of(root: Path) -> Iterator[Path]:
    yield root
    for folder, inner, _ in os.walk(root):
        inner[:] = [name for name in inner if _is_own_folder(Path(folder, name))]
        yield from (Path(folder, name) for name in inner)


def is_source(path: Path, config: Path) -> bool:
    """Other text files are left out, or an agent that writes one would reload itself."""
    if path.name.startswith("."):  # An editor's.
        return False
    if path.suffix == ".py":
        return not (path.name.startswith("test_") or path.name == "conftest.py")
    is_prompt = _PROMPTS in path.relative_to(config.parent).parts and path.suffix in _PROMPT_TYPES
    return is_prompt or path == config


def _sources(folder: Path, config: Path) -> Iterator[Path]:
    return (path for path in folder.glob("*") if is_source(path, config))


def _is_own_folder(path: Path) -> bool:
    if path.name.startswith(".") or path.name in _NOT_THE_PROJECTS:
        return False
    with suppress(OSError):
        return path.is_dir() and not (path / "pyvenv.cfg").exists()
    return False


def _report(edited: set[Path], config: Path) -> None:
    first, *others = sorted(edited)
    more = f" and {len(others)} more" if others else ""
    say(f"{ascii(str(first.relative_to(config.parent)))[1:-1]}{more} changed.")
    if config in edited:
        say("Only the runners reload. Restart for a change of tenants, pools, budgets or guards.")
