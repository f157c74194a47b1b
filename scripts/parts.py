"""The named parts of `test.py --full`, and the record of those that have passed."""

import hashlib
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

_WHOLE_FOLDERS = ("unit", "gpu")
# Each file of these folders is a part, with new processes, so that memory does not pile up.
_SPLIT_FOLDERS = ("commands", "ranks", "server")
_GENERATED = ("__pycache__", "build", "*.egg-info", "demo.png")


def pytest_paths(root: Path) -> dict[str, Path]:
    """Return the folder or the file of each part that runs pytest on the current ComfyUI."""
    paths = {folder: Path("tests", folder) for folder in _WHOLE_FOLDERS}
    for folder in _SPLIT_FOLDERS:
        for file in sorted((root / "tests" / folder).glob("test_*.py")):
            paths[f"{folder}/{file.stem.removeprefix('test_')}"] = file.relative_to(root)
    return paths


def names(root: Path) -> list[str]:
    return ["lint", *pytest_paths(root), "older"]


def select(wanted: Sequence[str], known: Sequence[str]) -> list[str]:
    """Return the wanted parts in their usual order. A folder's name stands for all of its parts."""
    chosen = set()
    for name in wanted:
        matches = [part for part in known if name in (part, part.partition("/")[0])]
        if not matches:
            raise ValueError(
                f"there is no part {name!r}. Name a folder, such as server, or one of: "
                f"{', '.join(known)}"
            )
        chosen.update(matches)
    return [part for part in known if part in chosen]


def source_digest(root: Path) -> str:
    """Hash all that can change a result: the files, docs included, the Python and the ComfyUI."""
    digest = hashlib.sha256(repr((sys.executable, os.environ.get("COMFYUI_DIR"))).encode())
    for file in _source_files(root):
        digest.update(file.relative_to(root).as_posix().encode())
        digest.update(hashlib.sha256(file.read_bytes()).digest())
    return digest.hexdigest()[:16]


def _source_files(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if any(map(path.match, _GENERATED)):
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and not path.name.startswith("."):
            yield from _source_files(path)


class Record:
    """Remembers on disk which parts have passed on the source as it was when this was made.

    Each pass is a file of its own, so that two commands can run different parts at once.
    """

    def __init__(self, root: Path) -> None:
        self._root, self._digest = root, source_digest(root)
        self._folder = root / ".cache" / "passed" / self._digest

    def has_passed(self, part: str) -> bool:
        return (self._folder / part).exists()

    def note_pass(self, part: str) -> None:
        """A pass counts only if nobody has edited the source in the meantime."""
        if source_digest(self._root) == self._digest:
            (self._folder / part).parent.mkdir(parents=True, exist_ok=True)
            (self._folder / part).touch()

    def forget(self, part: str) -> None:
        (self._folder / part).unlink(missing_ok=True)


def run_remaining(parts: Sequence[str], run: Callable[[str], bool], record: Record) -> bool:
    """Run each part that has not passed yet, also after a failure. Return whether all pass."""
    failed = []
    for number, part in enumerate(parts, 1):
        title = f"Part {number} of {len(parts)}, {part}"
        if record.has_passed(part):
            print(f"{title}, has passed on this source already.", flush=True)
            continue
        print(f"{title}:", flush=True)
        if run(part):
            record.note_pass(part)
        else:
            failed.append(part)
    if failed:
        print(f"These parts failed, and the same command runs them again: {', '.join(failed)}")
    else:
        print("Every part has passed. To run them again, add --restart.")
    return not failed
