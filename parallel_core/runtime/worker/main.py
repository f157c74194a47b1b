"""A worker process starts here, as a script. Its standard input and output are the channel."""

import gc
import importlib
import importlib.util
import os
import signal
import sys
from pathlib import Path


def main() -> None:
    # Take the pipes for ourselves before any library can read from or print to them.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl+C is for the host, and a worker follows.

    # Imports leave little garbage, and looking for it takes a fifth of their time. The host's first
    # request, `Worker.start`, turns collection on again.
    gc.disable()

    # The package is imported by its location. The pack's root must stay off sys.path, where its
    # `nodes` would hide ComfyUI's, and an installed copy of the package may be another version.
    here = Path(__file__).resolve().parent
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != here]
    spec = importlib.util.spec_from_file_location("parallel_core", here.parents[1] / "__init__.py")
    assert spec and spec.loader
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])
    importlib.import_module("parallel_core.runtime.worker.serve").serve(requests, replies)


if __name__ == "__main__":
    main()
