"""The MODEL that our nodes return: a `ModelPatcher` whose weights live in the workers."""

import logging
from collections import namedtuple
from dataclasses import replace
from functools import partial
from typing import Any

import comfy.lora
import comfy.model_management
import comfy.model_patcher
import comfy.utils
import torch
from comfy.patcher_extension import WrapperExecutor, WrappersMP, add_wrapper_with_key

from ...parallel_core.comfyui.loader import Loaded
from ...parallel_core.comfyui.source import Source
from ...parallel_core.hardware.devices import machine_of
from ...parallel_core.plan import Plan, describe
from ...parallel_core.runtime.job import Job
from . import compiling, controlnet, refusals
from .auto_plan import Auto
from .controlnet_shared_layers import lend
from .denoiser import RemoteDenoiser
from .dtypes import common_cast
from .host import HostServices
from .settings import Settings

_KEY = "distri"
# All that nodes add to a patcher. The rest belongs to its model's weights.
_ADDED = (
    *("patches", "patches_uuid", "object_patches", "weight_wrapper_patches", "model_options"),
    *("force_cast_weights", "attachments", "additional_models", "callbacks", "wrappers"),
    *("injections", "hook_patches", "forced_hooks", "hook_mode", "load_device"),
)
_Backup = namedtuple("_Backup", ["weight", "inplace_update"])  # as ModelPatcher restores it
_patched_shape = getattr(comfy.lora, "calculate_shape", lambda _, weight, __: weight.shape)

log = logging.getLogger("distri")


class RemotePatcher(comfy.model_patcher.ModelPatcher):
    """Never moves or patches a weight. To ComfyUI it weighs what workers hold on ComfyUI's GPU."""

    _loaded_to_be_read = False

    @classmethod
    def adopt(cls, loaded: Loaded, source: Source, host: HostServices) -> "RemotePatcher":
        """Take over a freshly loaded model."""
        model = loaded.patcher.model
        refusals.check_denoiser(model.diffusion_model)
        model.distri_remote = RemoteDenoiser(loaded, source, host)
        return cls(model, loaded.patcher.load_device, torch.device("cpu"))._enlisted()

    def clone(self, *args: Any, **kwargs: Any) -> Any:
        """ComfyUI lists a dead clone's parent in its place, and loses the model if both die at
        once, as after a failed prompt. So the parent is the first patcher, which outlives all."""
        clone = super().clone(*args, **kwargs)
        clone.parent = self.parent or self
        return clone

    def with_patches_of(self, stock: Any) -> "RemotePatcher":
        """A clone with all that nodes have added to `stock`, a patcher of the same file."""
        bridge = self.clone()
        vars(bridge).update({name: getattr(stock, name) for name in _ADDED})
        clone = bridge.clone()  # which copies the containers
        clone.remove_wrappers_with_key(WrappersMP.APPLY_MODEL, compiling.WRAPPER)
        return clone._enlisted()

    def _enlisted(self) -> "RemotePatcher":
        self.set_attachments(_KEY, Settings())
        # In the options, which is all that DualModelGuider takes of its second model.
        add_wrapper_with_key(
            WrappersMP.PREPARE_SAMPLING, _KEY, _prepare_sampling, self.model_options, True
        )
        self.add_wrapper_with_key(WrappersMP.CALC_COND_BATCH, _KEY, _calc_cond_batch)
        return self

    @property
    def remote(self) -> RemoteDenoiser:
        return self.model.distri_remote

    @property
    def settings(self) -> Settings:
        return self.attachments[_KEY]

    def configured(self, **plan: Any) -> "RemotePatcher":
        """A clone with other fields in its plan."""
        fields = vars(self.settings.plan) | plan
        if fields["patch"] > 1 and fields["ulysses"] * fields["ring"] > 1:
            model_plan = self.remote.model_plan(Plan())
            raise ValueError(
                "Patch and sequence parallel both split tokens, so they do not combine. "
                f"For {model_plan.family}, keep {model_plan.best_split} and bypass the other node."
            )
        return self.with_settings(plan=replace(self.settings.plan, **plan))

    def workers(self) -> tuple[tuple[str, ...], torch.dtype | None]:
        """The devices that they may be on, and the dtype that they compute in."""
        with self.remote.host.session.status.noting_errors():
            devices = self.settings.devices_from(
                self.load_device, self.remote.host.joined_devices()
            )
        source = self._source_for(devices)
        if self.settings.auto and (
            auto := self.settings.resolved(self.load_device, self.remote.host.joined_devices())[2]
        ):
            devices = (*devices, *(device for device in auto.devices if not machine_of(device)))
        return devices, source.cast or source.dtype

    def with_settings(self, **changes: Any) -> "RemotePatcher":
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

    def add_patches(
        self, patches: Any, strength_patch: float = 1.0, strength_model: float = 1.0
    ) -> list[Any]:
        # A LoRA for the text encoder alone still arrives here, with that encoder's keys.
        if not patches and strength_patch != 0:
            raise ValueError(
                f"This LoRA has no layer in common with the model ({type(self.model).__name__}), "
                "so it would do nothing. Use one that was made for this model, or bypass the node."
            )
        return super().add_patches(patches, strength_patch, strength_model)

    def add_wrapper_with_key(self, wrapper_type: str, key: str, wrapper: Any) -> None:
        if key != compiling.WRAPPER:
            super().add_wrapper_with_key(wrapper_type, key, wrapper)

    def add_weight_wrapper(self, *_: Any) -> None:
        refusals.refuse(refusals.TRAINING)  # now, before that node goes on to alter the model

    def apply_hooks(self, hooks: Any, *args: Any, **kwargs: Any) -> Any:
        self.remote.use_hooks(self, hooks)
        return super().apply_hooks(hooks, *args, **kwargs)

    def patch_hooks(self, hooks: Any) -> None:
        self.current_hooks = hooks

    def get_key_patches(self, *args: Any, **kwargs: Any) -> Any:
        self._loaded_to_be_read = False  # it lists the patches beside the weights
        return super().get_key_patches(*args, **kwargs)

    def model_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        if self._loaded_to_be_read and self.patches:
            refusals.refuse("reading weights with their LoRAs, as DiffControlNetLoader does")
        return super().model_state_dict(*args, **kwargs)

    def model_size(self) -> int:
        return self.loaded_size()

    def loaded_size(self) -> int:
        return self.remote.host.session.held_bytes(self.remote.model_id, str(self.load_device))

    def partially_load(
        self, device_to: Any, extra_memory: float = 0, force_patch_weights: bool = False
    ) -> int:
        self.unpatch_model(unpatch_weights=bool(self.backup))  # what another clone has set
        self.patch_model(device_to, force_patch_weights=force_patch_weights)
        return 0

    def load(self, device_to: Any = None, *_: Any, **kwargs: Any) -> None:
        try:
            with self.remote.host.session.status.noting_errors():
                refusals.check_patcher(self, kwargs.get("force_patch_weights", False))
                refusals.check_unaltered(self.model, self.remote.pristine)
                plan, devices, auto = self.settings.resolved(
                    self.load_device, self.remote.host.joined_devices()
                )
                if compiling.wants_compiled(self.model_options):
                    plan = replace(plan, compile=True)
        except ValueError:
            # ComfyUI has struck this model off its list by now, and could never unload it.
            self.remote.host.session.release(self.remote.model_id)
            raise
        # Stock applies patches to parameters alone, though a merge lists buffers too.
        weights = dict(self.model.named_parameters()) if self.patches else {}
        patches = {key: row for key, row in self.patches.items() if key in weights}
        # Without patches every clone has the same weights, whatever its uuid.
        patches_id = self.patches_uuid if patches else "none"
        remote, percent = self.remote, self.settings.resident_percent
        if auto:
            auto = self._in_its_own_dtype(auto)
        source = self._source_for(auto.devices if auto else devices)
        job = Job(remote.model_id, source, patches_id, patches, plan, devices, percent)
        remote.activate(job, auto, self.settings.nodes)
        self._loaded_to_be_read = not remote.is_running
        for key, row in patches.items():
            self._show_growth(key, weights[key], row)
        self.model.device = device_to

    def _in_its_own_dtype(self, auto: Auto) -> Auto:
        """Less the cards that would make all workers compute in another dtype than stock."""
        self.model.manual_cast_dtype = self.remote.source.cast
        cards = enumerate(auto.devices)
        able = [i for i, card in cards if not common_cast(self.model, [card], self.load_device)]
        if 0 < len(able) < len(auto.devices):
            log.info("Distri: Auto leaves out the cards that lack this model's dtype")
            shares = tuple(auto.shares[index] for index in able if auto.shares)
            return replace(auto, devices=tuple(auto.devices[i] for i in able), shares=shares)
        return auto

    def _source_for(self, devices: tuple[str, ...]) -> Source:
        source = self.remote.source
        self.model.manual_cast_dtype = source.cast
        if cast := common_cast(self.model, devices, self.load_device):
            log.info("Distri: all workers compute in %s, which each of their devices has", cast)
            self.model.manual_cast_dtype = cast  # ComfyUI casts the inputs to it
        return replace(source, cast=self.model.manual_cast_dtype)

    def _show_growth(self, key: str, weight: torch.Tensor, patches: list[Any]) -> None:
        """Flux's Canny and Depth LoRAs widen its input, and ComfyUI builds inputs to that shape."""
        shape = tuple(_patched_shape(patches, weight, key))
        if shape != weight.shape:
            self.backup.setdefault(key, _Backup(weight, inplace_update=False))
            comfy.utils.set_attr_param(self.model, key, weight.new_zeros(()).expand(shape))

    def unpatch_model(self, device_to: Any = None, unpatch_weights: bool = True) -> None:
        super().unpatch_model(None, unpatch_weights)

    def partially_unload(self, device_to: Any, memory_to_free: float = 0, **_: Any) -> int:
        """Only the ranks on ComfyUI's card give up weights, and only as many as it asks for."""
        before = self.loaded_size()
        self.remote.host.session.give_way(
            self.remote.model_id, str(self.load_device), memory_to_free
        )
        return before - self.loaded_size()

    def lies_on_other_cards(self) -> bool:
        return self.remote.host.session.lies_beyond(self.remote.model_id, str(self.load_device))

    def detach(self, unpatch_all: bool = True) -> Any:
        if unpatch_all:  # False comes before every repeat run, and from each clone's __del__
            self.remote.host.session.release(self.remote.model_id)
        return super().detach(unpatch_all)

    def cleanup(self) -> None:
        super().cleanup()
        self.remote.end_run()
        # ComfyUI may have unloaded it during the run, and does not know that it came back.
        if not any(self.is_clone(other) for other in comfy.model_management.loaded_models()):
            self.remote.host.session.release(self.remote.model_id)


def _innermost(executor: Any, ours: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs `ours` around ComfyUI's own function, and below the wrappers of all other nodes."""
    later = executor.wrappers[executor.idx + 1 :]
    below = WrapperExecutor.new_executor(partial(ours, executor.original), later)
    return below.execute(*args, **kwargs)


def _prepare_sampling(executor: Any, patcher: Any, *args: Any, **kwargs: Any) -> Any:
    """The one place before a run that sees both the conditioning and the latent's size."""
    if not isinstance(patcher, RemotePatcher):  # a guider may give our options to another model
        return executor(patcher, *args, **kwargs)
    return _innermost(executor, _begin_run, patcher, *args, **kwargs)


def _begin_run(
    stock: Any, patcher: RemotePatcher, latent_shape: Any, conds: Any, *args: Any, **kwargs: Any
) -> Any:
    remote, own = patcher.remote, controlnet.controls_of(conds.values())
    remote.for_the_run.undo()  # of one that failed before ComfyUI would clean up
    options = kwargs.get("model_options") or (args[0] if args else None) or patcher.model_options
    given = controlnet.for_the_workers(own, options, *patcher.workers()) if own else ()
    with controlnet.leaving_unloaded(own if given else ()):
        prepared = stock(patcher, latent_shape, conds, *args, **kwargs)
    patcher._loaded_to_be_read = False
    try:
        controlnet.load_on_demand(own if given else (), remote.for_the_run)
        lend(patcher, conds, remote.for_the_run)
        with remote.host.session.status.noting_errors():
            remote.begin_run(latent_shape, conds, prepared[2], given)
    except BaseException:
        patcher.remote.end_run()  # ComfyUI cleans up only what has begun
        raise
    return prepared


def _calc_cond_batch(executor: Any, model: Any, *args: Any) -> Any:
    """Other nodes' wrappers expect one call with all prompts."""
    if not hasattr(model, "distri_remote"):
        return executor(model, *args)
    return _innermost(executor, model.distri_remote.evaluate, model, *args)
