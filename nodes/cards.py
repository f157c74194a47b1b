"""Finds the cards that ComfyUI hides on Windows, and shares ComfyUI's own card with a worker."""

import importlib
import os
from functools import wraps

import comfy.cli_args
import comfy.model_management as memory
import torch

from ..parallel_core.hardware import gpus
from ..parallel_core.runtime.host.session import Session
from .remote_model.patcher import RemotePatcher

_ALL_MEMORY = 1e29  # "Unload models" and --disable-smart-memory ask for more than this.
# ComfyUI-Manager's restart hands on the environment, with the CUDA_VISIBLE_DEVICES that ComfyUI has
# set. This variable is handed on too, and tells that the value is not the user's.
_SET_BY_COMFYUI = "_DISTRI_CARDS_SHOWN_BY_COMFYUI"


def find_hidden_cards() -> None:
    """Offer the GPUs that ComfyUI has hidden by itself. Those that the user hid stay hidden."""
    if gpus.ON_WINDOWS and (shown := os.environ.get("CUDA_VISIBLE_DEVICES")):
        flags = comfy.cli_args.args
        by_flag = flags.cuda_device is not None or flags.default_device is not None
        # `os.environ` is a copy, so `nt.environ` keeps the variables that Python started with.
        at_start = map(str.upper, importlib.import_module("nt").environ)
        by_variable = "CUDA_VISIBLE_DEVICES" in at_start and os.getenv(_SET_BY_COMFYUI) != shown
        if not (by_flag or by_variable):
            os.environ[_SET_BY_COMFYUI] = shown
            gpus.include_hidden()


def count_workers_memory(session: Session) -> None:
    """Correct ComfyUI's free memory, which on Windows includes what a worker holds on its GPU."""
    stock = memory.get_free_memory

    @wraps(stock)
    def get_free_memory(
        dev: torch.device | None = None, torch_free_too: bool = False
    ) -> float | tuple[float, float]:
        free, cached = stock(dev, True)
        device = torch.device(memory.get_torch_device() if dev is None else dev)
        if device.type == "cuda" and device.index is None:
            device = memory.get_torch_device()
        if device.type == "cuda" and str(device) in session.devices:
            if gpus.counts_other_processes(device):
                free = min(free, gpus.free_on_card(device) + cached)
            else:
                free = max(free - session.held_on(str(device)), cached)
        return (free, cached) if torch_free_too else free

    if gpus.ON_WINDOWS:
        memory.get_free_memory = get_free_memory


def spare_other_cards() -> None:
    """Keep ComfyUI from emptying the other GPUs when it needs memory on its own.

    ComfyUI unloads a model outright if it needs more than that model holds on ComfyUI's GPU. A
    model that is on other GPUs as well is unloaded partially instead. It stays on ComfyUI's list,
    so that "Unload models" still finds it.
    """
    stock = memory.LoadedModel.model_unload

    @wraps(stock)
    def model_unload(
        entry: memory.LoadedModel,
        memory_to_free: float | None = None,
        *args: object,
        **kwargs: object,
    ) -> bool:
        if (
            memory_to_free is not None
            and memory_to_free < _ALL_MEMORY
            and isinstance(entry.model, RemotePatcher)
            and entry.model.lies_on_other_cards()
        ):
            entry.model.partially_unload(entry.model.offload_device, memory_to_free)
            return False
        return stock(entry, memory_to_free, *args, **kwargs)

    memory.LoadedModel.model_unload = model_unload
