"""What two machines must have in common: this code, ComfyUI, and each model file."""

import hashlib
import re
from collections.abc import Callable
from pathlib import Path
from typing import TypedDict

_digests: dict[tuple[Path, int, int], bytes] = {}  # The key is a file, its size and its time.


class Hello(TypedDict):
    """An agent's first message, by which the host admits it."""

    name: str
    versions: dict[str, str]
    nccl: str | None
    platform: str
    # Each device comes with its product name, its bytes, and whether it has bfloat16.
    devices: list[tuple[str, str, float, bool]]


def parse_address(text: str) -> tuple[str, int]:
    found = re.fullmatch(r"([\w.-]+):([0-9]{1,5})", text.strip())
    if not found or not 0 < int(found[2]) < 65536:
        raise ValueError(f"{text!r} is no address. Write HOST:PORT, such as 192.168.1.10:29600.")
    return found[1], int(found[2])


def versions(comfyui: Path) -> dict[str, str]:
    """The pack's version is a digest of its source, as two clones may differ under one number."""
    stamp = comfyui / "comfyui_version.py"
    found = stamp.is_file() and re.search(r'"(.+)"', stamp.read_text(encoding="utf-8"))
    ours = source_digest(Path(__file__).parents[2])[:12]
    return {"Distri": ours, "ComfyUI": found[1] if found else "unknown"}


def source_digest(root: Path) -> str:
    """A digest of all Python files below `root`, whatever their line endings."""
    digest = hashlib.sha256()
    for name in sorted(file.relative_to(root).as_posix() for file in root.rglob("*.py")):
        digest.update((root / name).read_bytes().replace(b"\r\n", b"\n"))
    return digest.hexdigest()


def model_digest(path: Path, on_progress: Callable[[], None]) -> str:
    """A digest of every byte. A diffusers folder counts by its UNet and its settings."""
    files = [path]
    if path.is_dir():
        patterns = ("*.json", "*.safetensors", "*.bin", "unet/*", "scheduler/*")
        found = {file for pattern in patterns for file in path.glob(pattern) if file.is_file()}
        files = sorted(found, key=Path.as_posix)
    return hashlib.sha256(b"".join(_file_digest(file, on_progress) for file in files)).hexdigest()


def _file_digest(file: Path, on_progress: Callable[[], None]) -> bytes:
    key = (file, file.stat().st_size, file.stat().st_mtime_ns)
    if key not in _digests:
        digest = hashlib.sha256()
        with file.open("rb") as stream:
            while piece := stream.read(16 << 20):
                digest.update(piece)
                on_progress()
        _digests[key] = digest.digest()
    return _digests[key]
