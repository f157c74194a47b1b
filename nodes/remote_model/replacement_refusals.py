"""Names replaced code and its node in messages, and refuses what the workers cannot run."""

from collections.abc import Sequence
from typing import NoReturn

from ...parallel_core.hardware.devices import machine_of
from ...parallel_core.layers.model_patches import PatchRejected
from ...parallel_core.runtime.job import Call, Job
from ...parallel_core.runtime.replacements import Replacement
from . import refusals
from .node_names import nodes_mentioning, nodes_of


def in_words(replacements: Sequence[Replacement]) -> str:
    """Name the first piece of code among them, and all their nodes."""
    code = [each for each in replacements if callable(each.value)] or replacements
    more = f" and {len(code) - 1} more" if len(code) > 1 else ""
    return f"the replaced {code[0].place}{more} of {nodes_behind(code)}"


def nodes_behind(replacements: Sequence[Replacement]) -> str:
    if code := [each.value for each in replacements if callable(each.value)]:
        return nodes_of(code)
    names = {each.path.rpartition(".")[2] for each in replacements}
    # A node has the whole key in its code, or else builds it from a layer's index and the rest.
    keys = {key for each in replacements for key in _endings(each.place)}
    return nodes_mentioning(*names, *keys)


def refuse(replacements: Sequence[Replacement], reason: str) -> NoReturn:
    refusals.refuse_under_any_plan(f"{in_words(replacements)}: it {reason}")


def refuse_rejected(call: Call, reason: str) -> NoReturn:
    """The workers cannot tell whether it was replaced code or a model patch that they rejected."""
    assert call.job.replacements
    subject = in_words(call.job.replacements.originals)
    if call.model_patches:
        subject += f", or the model patch of {nodes_of(call.model_patches)}"
    if reason.startswith(PatchRejected.READS_OPTION):
        option = reason.removeprefix(PatchRejected.READS_OPTION)
        reason = f"reads the model option {option}, which cannot be copied to the workers"
    refusals.refuse_under_any_plan(f"{subject}: it {reason}")


def check_stays_on_this_machine(job: Job) -> None:
    if job.replacements and any(map(machine_of, job.devices)):
        raise ValueError(
            f"Only data travels between machines, and {in_words(job.replacements.originals)} is "
            "code. Bypass that node, or keep to this machine's devices with Set Devices."
        )


def _endings(key: str) -> list[str]:
    return [key, *(key[index:] for index, letter in enumerate(key) if letter == ".")]
