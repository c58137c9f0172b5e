"""`read` and `edit`, as they run inside a sandbox, where no path or link can lead out of it.

It needs only the standard library of Python 3.11. A call comes as JSON on standard input.
"""

import json
import sys
from itertools import islice
from pathlib import Path


def read(path: str, first_line: int, lines: int) -> str:
    target = Path(path)
    if target.is_dir():
        names = sorted(each.name + "/" * each.is_dir() for each in target.iterdir())
        shown = names[first_line - 1 : first_line + lines]
    else:
        with _regular(target).open(errors="replace", newline="\n", encoding="utf-8") as file:
            numbered = islice(enumerate(file, 1), first_line - 1, first_line + lines)
            shown = [f"{number}\t{line.rstrip(chr(10))[:2000]}" for number, line in numbered]
    if len(shown) > lines:
        shown[lines] = f"[More from line {first_line + lines}.]"
    return "\n".join(shown) or "[Nothing.]"


def edit(path: str, old: str, new: str) -> str:
    target = Path(path)
    if not target.resolve().is_relative_to(Path.cwd()):
        sys.exit(f"{path} is outside the workspace.")
    if not old:
        if target.exists() and _regular(target).stat().st_size:
            sys.exit(f"{path} exists. Give the text to replace.")
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(new.encode())
        return f"Created {path}."
    content = _regular(target).read_bytes()
    if (count := content.count(old.encode())) != 1:
        sys.exit(f"The text occurs {count} times in {path}, and must occur once.")
    target.write_bytes(content.replace(old.encode(), new.encode()))
    return f"Edited {path}."


def _regular(target: Path) -> Path:
    if not target.is_file():
        sys.exit(f"{target} is not a file.")
    return target


if __name__ == "__main__":
    try:
        action = read if sys.argv[1] == "read" else edit
        sys.stdout.buffer.write(action(**json.load(sys.stdin)).encode(errors="replace"))
    except (OSError, ValueError) as error:
        sys.exit(str(error))
