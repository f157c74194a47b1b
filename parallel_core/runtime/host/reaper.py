"""A script that outlives the host by a moment, to end its workers and remove their folders.

A healthy worker leaves by itself. This is for one that is still importing, stopped or stuck.
Standard input brings a line of JSON for each worker's process id and for each folder, and ends when
the host does.
"""

import json
import os
import shutil
import signal
import sys
import threading
import time
from contextlib import suppress


def main(host: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl+C is for the host.
    entries: list[int | str] = []
    lines = map(json.loads, sys.stdin)
    reader = threading.Thread(target=entries.extend, args=(lines,), daemon=True)
    reader.start()
    # A process that the host has forked would keep the pipe open, so the parent is watched too.
    while reader.is_alive() and (os.name == "nt" or os.getppid() == host):
        reader.join(0.5)
    folders = [entry for entry in entries if isinstance(entry, str)]
    for worker in (entry for entry in entries if isinstance(entry, int)):
        with suppress(OSError):
            os.kill(worker, getattr(signal, "SIGKILL", signal.SIGTERM))
    for _ in range(10):  # Windows keeps a file until the last process that maps it is gone.
        for folder in folders:
            shutil.rmtree(folder, ignore_errors=True)
        if not any(map(os.path.exists, folders)):
            break
        time.sleep(0.3)
    os._exit(0)


if __name__ == "__main__":
    main(int(sys.argv[1]))
