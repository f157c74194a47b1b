"""Finds and imports the ComfyUI whose model classes a command needs."""

import argparse
import os
from pathlib import Path

import torch

from ..comfyui.setup import imitate_host

_PACK = Path(__file__).resolve().parents[2]


def add_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--comfyui", type=Path, metavar="DIR",
        help="for ComfyUI's models; use its Python (default: COMFYUI_DIR, or the pack's own)",
    )  # fmt: skip


def find_comfyui(named: Path | None) -> Path | None:
    """Return the folder that the user has named, or else the one whose custom_nodes holds us."""
    if folder := named or os.environ.get("COMFYUI_DIR"):
        if not _is_comfyui(Path(folder)):
            raise ValueError(f"{folder} holds no ComfyUI. Give the folder that has its main.py.")
        return Path(folder).resolve()
    return next(filter(_is_comfyui, _PACK.parents), None)


def import_comfyui(folder: Path | None) -> None:
    """Make `comfy` importable in this process. It stays on the CPU, and leaves the cards alone."""
    if folder is None:
        raise ValueError("This needs ComfyUI's classes. Name its folder with --comfyui.")
    try:
        imitate_host(torch.device("cpu"), str(folder), {}, [])
    except ImportError as error:
        raise ValueError(
            f"This Python cannot import ComfyUI ({error}). Run the command with ComfyUI's own."
        ) from error


def _is_comfyui(folder: Path) -> bool:
    return (folder / "comfy" / "sd.py").is_file()
