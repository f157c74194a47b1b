"""The text of Copy report, which a user may paste in public.

It is built from figures and from the project's own words alone. Errors, warnings, notes and the
names of files, nodes and machines never enter it, so there is nothing in it to hide afterwards.
"""

import platform
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ...hardware import nvml
from ...hardware.devices import is_cpu, machine_of
from ...hardware.gpus import gpu_named
from ...hardware.memory import total_bytes
from ...hardware.selection import name_of
from ...planning.measured_plan import in_seconds
from .comparison_subject import WorkFacts
from .run_record import PlanRecord
from .system_facts import anonymous, cuda_versions, system_name

_STOCK = {"resident": "", "streamed": ", streaming weights", "too large": "does not fit"}


def report_of(
    plan: PlanRecord, result: Mapping[str, Any], transport: str | None, versions: Mapping[str, str]
) -> str:
    """`result` is that of the status' `comparison`. `versions` has Distri's and ComfyUI's."""
    subject, seconds = plan.subject, result["seconds_per_step"]
    stock = in_seconds(seconds["stock"]) + " a step" if seconds["stock"] else ""
    gain, predicted, difference = result["gain"], plan.predicted_speedup, result["difference"]
    lines = {
        **_cards(subject.devices if subject else (), result["peak_memory"]),
        "Link": _link(plan, transport),
        "Versions": _listed({**versions, "torch": torch.__version__, **cuda_versions()}),
        "System": anonymous(f"{system_name()}, Python {platform.python_version()}"),
        **(_work(subject.work) if subject else {}),
        "Plan": _plan(plan),
        "Distri": f"{in_seconds(seconds['plan'])} a step, over {result['steps']} steps",
        "One card": stock + _STOCK[result["stock_is"]],
        "Measured": gain and f"{gain:.2f} times as fast as stock ComfyUI on one card",
        "Predicted": predicted and f"{predicted:.2f} times as fast as one worker",
        "Difference": difference is not None and f"{difference:.2g} (relative, of the latents)",
    }
    rows = (f"{name + ':':<12}{text}" for name, text in lines.items() if text)
    return "\n".join(["Distri: comparison with one card", *rows])


def _cards(devices: Sequence[str], peaks: Sequence[Mapping[str, Any]]) -> dict[str, str]:
    """A card goes by its number, since another machine's devices begin with that one's name."""
    known, lines = {device: device for device in devices}, {}  # A plan's devices know their cards.
    for number, peak in enumerate(peaks, 1):
        device = known.get(peak["device"], peak["device"])
        workers = 1 if is_cpu(device) else devices.count(device)  # A CPU worker counts as a card.
        sides = {"with Distri": peak["plan"], "in stock ComfyUI": peak["stock"]}
        used = ", ".join(f"{_size(nbytes)} {side}" for side, nbytes in sides.items() if nbytes)
        facts = [*_hardware(device), *([f"{workers} workers"] if workers > 1 else [])]
        lines[f"Card {number}"] = ", ".join(facts) + (f"; peak {used}" if used else "")
    return lines


def _hardware(device: str) -> list[str]:
    if is_cpu(device):
        facts = ["CPU" if machine_of(device) else f"CPU ({torch.get_num_threads()} threads in all)"]
    else:
        facts = [anonymous(name_of(device)), _size(total_bytes(device))]
    if machine_of(device):
        facts.append("in another machine")
    elif not is_cpu(device) and (pcie := nvml.pcie_link(gpu_named(device).uuid)):
        facts.append("PCIe {} x{}".format(*pcie))
    return facts


def _link(plan: PlanRecord, transport: str | None) -> str:
    facts = [transport or "not used by this plan"]
    if link := plan.link:
        facts += [f"{link.rate / 1e9:.3g} GB/s", f"{link.latency * 1e6:.0f} us for a collective"]
    return ", ".join(facts)


def _size(nbytes: float) -> str:
    """The panel counts in powers of two, as does a card's maker."""
    return f"{nbytes / 2**30:.3g} GB"


def _listed(versions: Mapping[str, str]) -> str:
    return ", ".join(f"{name} {version}" for name, version in versions.items())


def _work(work: WorkFacts) -> dict[str, str]:
    facts = [
        "latent " + " x ".join(map(str, work.latent_shape)),
        "1 prompt" if work.prompts == 1 else f"{work.prompts} prompts",
        work.controlnets and f"{work.controlnets} ControlNet{'s' * (work.controlnets > 1)}",
        work.has_code and "other nodes' code in the model",
    ]
    weights = " and ".join(work.weight_formats)
    return {
        "Model": f"{work.family}, weights in {weights}, computing in {work.compute_dtype}",
        "Work": ", ".join(fact for fact in facts if fact),
    }


def _plan(plan: PlanRecord) -> str:
    facts = [
        plan.name,
        "exact" if plan.is_exact else "approximate",
        "with CUDA graphs" if plan.fast_path else "without CUDA graphs",
    ]
    return ", ".join([*facts, "streaming weights"] if plan.is_streamed else facts)
