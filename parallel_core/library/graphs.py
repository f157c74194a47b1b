"""Decides before each of a script's calls whether the engine may replay it as a CUDA graph.

A worker owns its model, and knows when it changes. A script may change its model at any time, on
any rank, and says nothing. So whatever a graph freezes is checked before each call, and the ranks
vote. Graphs are dropped after any change, and whatever cannot be checked keeps the call eager.
"""

import atexit
import logging
import sys
import weakref
from collections.abc import Collection, Iterator
from enum import IntEnum
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import nested
from ..comfyui import setup as comfy_setup
from ..comm.backends import call_before_shutdown
from ..comm.mesh import Mesh
from ..engine.cuda_graphs import Capture, CudaCapture
from ..engine.engine import Engine
from ..nested import Inputs
from . import foreign_hooks
from .snapshot import ModelSnapshot, is_plain_tensor

# The script's VAE and text encoders cannot use the graphs' memory, so most is left to them.
_SHARE_OF_FREE_MEMORY = 0.25
# The layers of these packages keep all their state in attributes, where a snapshot sees it.
_KNOWN_PACKAGES = ("torch", "diffusers", "peft", "comfy", __name__.partition(".")[0])
_PLAIN_VALUES = (type(None), int, float, str, torch.dtype, torch.device)
# These are diffusers' names for torch's own kernels. Others may launch outside the capture.
_NATIVE_BACKENDS = ("native", "_native_cudnn", "_native_efficient", "_native_flash", "_native_math")

_holding_nccl: "weakref.WeakSet[GraphGate]" = weakref.WeakSet()

log = logging.getLogger("distri")


def has_graphs() -> bool:
    return torch.cuda.is_available()


def capture_for(device: torch.device) -> Capture | None:
    if device.type != "cuda":
        return None
    return CudaCapture(_SHARE_OF_FREE_MEMORY, remedy="Run it again with DISTRI_EAGER=1.")


class _Vote(IntEnum):
    """What a rank wants for the next call. The lowest vote wins."""

    EAGER = 0
    RESTART = 1
    KEEP = 2


class GraphGate:
    """Turns one engine's graphs off, on and anew. It lives in a script's rank, with that engine."""

    def __init__(
        self,
        engine: Engine,
        mesh: Mesh,
        modules: Collection[nn.Module],
        lasting_obstacle: str | None,
    ) -> None:
        """Make it right after `engine`, while every wrapper on `modules` is still the engine's."""
        self._engine, self._mesh, self._modules = engine, mesh, modules
        self._lasting_obstacle = lasting_obstacle
        self._own_forwards = {module: vars(module).get("forward") for module in modules}
        self._snapshot: ModelSnapshot | None = None
        self._model_obstacle: str | None = None  # It holds for as long as the snapshot does.
        self._settings: tuple[object, ...] = ()
        self._logged: str | None = None
        self.is_open = False  # True while the engine may hold graphs.
        if mesh.world.size > 1 and mesh.breaks is None:
            _drop_graphs_before_shutdown()
            _holding_nccl.add(self)

    def prepare(self, inputs: Inputs, device: torch.device) -> None:
        """Every rank must call this before each call of the engine."""
        capture = capture_for(device)
        obstacle = self._call_obstacle(inputs, device) if capture else "the model is on no GPU"
        has_changed = False
        if obstacle is None:
            has_changed = self._notice_changes(device)
            obstacle = self._model_obstacle
        else:
            self._snapshot = None  # It would keep alive the weights that the script replaces.
        if obstacle:
            own = _Vote.EAGER
        else:
            own = _Vote.KEEP if self.is_open and not has_changed else _Vote.RESTART
        outcome = self._mesh.cpu_group.all_reduce_min(own)
        if outcome == _Vote.EAGER:
            self.close(obstacle or "another rank cannot capture")
        elif outcome == _Vote.RESTART:
            assert capture
            self._engine.restart_graphs(capture)
            self.is_open = True

    def close(self, reason: str) -> None:
        """Free the graphs. One rank may do so alone, as its next vote tells the others."""
        self._engine.run_eagerly(reason)
        self.is_open = False

    def log_reason(self) -> None:
        """Say why the last call got no graph, unless the reason has just been given."""
        reason = self._engine.last_call()["eager_because"]
        if reason and reason != self._logged and self._mesh.world.rank == 0:
            log.info("Distri: running without CUDA graphs, as %s", reason)
            self._logged = reason

    def _notice_changes(self, device: torch.device) -> bool:
        settings = _global_settings()
        if self._snapshot and settings == self._settings and self._snapshot.is_current():
            return False
        self._snapshot, self._settings = ModelSnapshot(self._modules), settings
        self._model_obstacle = next(self._model_obstacles(self._snapshot, device), None)
        return True

    def _call_obstacle(self, inputs: Inputs, device: torch.device) -> str | None:
        if reason := self._engine.obstacle_to_graphs() or self._lasting_obstacle:
            return reason
        if torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu"):
            return "autocast is on"  # It frees its copies of the weights when the block ends.
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return "the script is capturing a graph of its own"
        if nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks:
            return "all modules have a hook"
        if F.scaled_dot_product_attention is not torch._C._nn.scaled_dot_product_attention:
            return "torch's attention has been replaced"
        for leaf in nested.leaves(inputs):
            if isinstance(leaf, Tensor):
                if leaf.device != device or not is_plain_tensor(leaf):
                    return "an argument is no plain tensor on the model's device"
            elif not isinstance(leaf, _PLAIN_VALUES):  # Its `repr` would be a poor key.
                return f"an argument holds a value of type {type(leaf).__name__}"
        return None

    def _model_obstacles(self, snapshot: ModelSnapshot, device: torch.device) -> Iterator[str]:
        model = self._engine.model_plan.model
        if "_hf_hook" in vars(model):
            yield "accelerate moves the model's weights"
        for name, module in model.named_modules():
            if module is model:
                continue  # The model's own hooks run outside the graph, at every call.
            is_ours = vars(module).get("forward") is self._own_forwards.get(module)
            if foreign_hooks.has_other_forward(module) and not is_ours:
                yield f"the forward of {name} has been replaced"
            if module._forward_hooks or module._forward_pre_hooks:
                yield f"{name} has a hook"
            if vars(module).get("_compiled_call_impl"):
                yield f"the script has compiled {name}"
        for kind in snapshot.classes:
            if kind.__module__.partition(".")[0] not in _KNOWN_PACKAGES:
                yield f"{kind.__name__} is an unknown class"
        for tensor in snapshot.tensors:
            if not is_plain_tensor(tensor):
                yield f"a weight is a {type(tensor).__name__}"
            elif tensor.device != device:
                yield f"a weight is on {tensor.device}"
        backends = [getattr(p, "_attention_backend", None) for p in snapshot.processors]
        for backend in [*backends, _default_attention_backend()]:
            if backend and backend not in _NATIVE_BACKENDS:
                yield f"the attention backend is {getattr(backend, 'value', backend)}"
        if type(model).__module__.startswith("comfy."):
            yield from filter(None, [comfy_setup.obstacle_to_graphs()])


def _global_settings() -> tuple[object, ...]:
    """The switches outside the model by which torch and diffusers choose kernels and dtypes."""
    cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
    # Since torch 2.9, reading the older switch for TF32 raises once the newer one has been set.
    if hasattr(cudnn, "conv"):
        tf32 = (cuda.matmul.fp32_precision, cudnn.conv.fp32_precision)
    else:
        tf32 = (cuda.matmul.allow_tf32, cudnn.allow_tf32)
    return (
        torch.is_inference_mode_enabled(),  # Its tensors cannot be written to outside it.
        torch.get_default_dtype(),
        torch.are_deterministic_algorithms_enabled(),
        *(tf32, cudnn.enabled, cudnn.deterministic),
        cuda.matmul.allow_fp16_reduced_precision_reduction,
        cuda.matmul.allow_bf16_reduced_precision_reduction,
        *(cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled()),
        *(cuda.cudnn_sdp_enabled(), cuda.math_sdp_enabled()),
        _default_attention_backend(),
    )


def _default_attention_backend() -> str | None:
    dispatch = sys.modules.get("diffusers.models.attention_dispatch")
    return getattr(getattr(dispatch, "_AttentionBackendRegistry", None), "_active_backend", None)


@cache
def _drop_graphs_before_shutdown() -> None:
    """NCCL waits for ever to shut down while a graph holds one of its collectives."""

    def drop() -> None:
        for gate in list(_holding_nccl):
            gate.close("a process group has been destroyed")

    call_before_shutdown(drop)
    atexit.register(drop)
