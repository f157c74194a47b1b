"""Chooses among torch's attention kernels by timing them on the GPU, once for each size."""

import logging
import math
import time
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

_CANDIDATES = (
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
)
_MARGIN = 0.95  # A near tie goes to ComfyUI's choice, so that noise does not change the picture.
_LONG_SECONDS = 0.002  # Beside this a launch is nothing, so one run tells the time.
# So many queries, counted over all heads, give each of a GPU's processors several tiles.
_TIMED_QUERIES = 1 << 16

log = logging.getLogger("distri")


@contextmanager
def sync_warnings(enabled: bool) -> Iterator[None]:
    """Have torch warn, or not, whenever the CPU waits for the GPU."""
    if not torch.cuda.is_initialized():
        yield
        return
    earlier = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode(int(enabled))
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(earlier)


def time_on_gpu(function: Callable[[], object]) -> float:
    """Time GPU work as a replay sees it, since launching takes longer than a small kernel."""
    if (once := _seconds(function)) > _LONG_SECONDS:
        return once
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        function()
    return min(_seconds(graph.replay, repeats=3) for _ in range(3))


def _seconds(function: Callable[[], object], repeats: int = 1) -> float:
    torch.cuda.synchronize()
    started = time.perf_counter()
    for _ in range(repeats):
        function()
    torch.cuda.synchronize()
    return (time.perf_counter() - started) / repeats


class FastestAttention:
    """Stands in for `scaled_dot_product_attention`. A worker keeps one for its whole life."""

    def __init__(
        self,
        candidates: Sequence[SDPBackend] = _CANDIDATES,
        timer: Callable[[Callable[[], object]], float] = time_on_gpu,
    ) -> None:
        self._candidates, self._timer = candidates, timer
        # None stands for ComfyUI's own choice. `choices` has an entry for each exact shape, and
        # `_fastest` one for all shapes of about one size.
        self.choices: dict[Hashable, SDPBackend | None] = {}
        self._fastest: dict[Hashable, SDPBackend | None] = {}

    @torch.compiler.disable
    def __call__(
        self, stock: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, **options: object
    ) -> Tensor:
        if options.get("attn_mask") is not None:
            return stock(q, k, v, **options)  # A mask's layout decides which kernels take it.
        if _is_choice_restricted():
            return stock(q, k, v, **options)
        key = (q.dtype, *((t.shape, t.stride()) for t in (q, k, v)), repr(options))
        # The first call of any shape is eager, so this never runs inside a capture.
        if key not in self.choices:
            with sync_warnings(False):  # These waits are not the model's.
                self.choices[key] = self._choose(stock, *_some_heads(q, k, v), **options)
        backend = self.choices[key]
        return _attend(backend, q, k, v, **options) if backend else stock(q, k, v, **options)

    def _choose(
        self, stock: Callable[..., Tensor], *qkv: Tensor, **options: Any
    ) -> SDPBackend | None:
        expected = stock(*qkv, **options).float()

        def is_right(backend: SDPBackend) -> bool:
            try:
                # Before it raises, torch warns of every kernel that it has passed over.
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    output = _attend(backend, *qkv, **options).float()
            except RuntimeError:  # It is not built for this GPU, dtype, head size or length.
                return False
            return bool((output - expected).norm() < 0.02 * expected.norm())

        # Where text is part of the sequence, each prompt has another length. It is timed once.
        lengths = (round(4 * math.log2(max(t.shape[-2], 1))) for t in qkv[:2])
        size = (qkv[0].dtype, qkv[0].shape[:-2], qkv[0].shape[-1], *lengths, repr(options))
        if size in self._fastest:
            known = self._fastest[size]
            return known if known and is_right(known) else None
        best, best_time = None, self._timer(partial(stock, *qkv, **options)) * _MARGIN
        for backend in filter(is_right, self._candidates):
            if (seconds := self._timer(partial(_attend, backend, *qkv, **options))) < best_time:
                best, best_time = backend, seconds
        log.debug("attention %s uses %s", [tuple(t.shape) for t in qkv], best or "the default")
        self._fastest[size] = best
        return best


def _is_choice_restricted() -> bool:
    """Whether a node has turned a kernel off, or has asked for results that never vary."""
    cuda = torch.backends.cuda
    are_on = (cuda.cudnn_sdp_enabled(), cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled())
    return not all(are_on) or torch.are_deterministic_algorithms_enabled()


def _some_heads(*qkv: Tensor) -> tuple[Tensor, ...]:
    """Of `[B, heads, tokens, size]`, take as few heads as keep a GPU busy. All cost the same."""
    query, key, _ = qkv
    if query.ndim != 4 or query.shape[1] != key.shape[1]:
        return qkv
    heads = math.ceil(_TIMED_QUERIES / max(len(query) * query.shape[2], 1))
    return tuple(tensor[:, :heads] for tensor in qkv)


def _attend(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    with sdpa_kernel(backend):
        return F.scaled_dot_product_attention(q, k, v, **options)
