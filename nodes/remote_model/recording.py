"""Keeps what the last sampler was given, so that a comparison can repeat its first steps."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import comfy.cli_args
from comfy.model_management import InterruptProcessingException
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrapperExecutor, WrappersMP, add_wrapper_with_key
from comfy.samplers import CFGGuider, Sampler
from torch import Tensor

from ...parallel_core.runtime.host.run_record import RunRecord
from .running_prompt import Prompt, output_types_of, running_node_id, running_prompt, upstream

WRAPPER = "distri_recording"
# An output of these types brings no model of its own.
_VALUES = {"LATENT", "CONDITIONING", "IMAGE", "MASK", "NOISE", "SIGMAS", "INT", "FLOAT", "STRING"}


@dataclass(frozen=True)
class Recording:
    """One sampler invocation, as ComfyUI's OUTER_SAMPLE wrappers get it.

    The latent of video and audio is already flat there, and the mask may be prepared.

    Attributes:
        run: The status' record of it.
        guider: A copy of the guider as it began, without the options that ComfyUI had added to.
        owner: The guider itself, which has its own options again after the run.
        model_nodes: The nodes that have made its models, by their ids.
    """

    run: RunRecord
    guider: CFGGuider
    owner: CFGGuider
    noise: Tensor
    latent: Tensor
    sampler: Sampler
    sigmas: Tensor
    mask: Tensor | None
    seed: int | None
    keywords: Mapping[str, Any]
    model_nodes: Prompt


class Recorder:
    """Holds the last `Recording`, and with it that run's models.

    So it must let go whenever ComfyUI does. Only the thread that executes prompts changes it.

    Attributes:
        is_on: Whether anything will tell it of that. ComfyUI as a library has no such events.
        last_run: The last run that has come by, even if nothing of it is kept any more.
    """

    def __init__(self) -> None:
        self.is_on = False
        self.last: Recording | None = None
        self.last_run: RunRecord | None = None

    def forget(self) -> None:
        self.last = None

    def leave_card(self) -> None:
        """A cancelled guider keeps its conditioning on the card. A repeat prepares its own."""
        if self.last:
            vars(self.last.owner).pop("conds", None)

    def forget_unless_in(self, prompt: Prompt) -> None:
        """ComfyUI drops the output of each node that a new prompt lacks or has changed."""
        nodes = self.last.model_nodes.items() if self.last else ()
        if any(_signature(node) != _signature(prompt.get(key, {})) for key, node in nodes):
            self.forget()


def keeps_no_outputs() -> bool:
    """Whether ComfyUI frees each model as soon as its sampler has run."""
    return comfy.cli_args.args.cache_none


def record_runs_of(patcher: ModelPatcher) -> None:
    """In the options it lies around other nodes' wrappers, which a repeat goes through again."""
    add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, WRAPPER, _record, patcher.model_options, True)


def _record(executor: WrapperExecutor, *args: Any, **keywords: Any) -> Tensor:
    guider = executor.class_obj
    remote = getattr(guider.model_patcher, "remote", None)
    # A guider may give our options to another model, or have arguments of its own.
    if not (remote and remote.host.recorder.is_on) or len(args) != 8 or keeps_no_outputs():
        return executor(*args, **keywords)
    recorder, status = remote.host.recorder, remote.host.session.status
    noise, latent, sampler, sigmas, mask, _, _, seed = args
    recorder.forget()
    recorder.last_run = status.open_run
    copied = copy.copy(guider)
    copied.original_conds, copied.conds, copied.model_options = {**guider.original_conds}, {}, {}

    def keep() -> None:
        """A run that has failed or was left to ComfyUI is not compared, and must hold nothing."""
        if (run := status.open_run) and not status.runs_in_comfyui:
            given = (noise, latent, sampler, sigmas, None if mask is None else mask.cpu(), seed)
            recorder.last = Recording(run, copied, guider, *given, keywords, _model_nodes())

    try:
        output = executor(*args, **keywords)
    except InterruptProcessingException:
        keep()
        raise
    keep()
    return output


def _model_nodes() -> Prompt:
    prompt, sampler = running_prompt(), running_node_id()
    # A node that another has made in mid-prompt is not listed, and then any node may feed it.
    feeding = upstream(prompt, [sampler]) if sampler in prompt else prompt
    return {key: prompt[key] for key in feeding if _makes_models(prompt[key])}


def _makes_models(node: Mapping[str, Any]) -> bool:
    return not _VALUES.issuperset(output_types_of(node))


def _signature(node: Mapping[str, Any]) -> object:
    return node.get("class_type"), node.get("inputs")
