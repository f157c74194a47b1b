"""Stands in for a denoiser's innermost forward, and has the workers run it."""

import inspect
import itertools
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from ..parallel_core import nested
from ..parallel_core.caching.decision import warn_if_short
from ..parallel_core.fit import Fit
from ..parallel_core.layers.attention import OVERRIDE
from ..parallel_core.layers.branches import Place
from ..parallel_core.memory import memory_limit, total_bytes
from ..parallel_core.plan import Plan
from ..parallel_core.runtime.job import Job
from ..parallel_core.weights.comfy_loader import network_of, seam_of
from ..parallel_core.weights.source import Source
from . import refusals
from .budget import Budget
from .halves import Halves
from .host import SESSION
from .shipping import pickled

# Their work is done by the time that the call gets here.
_HOST_OPTIONS = {
    *("wrappers", "callbacks", "easycache", "context_window", "prefetch_dynamic_vbars", "uuids"),
    *("patches", "patches_replace"),  # empty, or the call is refused
}
_serials = itertools.count()


@dataclass
class _Run:
    latent_shape: tuple[int, ...]
    budget: Budget
    serial: int = field(default_factory=_serials.__next__)
    is_new: bool = True
    provided: float = 0  # bytes that were set aside for what is kept between steps
    room: float = 0  # that there is for it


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
        self._halves = Halves()
        self._provided: dict[Hashable, float] = {}
        self._run: _Run | None = None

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

    def begin_run(self, latent_shape: Sequence[int], conds: dict[str, Any]) -> None:
        job = self._active()
        fit = self.fit(job.plan)
        fit.check_latent(latent_shape)
        run = _Run(tuple(latent_shape), Budget(self._base_model(), fit, job, latent_shape, conds))
        self._provide(run, *run.budget.kept(latent_shape))
        self._run = run

    def end_run(self) -> None:
        self._run = None
        SESSION.finish()

    def evaluate(self, stock: Callable[..., Any], *args: Any) -> Any:
        """All prompts of a step, which `stock` would evaluate one batch after another."""
        if self._active().plan.cfg == 1:
            return stock(*args)
        return self._halves.evaluate(stock, *args)

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        job = self._active()
        inputs = nested.name_arguments(self._signature, args, kwargs)
        options = inputs.get("transformer_options") or {}
        inputs["transformer_options"] = self._for_workers(options)
        refusals.check_inputs(inputs)  # first, since workers unpickle all bytes in a call
        if override := options.get(OVERRIDE):
            refusals.check_override(override, job.plan)
            with refusals.unless_it_travels(override):  # each time, as its pack may change it
                inputs["transformer_options"][OVERRIDE] = pickled(override)
        latent, place = nested.tensors(inputs)[0], self._place(options)
        self.fit(job.plan).check_latent(latent.shape)
        chunks = len(options.get("cond_or_uncond", [0]))
        self._count_branch(latent.shape, place, chunks)

        if job.plan.cfg == 1:
            output = SESSION.call(job, {0: (inputs, place)})[0]
        else:
            output = self._halves.call(partial(SESSION.call, job), (inputs, place), chunks)
        return nested.map_tensors(lambda tensor: tensor.to(latent.device), output)

    def _for_workers(self, options: dict[str, Any]) -> dict[str, Any]:
        plan = self._active().plan
        refusals.check_options(options)
        unused, policy = _HOST_OPTIONS, self.fit(plan).policy
        if options.get(OVERRIDE):
            unused = unused | {OVERRIDE}  # it travels as a pickle, and may read the schedule
        elif policy and not policy.reads_schedule(self._network()):
            unused = unused | {"sigmas", "sample_sigmas", "cond_or_uncond"}
        return {name: value for name, value in options.items() if name not in unused}

    def _count_branch(self, shape: Sequence[int], place: Place, chunks: int) -> None:
        """The first two steps show all that a run keeps."""
        run, plan = self._run, self._active().plan
        if run is None or place.step > 1 or not self.fit(plan).keeps_state:
            return
        if run.is_new and place.steps:
            warn_if_short(plan, place.steps)
        run.is_new = False
        kept = run.budget.kept_with(shape, place, chunks)
        if sum(kept) > run.provided:
            self._provide(run, *kept)
        self.fit(plan).check_kept(*kept, run.room)

    def _provide(self, run: _Run, stale: float, cached: float) -> None:
        """Have the workers ready, with room for those bytes if offload can make it."""
        job = self._active()
        # What not even an empty device could hold is refused before anything loads.
        empty = min(memory_limit(), *map(total_bytes, job.devices))
        self.fit(job.plan).check_kept(stale, cached, empty)
        # As much as the last run of this kind came to need, or weights would move twice in each.
        kind = (job.plan, run.latent_shape)
        run.provided = max(stale + cached, self._provided.get(kind, 0))
        self._provided = {kind: run.provided}
        SESSION.prepare(job, run.budget.need(run.provided))
        run.room = SESSION.room_to_keep()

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
        sigma, schedule = float(options["sigmas"].max()), options["sample_sigmas"].tolist()
        # The last step that starts at or above this sigma; samplers also call in between.
        step = max(sum(start >= sigma * (1 - 1e-5) for start in schedule) - 1, 0)
        gap = schedule[step] - schedule[min(step + 1, len(schedule) - 1)]
        between = max(schedule[step] - sigma, 0) / gap if gap > 0 else 0.0
        chunks = zip(options.get("uuids", ()), options.get("cond_or_uncond", ()), strict=False)
        frames = getattr(options.get("context_window"), "index_list", ())  # windows may move
        branch = (*((str(uuid), index) for uuid, index in chunks), tuple(map(int, frames)))
        return Place(self._run.serial, step, sigma, branch, between, len(schedule) - 1)

    def _memory_required(self, input_shape: Sequence[int], **conds: Any) -> float:
        """ComfyUI batches cond with uncond if this fits in the host. What counts is the workers."""
        if self._run is None:
            return 0  # the host itself runs no layer, and `begin_run` makes room for a worker
        halves = self._active().plan.cfg
        if input_shape[0] <= halves * self._run.latent_shape[0]:
            return 0  # no worker gets more than one prompt, so running them apart saves nothing
        needed = self._run.budget.activations(input_shape, **conds) / halves
        return 0 if 1.5 * needed < SESSION.spare_bytes() else float("inf")
