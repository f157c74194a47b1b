"""The environment variables that the operator can set. No workflow can change them.

Each is read when it is needed, and a bad value raises a `ValueError` that names the variable.
"""

import math
import os
from typing import Literal

SECRET = "DISTRI_SECRET"

_DEFAULT_HANG_SECONDS = 300
_SHORTEST_SECRET = 16


def wants_eager() -> bool:
    """Whether CUDA graphs are turned off."""
    return os.environ.get("DISTRI_EAGER") == "1"


def ignores_failed_proofs() -> bool:
    """Whether a written policy's split, chosen with the Set nodes, runs despite a failed proof."""
    return os.environ.get("DISTRI_IGNORE_PROOF") == "1"


def memory_limit() -> float:
    """The most bytes that the user lets each worker hold on its device."""
    return _positive_number("DISTRI_MEMORY_GB", math.inf, example="11.5") * 1e9


def hang_timeout() -> float:
    """The seconds without progress after which workers count as hung."""
    return _positive_number("DISTRI_HANG_SECONDS", _DEFAULT_HANG_SECONDS, example="900")


def transport_setting() -> str:
    """`DISTRI_TRANSPORT` as it was typed. `measured.json` has this text in its keys."""
    return os.environ.get("DISTRI_TRANSPORT", "")


def chosen_transport() -> Literal["gloo", "shm"] | None:
    """The only transport that workers may use, or None for the best that works."""
    text = transport_setting().strip().lower()
    word = "".join(filter(str.isalnum, text))  # cmd.exe keeps the quotes of: set NAME="value"
    if word == "gloo":
        return "gloo"
    if word in ("shm", "sharedmemory"):
        return "shm"
    if word:
        raise ValueError(f"DISTRI_TRANSPORT is {text!r}. Use shm or gloo, or unset it.")
    return None


def listen_address() -> str:
    """The HOST:PORT at which other machines may join. It is empty unless that is turned on."""
    return os.environ.get("DISTRI_LISTEN", "").strip()


def read_secret() -> bytes:
    """The secret that machines prove to each other. A command line would show it to all users."""
    secret = os.environ.get(SECRET, "").strip()
    if len(secret) < _SHORTEST_SECRET:
        raise ValueError(
            f"DISTRI_SECRET must hold at least {_SHORTEST_SECRET} characters, the same on all "
            'machines. Make one with: python -c "import secrets; print(secrets.token_hex())"'
        )
    return secret.encode()


def _positive_number(variable: str, default: float, example: str) -> float:
    text = os.environ.get(variable, "").strip()
    try:
        value = float(text or default)
    except ValueError:
        value = 0
    if not value > 0:
        raise ValueError(f"{variable} is {text!r}. Use a number such as {example}, or unset it.")
    return value
