"""What a report says of this machine's software, and the rule that keeps its user's names out."""

import getpass
import platform
import re
from contextlib import suppress
from pathlib import Path

import torch

from ...comm.transport import nccl_version


def system_name() -> str:
    return f"{platform.system()} {platform.release()} {platform.machine()}"


def cuda_versions() -> dict[str, str]:
    has_nccl = nccl_version() and torch.cuda.is_available()
    nccl = ".".join(map(str, torch.cuda.nccl.version())) if has_nccl else "not in use"
    return {"CUDA": torch.version.cuda or "none", "NCCL": nccl}


def anonymous(text: str) -> str:
    """Hide the paths, and the names and addresses of machines, that errors quote."""
    text = re.sub(r"""(["'])(?:[A-Za-z]:)?[\\/].*?\1""", "<path>", text)
    text = text.replace(str(Path.home()), "/")  # The next pattern would stop at a space in it.
    text = re.sub(r"(?<![\w>])(?:[A-Za-z]:)?[\\/]+[^\s:,;)\]]+", "<path>", text)
    text = re.sub(r"GPU-[0-9a-f-]{8,}", "<card>", text)
    text = re.sub(r"(?<![\w.])(?!127\.)\d{1,3}(\.\d{1,3}){3}\b", "<address>", text)
    names = [platform.node()]
    with suppress(OSError, KeyError):  # An account may have no name.
        names.append(getpass.getuser())
    for name in filter(None, names):
        text = re.sub(rf"(?<![\w-]){re.escape(name)}(?![\w-])", "<name>", text)
    return text
