"""The MODEL that our nodes return: a `ModelPatcher` whose weights live in the workers."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial, wraps
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

import comfy.lora
import comfy.model_management
import comfy.utils
import torch
from comfy.hooks import HookGroup
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrappersMP, add_wrapper_with_key

from ...parallel_core.comfyui.gguf.patcher import GGUFPatcher
from ...parallel_core.comfyui.loader import Loaded
from ...parallel_core.comfyui.source import Source
from ...parallel_core.hardware.devices import machine_of
from ...parallel_core.plan import Plan, describe
from ...parallel_core.runtime.host.session import Session
from ...parallel_core.runtime.job import Job
from . import (
    compiling,
    dtypes,
    lora_shapes,
    node_names,
    object_patches,
    passed_on,
    recording,
    refusals,
    run_tracking,
)
from .denoiser import RemoteDenoiser
from .fallback import Fallback
from .host import HostServices
from .lora_warnings import lora_warnings_of
from .run import LoadedClone
from .sampling_wrappers import calc_cond_batch, prepare_sampling
from .settings import Settings
from .shown_dtypes import as_plain_parameters
from .stock_reports import StockNotice, nodes_for_workers
from .workflow_key import History, after_cloning, prompt_has_auto

Method = TypeVar("Method", bound=Callable[..., object])

_KEY = "distri"
# These attributes hold all that nodes add to a patcher. The others describe its model's weights.
_ADDED_BY_NODES = (
    *("patches", "patches_uuid", "object_patches", "weight_wrapper_patches", "model_options"),
    *("force_cast_weights", "attachments", "additional_models", "callbacks", "wrappers"),
    *("injections", "hook_patches", "forced_hooks", "hook_mode", "load_device"),
)
_patched_shape = getattr(comfy.lora, "calculate_shape", lambda _, weight, __: weight.shape)


class _Backup(NamedTuple):
    """An entry of `ModelPatcher.backup`, with the fields by which ComfyUI restores a weight."""

    weight: torch.Tensor
    inplace_update: bool


def _unless_in_comfyui(method: Method) -> Method:
    """While Auto has ComfyUI run the model, the stock patcher's method acts in this one's place."""

    @wraps(method)
    def choose(patcher: "RemotePatcher", *args: object, **kwargs: object) -> object:
        if patcher.remote.fallback.is_in_comfyui:
            return getattr(super(RemotePatcher, patcher), method.__name__)(*args, **kwargs)
        return method(patcher, *args, **kwargs)

    return cast(Method, choose)


def _unguarded(method: Method) -> Method:
    """ComfyUI moves and patches only weights of torch's own class, which guarded ones lack."""

    @wraps(method)
    def unguarded(patcher: "RemotePatcher", *args: object, **kwargs: object) -> object:
        with patcher.remote.write_guard.lifted():
            return method(patcher, *args, **kwargs)

    return cast(Method, unguarded)


class RemotePatcher(GGUFPatcher):
    """A patcher that never moves or patches a weight, but tells its `RemoteDenoiser` what to load.

    It lives in the host, and each node that changes the model makes a clone. Its size, to ComfyUI's
    memory manager, is what the workers hold on ComfyUI's own device. Only after Auto has fallen
    back to ComfyUI does it act as a stock patcher, which keeps any GGUF weights quantised.
    """

    history: History = {}  # noqa: RUF012  Each clone gets a new one, and none is ever changed.

    # Loading a stock model merges its LoRAs into its weights, and DiffControlNetLoader loads one
    # to read them. Ours would be the file's. So this is true from a `load` outside a run until the
    # caller shows that it does not rely on the merge: it samples, or it asks for the LoRAs by
    # `get_key_patches`. While it is true, `model_state_dict` refuses a model with LoRAs.
    caller_expects_patched_weights = False
    # There is an entry for each clone, up to this one, to which a node has added LoRA patches.
    _additions: tuple[lora_shapes.Addition, ...] = ()
    _has_added = False
    # These are the patches that fit, and the uuid of the patches that they were chosen from.
    _fitted: tuple[object, lora_shapes.Fitted] | None = None

    @classmethod
    def adopt(cls, loaded: Loaded, source: Source, host: HostServices) -> "RemotePatcher":
        """Take over a freshly loaded model."""
        model = loaded.patcher.model
        model.distri_remote = RemoteDenoiser(loaded, source, host)
        patcher = cls(model, loaded.patcher.load_device, torch.device("cpu"))
        patcher._add_settings_and_wrappers()
        patcher._fallback.follow(patcher)
        patcher.remote.weights.follow(patcher)
        patcher.remote.write_guard.turn_on()
        return patcher

    @property
    def remote(self) -> RemoteDenoiser:
        return self.model.distri_remote

    @property
    def settings(self) -> Settings:
        return self.attachments[_KEY]

    @property
    def warnings(self) -> tuple[str, ...]:
        """What each run of this clone must hear of, though ComfyUI has cached its nodes."""
        uuid, fitted = self._fitted or (None, None)
        of_shapes = fitted.warnings if fitted and uuid == self.patches_uuid else ()
        return (*self.settings.all_warnings(), *lora_warnings_of(self), *of_shapes)

    def with_warning(self, text: str) -> "RemotePatcher":
        return self.with_settings(warnings=(*self.settings.warnings, text))

    def with_patches_of(self, stock: ModelPatcher) -> "RemotePatcher":
        """A clone with all that nodes have added to `stock`, a patcher of the same file."""
        sharing = self.clone()
        for name in _ADDED_BY_NODES:
            setattr(sharing, name, getattr(stock, name))
        clone = sharing.clone()  # Cloning copies the containers, so `stock` keeps its own.
        clone._additions = lora_shapes.additions_of(stock)
        clone.remove_wrappers_with_key(WrappersMP.APPLY_MODEL, compiling.WRAPPER)
        clone._add_settings_and_wrappers()
        object_patches.take_over_outer_forward(clone)
        return clone

    def configured(self, **plan_fields: Any) -> "RemotePatcher":
        """A clone with those fields of its plan changed."""
        fields = vars(self.settings.plan) | plan_fields
        if fields["patch"] > 1 and fields["ulysses"] * fields["ring"] > 1:
            model_plan = self.remote.model_plan(Plan())
            raise ValueError(
                "Patch and sequence parallel both split tokens, so they do not combine. "
                f"For {model_plan.family}, keep {model_plan.best_split} and bypass the other node."
            )
        return self.with_settings(plan=replace(self.settings.plan, **plan_fields))

    def with_settings(self, **changes: Any) -> "RemotePatcher":
        """A clone with those fields of its settings changed, if the model can run its plan."""
        settings = replace(self.settings, **changes)
        if settings.auto and settings.plan.world_size > 1:
            raise ValueError(
                f"Distri Auto Parallel chooses the split, and another node sets "
                f"{describe(settings.plan)}. Bypass one of the two."
            )
        self.remote.model_plan(settings.plan)
        clone = self.clone()
        clone.set_attachments(_KEY, settings)
        return clone

    def devices_and_dtype(self) -> tuple[tuple[str, ...], torch.dtype | None]:
        """The devices that the workers may be on, and the dtype that they compute in."""
        joined = self.remote.host.joined_devices()
        with self._session.status.noting_errors():
            devices = self.settings.devices_from(self.load_device, joined)
        source = dtypes.with_nodes_choice(self.remote.source, self)
        source = dtypes.apply_common_cast(self.model, source, devices, self.load_device)
        if self.settings.auto and (auto := self.settings.resolved(self.load_device, joined)[2]):
            devices = (*devices, *(device for device in auto.devices if not machine_of(device)))
        return devices, source.compute or source.cast or source.dtype

    def lies_on_other_cards(self) -> bool:
        """Whether workers hold some of this model on another device than ComfyUI's."""
        return self._session.holds_on_other_devices(self.remote.model_id, str(self.load_device))

    def with_lora_node(self, message: str) -> str:
        """Put the node's name into a worker's message about a LoRA. A worker knows no nodes."""
        return lora_shapes.with_node_named(message, self, self._additions)

    def notice_of(self, message: str) -> StockNotice:
        """What to tell the user if the failure with that message leaves a run to ComfyUI."""
        unused = nodes_for_workers(self.settings, self.model_options)
        return StockNotice(
            message, Path(self.remote.source.path).name, self.settings.node_ids, unused
        )

    # These override how nodes add to a patcher, and how they read it.

    def clone(self, *args: object, **kwargs: object) -> "RemotePatcher":
        """Make the first patcher, which outlives all clones, the parent of each.

        ComfyUI lists a dead clone's parent in its place. It loses the model if both die at once,
        as they do after a failed prompt.
        """
        self._fallback.note_clone()
        clone = super().clone(*args, **kwargs)
        if clone.model is not self.model:  # A node has had `passed_on.open_as_stock` make a copy.
            clone.__class__, clone.size = GGUFPatcher, 0
            message = f"A copy of the model for {node_names.running_node()} has no workers."
            passed_on.report_copy(clone, self.remote.host, self.notice_of(message))
            return clone
        clone.parent, clone.history = self.parent or self, after_cloning(self.history)
        clone._additions, clone._fitted = self._additions, self._fitted
        return clone

    def add_patches(
        self,
        patches: dict[object, object],
        strength_patch: float = 1.0,
        strength_model: float = 1.0,
    ) -> list[object]:
        # A LoRA for the text encoder alone is not empty here: it arrives with that encoder's keys.
        if not patches and strength_patch != 0:
            raise lora_shapes.no_layer_fits(self, "This LoRA")
        if not self._has_added:
            self._additions += (lora_shapes.addition_to(self, node_names.running_node()),)
            self._has_added = True
        return super().add_patches(patches, strength_patch, strength_model)

    def add_wrapper_with_key(self, wrapper_type: str, key: str, wrapper: object) -> None:
        if key != compiling.WRAPPER:  # The workers compile, and the host does not.
            super().add_wrapper_with_key(wrapper_type, key, wrapper)

    def add_weight_wrapper(self, *args: object, **kwargs: object) -> None:
        if not (self.settings.auto or prompt_has_auto()):
            # Refuse at once, before that node alters the model.
            refusals.refuse(f"the weight wrappers of {node_names.running_node()}")
        super().add_weight_wrapper(*args, **kwargs)

    def apply_hooks(self, hooks: HookGroup | None, *args: object, **kwargs: object) -> object:
        if run := self.remote.run:
            run.use_hooks(self, hooks)
        return super().apply_hooks(hooks, *args, **kwargs)

    def patch_hooks(self, hooks: HookGroup | None) -> None:
        if self._fallback.is_in_comfyui:
            # ComfyUI writes hook LoRAs into the weights.
            self._fallback.weights.make_writable(self.get_combined_hook_patches(hooks))
            super().patch_hooks(hooks)
        else:
            self.current_hooks = hooks  # The workers patch the weights.

    def get_key_patches(self, *args: object, **kwargs: object) -> dict[str, list[object]]:
        self.caller_expects_patched_weights = False
        return super().get_key_patches(*args, **kwargs)

    def model_state_dict(self, *args: object, **kwargs: object) -> dict[str, torch.Tensor]:
        if self.caller_expects_patched_weights and self.patches:
            subject = f"reading weights with their LoRAs, as {node_names.running_node()} does"
            self._fallback.attempt(partial(refusals.refuse, subject), lambda: None)
        return super().model_state_dict(*args, **kwargs)

    def state_dict_for_saving(self, *args: object, **kwargs: object) -> dict[str, torch.Tensor]:
        self.remote.write_guard.turn_off()  # The saver goes on to patch each weight.
        with as_plain_parameters(self.model):
            return super().state_dict_for_saving(*args, **kwargs)

    def patch_weight_to_device(self, key: str, *args: object, **kwargs: object) -> object:
        """A saver calls this as it writes each weight, and expects the dtype that it saw above."""
        with as_plain_parameters(self.model.get_submodule(key.rpartition(".")[0])):
            weight = super().patch_weight_to_device(key, *args, **kwargs)
            return weight.detach() if isinstance(weight, torch.nn.Parameter) else weight

    # These override how ComfyUI's memory manager loads and unloads a model.

    @_unless_in_comfyui
    def model_patches_models(self) -> list[ModelPatcher]:
        """The workers hold the second models of model patches. Only a wrapper's run in ComfyUI."""
        wrapper = self.model_options.get("model_function_wrapper")
        return wrapper.models() if hasattr(wrapper, "models") else []

    def model_size(self) -> int:
        return self._fallback.weights.nbytes if self._fallback.is_in_comfyui else self.loaded_size()

    @_unless_in_comfyui
    def loaded_size(self) -> int:
        return self._session.held_bytes(self.remote.model_id, str(self.load_device))

    def partially_load(
        self, device_to: torch.device, extra_memory: float = 0, force_patch_weights: bool = False
    ) -> int:
        def for_workers() -> int:
            # This undoes what another clone has set.
            self.unpatch_model(unpatch_weights=bool(self.backup))
            self.patch_model(device_to, force_patch_weights=force_patch_weights)
            return 0

        in_comfyui = partial(super().partially_load, device_to, extra_memory, force_patch_weights)
        with self.remote.write_guard.lifted():
            self._fallback.leave_comfyui_if_idle()
            self._fallback.follow(self)
            return self._fallback.attempt(for_workers, in_comfyui, is_load=True)

    @_unguarded
    @_unless_in_comfyui
    def load(self, device_to: torch.device | None = None, *_: object, **kwargs: object) -> None:
        """Make this clone's job the one that calls use. The workers load it when a run begins."""
        remote, settings, host_device = self.remote, self.settings, self.load_device
        weights = dict(self.model.named_parameters()) if self.patches else {}
        try:
            with self._session.status.noting_errors():
                remote.replacements.use_object_patches(object_patches.take_for_workers(self))
                refusals.check_patcher(self, bool(kwargs.get("force_patch_weights")))
                remote.check_unaltered()
                lora_patches = self._fitted_patches(weights).patches
                plan, devices, auto = settings.resolved(host_device, remote.host.joined_devices())
                if compiling.wants_compiled(self.model_options):
                    plan = replace(plan, compile=True)
        except ValueError:
            # ComfyUI has struck this model off its list by now, and could never unload it.
            self._session.release(remote.model_id)
            raise
        # Without LoRAs every clone has the same weights, whatever its uuid.
        lora_id = self.patches_uuid if lora_patches else "none"
        source = dtypes.with_nodes_choice(remote.source, self)
        if auto:
            auto = dtypes.without_devices_that_need_a_cast(auto, self.model, source, host_device)
        candidates = auto.devices if auto else devices
        source = dtypes.apply_common_cast(self.model, source, candidates, host_device)
        percent = settings.resident_percent
        job = Job(remote.model_id, source, lora_id, lora_patches, plan, devices, percent)
        is_open = settings.micro_batches == 0
        remote.use_clone(LoadedClone(job, auto, settings.node_ids, is_open, self.warnings))
        self.caller_expects_patched_weights = remote.run is None
        for key, row in lora_patches.items():
            self._show_patched_shape(key, weights[key], row)
        self.model.device = device_to

    @_unguarded
    @_unless_in_comfyui
    def unpatch_model(self, device_to: object = None, unpatch_weights: bool = True) -> None:
        super().unpatch_model(None, unpatch_weights)  # Views of the file must not be moved.

    def pin_weight_to_device(self, key: str) -> None:
        if not self._fallback.weights.is_mapped(key):  # CUDA cannot pin a read-only mapping.
            super().pin_weight_to_device(key)

    @_unguarded
    @_unless_in_comfyui
    def partially_unload(self, device_to: object, memory_to_free: float = 0, **_: object) -> int:
        """Only ranks on ComfyUI's device give up weights, and only as many as ComfyUI asks for."""
        before = self.loaded_size()
        self._session.evict(self.remote.model_id, str(self.load_device), memory_to_free)
        return before - self.loaded_size()

    @_unguarded
    def detach(self, unpatch_all: bool = True) -> object:
        # ComfyUI passes False before every repeated run, and when a clone is deleted.
        if unpatch_all:
            self._release()
        return super().detach(unpatch_all)

    def cleanup(self) -> None:
        super().cleanup()
        self.remote.end_run()
        run_tracking.note_cleanup(self._session.status)
        # ComfyUI may have unloaded the model in mid-run, unaware that the next call reloaded it.
        if not any(self.is_clone(other) for other in comfy.model_management.loaded_models()):
            self._release()

    @property
    def _fallback(self) -> Fallback:
        return self.remote.fallback

    @property
    def _session(self) -> Session:
        return self.remote.host.session

    def _release(self) -> None:
        self.remote.is_loaded = False
        if not self.remote.run:  # They may hold a stock loader's model, which must be free to go.
            self.remote.replacements.use_object_patches({})
        self._session.release(self.remote.model_id)
        self._fallback.leave_comfyui_if_idle()

    def _add_settings_and_wrappers(self) -> None:
        self.set_attachments(_KEY, Settings())
        run_tracking.track_runs_of(self, self._session.status, Path(self.remote.source.path).name)
        recording.record_runs_of(self)
        # This goes into the options, which are all that DualModelGuider takes of a second model.
        add_wrapper_with_key(
            WrappersMP.PREPARE_SAMPLING, _KEY, prepare_sampling, self.model_options, True
        )
        self.add_wrapper_with_key(WrappersMP.CALC_COND_BATCH, _KEY, calc_cond_batch)

    def _fitted_patches(self, weights: dict[str, torch.Tensor]) -> lora_shapes.Fitted:
        if not self._fitted or self._fitted[0] != self.patches_uuid:
            weights = lora_shapes.patched_by_stock(weights)
            lora_shapes.check_each_lora_fits(self, self._additions, weights)
            self._fitted = (self.patches_uuid, lora_shapes.fitted(self.patches, weights))
        return self._fitted[1]

    def _show_patched_shape(self, key: str, weight: torch.Tensor, patches: list[Any]) -> None:
        """Put a placeholder of the new shape in place of a weight that its LoRAs enlarge.

        Flux's Canny and Depth LoRAs widen its input layer, and ComfyUI builds inputs to that shape.
        """
        shape = tuple(_patched_shape(patches, weight, key))
        if shape != weight.shape:
            self.backup.setdefault(key, _Backup(weight.detach(), inplace_update=False))
            comfy.utils.set_attr_param(self.model, key, weight.new_zeros(()).expand(shape))
