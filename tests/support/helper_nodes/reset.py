"""Nodes that change the server's own state, and the two that undo every change between tests."""

import gc
import os
from pathlib import Path

import comfy.model_management
import folder_paths
import psutil
from server import PromptServer

from .basics import node, pack_session
from .comparison import forget_comparison

_RESERVED_AT_START = comfy.model_management.EXTRA_RESERVED_VRAM
_variables_at_start = {}  # Only those that a test has set since the last reset are in here.

# ComfyUI collects garbage at each reset. This keeps its imports out of those collections.
gc.freeze()


@node((), output=True, name="STRING", text="STRING", nonce="INT")
def SetVariable(name, text, nonce):
    _variables_at_start.setdefault(name, os.environ.get(name))
    os.environ[name] = text
    return {"ui": {}}


@node((), output=True, nbytes="FLOAT", nonce="INT")
def Reserve(nbytes, nonce):
    """Reserve memory as --reserve-vram does."""
    comfy.model_management.EXTRA_RESERVED_VRAM = nbytes
    return {"ui": {}}


@node((), output=True, nonce="INT")
def EmptyCache(nonce):
    """Have ComfyUI unload every model and empty its cache before it takes the next prompt."""
    PromptServer.instance.prompt_queue.set_flag("free_memory", True)
    return {"ui": {}}


@node((), output=True, nonce="INT")
def RestoreSettings(nonce):
    """Undo `SetVariable` and `Reserve`, and forget the runs, the last error and the comparisons."""
    session = pack_session()
    workers = [child for child in psutil.Process().children() if child.pid in session.pids]
    if any(map(_inherited_a_tests_variable, workers)):
        session.stop()
    for name, text in _variables_at_start.items():
        if text is None:
            del os.environ[name]
        else:
            os.environ[name] = text
    _variables_at_start.clear()
    comfy.model_management.EXTRA_RESERVED_VRAM = _RESERVED_AT_START
    Path(folder_paths.get_user_directory(), "distri", "comparisons.json").unlink(missing_ok=True)
    session.reports = []
    forget_comparison()
    session.status.__init__()
    return {"ui": {}}


def _inherited_a_tests_variable(worker):
    try:
        inherited = worker.environ()
    except psutil.Error:  # The worker has died, and the next run replaces it.
        return False
    return any(
        inherited.get(name, "") != (text or "") for name, text in _variables_at_start.items()
    )
