"""A script that outlives the host by a moment, to end its workers and remove their folder.

A healthy worker leaves by itself. This is for one that is still importing, stopped or stuck.
Standard input brings a line for each worker, with its process id, and ends when the host does.
"""

import os
import shutil
import signal
import sys
import threading
import time
from contextlib import suppress


def main(folder: str, host: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl+C is for the host
    workers: list[int] = []
    reader = threading.Thread(target=workers.extend, args=(map(int, sys.stdin),), daemon=True)
    reader.start()
    # A process that the host has forked would keep the pipe open.
    while reader.is_alive() and (os.name == "nt" or os.getppid() == host):
        reader.join(0.5)
    for worker in workers:
        with suppress(OSError):
            os.kill(worker, getattr(signal, "SIGKILL", signal.SIGTERM))
    for _ in range(10):  # Windows keeps a file until the last process that maps it is gone
        shutil.rmtree(folder, ignore_errors=True)
        if not os.path.exists(folder):
            break
        time.sleep(0.3)
    os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
