"""Real ranks for tests of the library. The processes are shared, since starting them is slow."""

import multiprocessing
import os
import pickle
import shutil
import tempfile
import traceback
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

from parallel_core.comm.backends import init_default_group
from parallel_core.comm.rendezvous import open_store
from parallel_core.comm.transport import SHM_BACKEND


def _serve(connection):
    torch.set_num_threads(1)
    while True:
        try:
            backend, path, rank, size, function, args = connection.recv()
        except EOFError:
            return
        try:
            store = open_store(path, size, backend)
            init_default_group(backend, store=store, rank=rank, world_size=size)
            torch.manual_seed(rank)  # No test may depend on what earlier ones drew.
            result = (True, function(*args))
            dist.barrier()
            dist.destroy_process_group()
        except BaseException:
            result = (False, traceback.format_exc())
        connection.send_bytes(pickle.dumps(result))


class Ranks:
    """Keeps rank processes for all of pytest's session. Each `run` makes a new process group."""

    def __init__(self):
        self._workers = []

    def run(self, size, function, *args, backend=SHM_BACKEND):
        """Run `function` on `size` ranks, and return their results. Any rank can fail the test."""
        context = multiprocessing.get_context("spawn")
        while len(self._workers) < size:
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs,), daemon=True)
            process.start()
            theirs.close()
            self._workers.append((process, ours))
        folder = tempfile.mkdtemp(prefix="ranks-")
        pending = {connection: rank for rank, (_, connection) in enumerate(self._workers[:size])}
        results = [None] * size
        try:
            for connection, rank in pending.items():
                connection.send(
                    (backend, os.path.join(folder, "store"), rank, size, function, args)
                )
            while pending:
                ready = wait(list(pending), timeout=600)
                assert ready, f"ranks {list(pending.values())} hang"
                rank = pending.pop(ready[0])
                succeeded, results[rank] = pickle.loads(ready[0].recv_bytes())
                assert succeeded, f"rank {rank} failed:\n{results[rank]}"
        except BaseException:
            self.close()
            raise
        finally:
            shutil.rmtree(folder, ignore_errors=True)
        return results

    def close(self):
        for process, _ in self._workers:
            process.kill()
            process.join()
        self._workers = []
