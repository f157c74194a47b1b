"""Stands in for a denoiser's innermost forward, and has the workers run it."""

import inspect
import itertools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from ..parallel_core import nested
from ..parallel_core.compose import Fit
from ..parallel_core.layers.branches import Place
from ..parallel_core.nested import Inputs
from ..parallel_core.plan import split
from ..parallel_core.runtime.session import Job
from ..parallel_core.weights.comfy_loader import seam_of
from ..parallel_core.weights.source import Source
from . import refusals
from .host import SESSION

# Their work is done by the time that the call gets here.
_HOST_OPTIONS = {
    *("wrappers", "callbacks", "easycache", "context_window", "prefetch_dynamic_vbars", "uuids"),
    *("patches", "patches_replace"),  # empty, or the call is refused
}
_serials = itertools.count()


class RemoteDenoiser:
    """One for each loaded model, shared by all clones of its patcher.

    It holds the model weakly. A cycle would keep the workers' memory until a full collection.
    """

    def __init__(self, base_model: Any, source: Source) -> None:
        denoiser = base_model.diffusion_model
        self.model_id = next(_serials)
        self.source = replace(
            source, dtype=denoiser.dtype, cast=base_model.manual_cast_dtype, settled=True
        )
        self._base_model = weakref.ref(base_model)
        self._active: tuple[Job, Fit] | None = None
        self._run: int | None = None

        seam = seam_of(denoiser)
        self._signature = inspect.signature(getattr(denoiser, seam))
        setattr(denoiser, seam, self._forward)
        base_model.memory_required = self._memory_required
        weakref.finalize(base_model, SESSION.discard, self.model_id).atexit = False

    def activate(self, job: Job, fit: Fit) -> None:
        """Calls use this job from now on, as a stock model uses the last patches loaded."""
        self._active = job, fit

    def begin_run(self, latent_shape: Sequence[int]) -> None:
        assert self._active
        job, fit = self._active
        fit.check_latent(latent_shape)
        SESSION.prepare(job, self._working_bytes([2 * latent_shape[0], *latent_shape[1:]]))
        self._run = next(_serials)

    def end_run(self) -> None:
        self._run = None
        SESSION.finish()

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._active is None:
            raise RuntimeError("A Distri model was called before ComfyUI loaded it. Use a sampler.")
        job, fit = self._active
        inputs = nested.name_arguments(self._signature, args, kwargs)
        options = inputs.get("transformer_options") or {}
        refusals.check_options(options)
        unused = _HOST_OPTIONS.union(fit.policy.unused_options if fit.policy else ())
        inputs["transformer_options"] = {k: v for k, v in options.items() if k not in unused}
        refusals.check_inputs(inputs)
        latent = nested.tensors(inputs)[0]
        fit.check_latent(latent.shape)

        parts = _halves(inputs, len(options.get("cond_or_uncond", [0])), job.plan.cfg)
        outputs = SESSION.call(job, parts, self._place(options))
        return nested.map_tensors(lambda t: t.to(latent.device), nested.join_samples(outputs))

    def _place(self, options: dict[str, Any]) -> Place:
        if self._run is None or not {"sigmas", "sample_sigmas"} <= options.keys():
            return Place(next(_serials), 0, 0.0, None)  # a run of its own, so never stale
        sigma = float(options["sigmas"].max())
        # The last step that starts at or above this sigma; samplers also call in between.
        step = sum(start >= sigma * (1 - 1e-5) for start in options["sample_sigmas"].tolist()) - 1
        chunks = zip(options.get("uuids", ()), options.get("cond_or_uncond", ()), strict=False)
        return Place(self._run, max(step, 0), sigma, tuple((str(u), c) for u, c in chunks))

    def _stock_estimate(self) -> Callable[..., float]:
        model: Any = self._base_model()
        return partial(type(model).memory_required, model)

    def _working_bytes(self, shape: Sequence[int], **conds: Any) -> int:
        """A rank's activations and stale buffers, from ComfyUI's estimate for one device."""
        assert self._active
        plan = self._active[0].plan
        whole = self._stock_estimate()(shape, **conds)
        # Every rank keeps all bands' keys and values: about twice that estimate for SDXL.
        stale = 2 * whole / plan.cfg if plan.patch > 1 and plan.patch_mode != "sync" else 0
        return int(whole / plan.world_size + stale)

    def _memory_required(self, input_shape: Sequence[int], **conds: Any) -> float:
        """ComfyUI batches cond with uncond if this fits in the host. What counts is the workers."""
        if self._run is None or self._active is None:
            return 0  # the host itself runs no layer, and `begin_run` makes room for a worker
        share = self._stock_estimate()(input_shape, **conds) / self._active[0].plan.world_size
        return 0 if 1.5 * share < SESSION.spare_bytes() else float("inf")


def _halves(inputs: Inputs, chunks: int, teams: int) -> list[Inputs]:
    """The batch, cut between conditionings: within one, a video model mixes the samples."""
    batch = len(nested.tensors(inputs)[0])
    if teams == 1 or chunks == 1 or batch % chunks:
        return [inputs]
    options, size, parts = inputs["transformer_options"], batch // chunks, []
    for share in split(chunks, teams):
        part = nested.take_samples(inputs, batch, range(share.start * size, share.stop * size))
        part["transformer_options"] = dict(options)  # its sigmas are per image, not per chunk
        if "cond_or_uncond" in options:
            own = options["cond_or_uncond"][share.start : share.stop]
            part["transformer_options"]["cond_or_uncond"] = own
        parts.append(part)
    return parts
