"""Keeps a run under Auto going after any failure: with a smaller plan, and last in ComfyUI.

    any plan --> batch and CFG parallel --> one worker --> ComfyUI

Only the piece of work that has failed is done again, so the sampler never notices. Failures are
caught where the host hands work to the workers, whatever their kind. One that stock would meet too
comes again in ComfyUI, and there it is raised.
"""

import logging
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeVar

import comfy.model_management
import torch
from comfy.model_base import BaseModel
from comfy.model_patcher import ModelPatcher
from torch import Tensor

from ...parallel_core.comfyui.source import OtherWeights
from ...parallel_core.runtime.host.pool import WorkerError, WorkerHung
from .auto_limits import Level, Limit, first_sentence, message_of
from .auto_plan import NoPlanFits
from .host_weights import HostWeights
from .lora_shapes import UnfitLora
from .refusals import RefusedUnderAnyPlan
from .run import LoadedClone
from .running_prompt import running_node_id
from .stock_network import StockNetwork
from .workflow_key import WorkflowKey, prompt_has_auto, workflow_key

if TYPE_CHECKING:
    from .denoiser import RemoteDenoiser
    from .patcher import RemotePatcher

Result = TypeVar("Result")
# Has ComfyUI load a patcher and the run's other models, with memory left for the run.
Prepare = Callable[["RemotePatcher"], object]

_WORKFLOWS_KEPT = 32
_FOR_COMPARISON = Limit(Level.COMFYUI, "The run is compared with one card.")
_UNDER_ANY_PLAN = (RefusedUnderAnyPlan, NoPlanFits, OtherWeights)

log = logging.getLogger("distri")


@dataclass
class _Sampling:
    """One sampler invocation under Auto. Unlike its `Run`, it goes on in ComfyUI."""

    key: WorkflowKey
    prepare: Prepare
    limit: Limit | None
    restart: str | None = None  # If set, the run has had new workers once, for this reason.
    fails_in_comfyui: bool = False


class Fallback:
    """Decides where one model's work is done. It lives in the host, as long as the model.

    A model that has run in ComfyUI stays loaded there, as a stock one would, until ComfyUI unloads
    it or a run can use the workers.

    Attributes:
        weights: Those of the host's denoiser.
    """

    def __init__(self, remote: "RemoteDenoiser", model: BaseModel) -> None:
        self.weights = HostWeights(model.diffusion_model, remote.dtypes)
        self._remote: RemoteDenoiser = weakref.proxy(remote)
        self._model: BaseModel = weakref.proxy(model)
        self._host, self._status = remote.host, remote.host.session.status
        self._limits: dict[WorkflowKey, Limit] = {}
        self._sampling: _Sampling | None = None
        # These are the patcher that ComfyUI has loaded last, and the one that outlives all clones.
        self._patchers: Sequence[weakref.ref[RemotePatcher]] = ()
        self._stock: StockNetwork | None = None
        self._must_refuse = False  # A sampler runs a MODEL that has not come through Auto.
        self._is_attempting = False
        self._awaits_load = False  # ComfyUI has loaded the model for the workers, and not since.
        self._last_limit: Limit | None = None  # The last run has ended under this.
        self._is_repeating, self._repeats_in_comfyui = False, False

    @property
    def is_in_comfyui(self) -> bool:
        return self.weights.are_real

    @property
    def is_idle_in_comfyui(self) -> bool:
        return self.is_in_comfyui and not (self._sampling or self._is_attempting)

    @property
    def is_allowed(self) -> bool:
        """Whether a failure may be got round. A Set node's user has asked for that very split."""
        if self._sampling or self._must_refuse:
            return not self._must_refuse
        return self._patcher.settings.auto or prompt_has_auto()

    def follow(self, patcher: "RemotePatcher") -> None:
        """Take note of the patcher whose LoRAs and settings hold from now on."""
        self._patchers = (weakref.ref(patcher), weakref.ref(patcher.parent or patcher))

    def stand_in_for(self, stock: ModelPatcher) -> None:
        """Take note of the stock loader's network, which nodes before ours may refer to."""
        if self._stock:
            self._stock.stop_watching()
        self._stock = StockNetwork(stock, self.weights.layers)

    def limited(self, clone: LoadedClone) -> LoadedClone:
        """Return `clone` with what is left of Auto's choices in this run."""
        if not (clone.auto and (sampling := self._sampling)):
            return clone
        warnings = (*clone.warnings, sampling.restart) if sampling.restart else clone.warnings
        return replace(clone, auto=clone.auto.within(sampling.limit), warnings=warnings)

    def begin(self, patcher: "RemotePatcher", shape: Sequence[int], prepare: Prepare) -> None:
        """Begin a sampler's run where the last run of this workflow has ended up."""
        self.follow(patcher)
        if self._stock:
            self._stock.watch_calls(patcher)
        may_fall_back = patcher.settings.auto or self._repeats_in_comfyui
        self._sampling, limit, self._must_refuse = None, None, not may_fall_back
        if may_fall_back:
            key = workflow_key(patcher.history, shape)
            limit = self._limit_of_repeat if self._is_repeating else self._limits.get(key)
            self._sampling = _Sampling(key, prepare, limit)
        if limit and limit.level is Level.COMFYUI:
            self._enter_comfyui(limit.message)
        else:
            self._leave_comfyui()

    def end(self) -> None:
        if self._stock:
            self._stock.stop_watching()
        sampling, self._sampling, self._must_refuse = self._sampling, None, False
        if not self._is_repeating:
            self._last_limit = sampling.limit if sampling else None
        if sampling and sampling.fails_in_comfyui:
            self._limits.pop(sampling.key, None)  # The workers were not at fault.

    @contextmanager
    def repeating(self, in_comfyui: bool) -> Iterator[None]:
        """Have a comparison's runs go where the last run has, or else to ComfyUI, under any nodes.

        Any failure ends such a run, and it leaves no limit behind.
        """
        self._is_repeating, self._repeats_in_comfyui = True, in_comfyui
        try:
            yield
        finally:
            self._is_repeating, self._repeats_in_comfyui = False, False

    def attempt(
        self,
        in_workers: Callable[[], Result],
        in_comfyui: Callable[[], Result],
        is_load: bool = False,
    ) -> Result:
        """Do a piece of work in the workers, under ever smaller plans, or else in ComfyUI.

        Of nested attempts only the outermost acts on a failure. So under CFG parallel, where the
        second prompt's call comes within the first one's, both are made again in stock's order.
        """
        if self._is_attempting:
            return in_comfyui() if self.is_in_comfyui else in_workers()
        if not (self.is_in_comfyui or self.is_allowed):
            with self._naming_loras():
                return in_workers()
        patcher = self._model.current_patcher
        hooks = patcher.current_hooks if patcher else None

        def restore_hooks() -> None:
            if patcher:
                patcher.apply_hooks(hooks)

        with self._attempting():
            has_failed = False
            while not self.is_in_comfyui:
                try:
                    with self._status.holding_back_errors(), self._naming_loras():
                        if has_failed and not is_load and (run := self._remote.run):
                            run.plan_anew(self._remote.clone)
                            restore_hooks()
                        return in_workers()
                except Exception as error:
                    # Weights and LoRAs go by their layers' paths, and a node may have moved layers
                    # just for this call. So `evaluate` loads the model, and makes the step again.
                    if self._sampling and not is_load and self._has_moved_layers():
                        raise
                    self._step_back(error)
                    has_failed = True
            with self._noting_failure():
                if self._awaits_load and not is_load:
                    self._load_in_comfyui()
                    restore_hooks()
                return in_comfyui()

    def evaluate(
        self, in_workers: Callable[[], Result], in_comfyui: Callable[[], Result]
    ) -> Result:
        """Evaluate a step. Its calls make their own attempts, but the host's part may fail too.

        A ControlNet may lack the memory that a worker holds, or a wrapper may read a weight.
        """
        if not self._sampling:
            return in_workers()
        if not self.is_in_comfyui:
            try:
                with self._status.holding_back_errors():
                    return in_workers()
            except Exception as error:
                self._raise_if_final(error)
                if not self.is_in_comfyui:
                    self._set_limit(Limit(Level.COMFYUI, message_of(error)))
        with self._noting_failure():
            if self._awaits_load:
                self._load_in_comfyui()
            return in_comfyui()

    def check_stock_model(self) -> None:
        if self._stock:
            self._stock.check_model()

    def has_changes_around_seam(self) -> bool:
        """Whether a call in ComfyUI must join the loader's network before it gets to the seam."""
        if self._stock is None or self._stock.is_joined:
            return False
        return self._stock.has_changes_around_seam(self.weights.layers[""])

    def calling_in_comfyui(self) -> AbstractContextManager[None]:
        return self._stock.joined() if self._stock and not self._stock.is_joined else nullcontext()

    def prepare_in_comfyui(self) -> Any:
        """Have ComfyUI load the model for the sampler's run, as it would a stock one."""
        assert self._sampling
        self._awaits_load = False
        if self._stock:
            self._stock.unload()
        return self._sampling.prepare(self._patcher)

    def note_clone(self) -> None:
        """A node that is no sampler may go on to change a weight, and a real one would not last."""
        if self.is_in_comfyui and all(key.sampler != running_node_id() for key in self._limits):
            self.leave_comfyui_if_idle()

    def leave_comfyui_if_idle(self) -> None:
        if self.is_idle_in_comfyui:
            self._leave_comfyui()

    @property
    def _patcher(self) -> "RemotePatcher":
        return next(patcher for reference in self._patchers if (patcher := reference()))

    @property
    def _limit_of_repeat(self) -> Limit | None:
        return _FOR_COMPARISON if self._repeats_in_comfyui else self._last_limit

    @contextmanager
    def _attempting(self) -> Iterator[None]:
        self._is_attempting = True
        try:
            with self._status.noting_errors():
                yield
        finally:
            self._is_attempting = False

    @contextmanager
    def _naming_loras(self) -> Iterator[None]:
        try:
            yield
        except WorkerError as error:
            error.args = (self._patcher.with_lora_node(str(error)),)
            raise

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        has_failed = False
        try:
            yield
        except Exception as error:
            has_failed = not _is_cancel(error)
            raise
        finally:
            if self._sampling:
                self._sampling.fails_in_comfyui = has_failed

    def _raise_if_final(self, error: Exception) -> None:
        """Nothing gets round a cancel, a useless LoRA, or the user's stopping the workers."""
        was_stopped = isinstance(error, WorkerError) and self._host.session.was_stopped
        if self._is_repeating or was_stopped or _is_cancel(error) or isinstance(error, UnfitLora):
            raise error

    def _has_moved_layers(self) -> bool:
        return self.weights.has_moved_layers() or bool(
            self._stock and self._stock.has_moved_layers()
        )

    def _step_back(self, error: Exception) -> None:
        """Rule out what has failed."""
        self._raise_if_final(error)
        self._status.give_up_plan()
        sampling, run, message = self._sampling, self._remote.run, message_of(error)
        if not (sampling and run) or isinstance(error, _UNDER_ANY_PLAN):
            # Free memory changes between runs, and the planner's answer takes no time.
            return self._set_limit(Limit(Level.COMFYUI, message), not isinstance(error, NoPlanFits))
        if _may_not_recur(error) and not sampling.restart:
            sampling.restart = f"Auto has gone on with new workers. {first_sentence(message)}"
            return None
        level = Level(sampling.limit.level + 1 if sampling.limit else Level.WHOLE_IMAGE)
        if run.is_plan_chosen:
            level = max(level, Level.below(run.job.plan))
        self._set_limit(Limit(level, message))

    def _set_limit(self, limit: Limit, is_lasting: bool = True) -> None:
        if sampling := self._sampling:
            sampling.limit = limit
            if is_lasting:
                self._limits = dict(list(self._limits.items())[-_WORKFLOWS_KEPT:])
                self._limits[sampling.key] = limit
        if limit.level is Level.COMFYUI:
            self._enter_comfyui(limit.message)

    def _enter_comfyui(self, message: str) -> None:
        """Free the workers' memory, and give the host weights that ComfyUI can load."""
        remote, patcher = self._remote, self._patcher
        # The real weights may lie in a file that is gone, or lack a change to the loader's model.
        is_outdated = remote.source.has_changed or self.weights.are_borrowed
        if is_outdated or (self.is_in_comfyui and remote.weights.has_stock_model_changed()):
            self._leave_comfyui()
        other_weights = None if self.is_in_comfyui else self._weights_in_place_of_file()
        notice = patcher.notice_of(message)
        if not self._is_repeating:
            notice.announce(self._host, patcher.load_device)
        remote.leave_workers()
        if self._sampling or self._status.awaits_plan:
            notice.begin_run(self._status, patcher.load_device)
        if not self.is_in_comfyui:
            with remote.write_guard.lifted():
                patcher.unpatch_model()
                self.weights.make_real(other_weights)
            self._model.manual_cast_dtype = remote.source.cast  # The workers may have had another.
            self._model.device = patcher.offload_device
            self._awaits_load = True

    def _weights_in_place_of_file(self) -> dict[str, Tensor] | None:
        """Return the loader's own weights if they are not the file's. Raise if there are none."""
        try:
            self._remote.weights.check()
        except OtherWeights:
            if not self._stock or self._stock.has_moved_layers():
                raise
            return self._remote.weights.of_stock_model()
        except ValueError:
            pass  # A node has changed the host's own weights, and those are what ComfyUI will run.
        return None

    def _leave_comfyui(self) -> None:
        """Have the host hold no weights again."""
        if self.is_in_comfyui:
            with self._remote.write_guard.lifted():
                self._patcher.unpatch_model(None)
                self.weights.restore_views(keeps_changes=not self._remote.source.has_changed)

    def _load_in_comfyui(self) -> None:
        patcher, self._awaits_load = self._patcher, False
        if self._sampling:
            self.prepare_in_comfyui()
        elif patcher in comfy.model_management.loaded_models():
            comfy.model_management.load_models_gpu([patcher])


def _is_cancel(error: Exception) -> bool:
    return isinstance(error, comfy.model_management.InterruptProcessingException)


def _may_not_recur(error: Exception) -> bool:
    """After a lack of memory or a broken capture, the session gives new workers an easier task."""
    if isinstance(error, WorkerError):
        return error.summary is None and not isinstance(error, WorkerHung)
    return isinstance(error, torch.cuda.OutOfMemoryError)
