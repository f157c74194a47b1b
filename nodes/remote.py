"""Stands in for a denoiser's innermost forward, and has the workers run it."""

import inspect
import itertools
import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ..parallel_core import nested
from ..parallel_core.compose import Fit
from ..parallel_core.layers.branches import Place
from ..parallel_core.nested import Inputs
from ..parallel_core.plan import Plan, split
from ..parallel_core.runtime.session import Job
from ..parallel_core.weights.comfy_loader import network_of, seam_of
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
        self._fits: dict[Plan, Fit] = {}
        self._job: Job | None = None
        self._run: int | None = None

        seam = seam_of(denoiser)
        self._signature = inspect.signature(getattr(denoiser, seam))
        setattr(denoiser, seam, self._forward)
        base_model.memory_required = self._memory_required
        weakref.finalize(base_model, SESSION.discard, self.model_id).atexit = False

    def fit(self, plan: Plan) -> Fit:
        """Raises if the model cannot be split so."""
        if plan not in self._fits:
            self._fits[plan] = Fit(self._network(), plan)
        return self._fits[plan]

    def activate(self, job: Job) -> None:
        """Calls use this job from now on, as a stock model uses the last patches loaded."""
        self._job = job

    def begin_run(self, latent_shape: Sequence[int]) -> None:
        job = self._active()
        self.fit(job.plan).check_latent(latent_shape)
        SESSION.prepare(job, self._working_bytes([2 * latent_shape[0], *latent_shape[1:]]))
        self._run = next(_serials)

    def end_run(self) -> None:
        self._run = None
        SESSION.finish()

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        job = self._active()
        fit = self.fit(job.plan)
        inputs = nested.name_arguments(self._signature, args, kwargs)
        options = inputs.get("transformer_options") or {}
        refusals.check_options(options)
        unused = _HOST_OPTIONS
        if fit.policy and not fit.policy.reads_schedule(self._network()):
            unused = unused | {"sigmas", "sample_sigmas", "cond_or_uncond"}
        inputs["transformer_options"] = {k: v for k, v in options.items() if k not in unused}
        refusals.check_inputs(inputs)
        latent = nested.tensors(inputs)[0]
        fit.check_latent(latent.shape)

        parts = _halves(inputs, len(options.get("cond_or_uncond", [0])), job.plan.cfg)
        outputs = SESSION.call(job, parts, self._place(options))
        return nested.map_tensors(lambda t: t.to(latent.device), nested.join_samples(outputs))

    def _active(self) -> Job:
        if self._job is None:
            raise RuntimeError("A Distri model was called before ComfyUI loaded it. Use a sampler.")
        return self._job

    def _network(self) -> Any:
        model: Any = self._base_model()
        return network_of(model.diffusion_model)

    def _place(self, options: dict[str, Any]) -> Place:
        if self._run is None or not {"sigmas", "sample_sigmas"} <= options.keys():
            return Place(next(_serials), 0, 0.0, None)  # a run of its own, so never stale
        sigma = float(options["sigmas"].max())
        # The last step that starts at or above this sigma; samplers also call in between.
        step = sum(start >= sigma * (1 - 1e-5) for start in options["sample_sigmas"].tolist()) - 1
        chunks = zip(options.get("uuids", ()), options.get("cond_or_uncond", ()), strict=False)
        return Place(self._run, max(step, 0), sigma, tuple((str(u), c) for u, c in chunks))

    def _activation_bytes(self, shape: Sequence[int], **conds: Any) -> float:
        """A rank's share of ComfyUI's estimate. Under TP the residual stream stays whole."""
        model, plan = self._base_model(), self._active().plan
        stock: Any = type(model)
        return stock.memory_required(model, shape, **conds) / (plan.cfg * plan.patch)

    def _working_bytes(self, shape: Sequence[int]) -> int:
        plan, share = self._active().plan, self._activation_bytes(shape)
        # Every rank keeps all bands' keys and values: for SDXL, about twice their activations.
        stale = 2 * plan.patch / plan.tp if plan.patch > 1 and plan.patch_mode != "sync" else 0
        return int(share * (2 + stale))  # twice, as graphs and eager calls share no memory

    def _memory_required(self, input_shape: Sequence[int], **conds: Any) -> float:
        """ComfyUI batches cond with uncond if this fits in the host. What counts is the workers."""
        if self._run is None:
            return 0  # the host itself runs no layer, and `begin_run` makes room for a worker
        fits = 1.5 * self._activation_bytes(input_shape, **conds) < SESSION.spare_bytes()
        return 0 if fits else float("inf")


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
