"""A link with a clock of its own, on which a rank's real layers show how long they would wait."""

from functools import partial
from types import SimpleNamespace


class ClockedLink:
    """Times the transfers of a mesh of `LocalGroup`s, which take turns on one link of `rate`.

    `computed` returns how long the rank has computed so far, in any unit that `rate` is in too.
    """

    def __init__(self, mesh, rate, computed):
        self.waited = self._free_at = 0
        self._traffic, self._rate, self._computed = mesh.traffic, rate, computed
        self._bytes = mesh.traffic.blocking_bytes
        for group in (mesh.tokens, mesh.tp):
            group._all_to_all = group._start_sum = self._start
            group._sum = lambda _: self._start().wait()
            group._transfer = self._transfer

    def _start(self, *_):
        """A group has counted a transfer's bytes when it starts that."""
        nbytes = self._traffic.blocking_bytes - self._bytes
        self._bytes += nbytes
        self._free_at = max(self._free_at, self._now()) + nbytes / self._rate
        return SimpleNamespace(wait=partial(self._wait_until, self._free_at))

    def _transfer(self, _, background):
        work = self._start()
        return work if background else work.wait()

    def _wait_until(self, arrival):
        self.waited += max(arrival - self._now(), 0)

    def _now(self):
        return self._computed() + self.waited
