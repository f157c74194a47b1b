"""Asks the workers for auxiliary tasks, between runs: measuring, and decoding with a VAE."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from ..payloads import GpuMemory, Measurement
from ..protocol import Request, Requests, request
from .pool import Pool
from .worker_group import local_threads

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class AuxWorkers:
    """The pool's first workers, for one `Session.auxiliary` block. Results are listed by rank."""

    pool: Pool
    devices: Sequence[str]
    joined: bool  # True if they are in the auxiliary process group.
    check_cancel: Callable[[], None]

    def gpu_memory(self) -> list[GpuMemory]:
        return self._ask(request(Requests.gpu_memory))

    def measure(self, dtype: torch.dtype) -> list[Measurement]:
        threads = local_threads(self.devices)
        return self._ask(
            request(Requests.measure, dtype=dtype, joined=self.joined, threads=threads)
        )

    def have_decoder(self, name: Hashable) -> bool:
        return all(self._ask(request(Requests.has_decoder, name=name)))

    def open_decoder(
        self,
        name: Hashable,
        weights: dict[str, Tensor],
        metadata: dict[str, str],
        dtype: torch.dtype,
        outline: str,
    ) -> bool:
        """Send a VAE, and tell whether every worker has built the decoder that `outline` shows."""
        message = request(
            Requests.open_decoder,
            name=name,
            weights=weights,
            metadata=metadata,
            dtype=dtype,
            outline=outline,
            threads=local_threads(self.devices),
        )
        return all(self._ask(message))

    def decode(self, latent: Tensor, heights: list[int], seed: int) -> list[Tensor]:
        """Return the bands of the picture, from top to bottom."""
        message = request(
            Requests.decode,
            latent=latent,
            heights=heights,
            seed=seed,
            joined=self.joined,
            threads=local_threads(self.devices),
        )
        return [band for band in self._ask(message) if band is not None]

    def _ask(self, message: Request[_Result]) -> list[_Result]:
        requests = dict.fromkeys(range(len(self.devices)), message)
        return list(self.pool.ask(requests, self.check_cancel).values())
