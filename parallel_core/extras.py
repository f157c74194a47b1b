"""Packages that only some features need, and that installing the pack therefore leaves out."""

import importlib


def require_diffusers(subject: str) -> None:
    """Raise an error that begins with `subject` if diffusers cannot be imported."""
    try:
        importlib.import_module("diffusers")
    except ImportError as error:
        reason = str(error).partition("\n")[0]
        raise ValueError(
            f"{subject} needs diffusers, and that cannot be imported ({reason}). In the pack's "
            'folder, run: pip install ".[diffusers]" transformers. Naming transformers keeps pip '
            "from breaking the one that is installed."
        ) from None
