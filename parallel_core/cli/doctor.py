"""Test the devices and their links, and print a report to paste into an issue."""

import argparse
import logging
import os
import platform
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from ..comfyui.common_models import COMFY_MODELS
from ..comm.transport import transports_for
from ..env import memory_limit, wants_eager
from ..extras import require_diffusers
from ..hardware.memory import available_ram, gigabytes, total_bytes
from ..hardware.selection import name_of
from ..planning.advice import Advice
from ..planning.machine import Machine
from ..runtime.host.interface import StandaloneHost
from ..runtime.host.profiler import HardwareProfiler
from ..runtime.host.session import Session
from ..runtime.host.system_facts import anonymous, cuda_versions, system_name
from ..runtime.host.worker_group import WorkerGroup
from . import comfyui, options
from .forecast import forecast, forecast_in_comfyui, in_words
from .models import COMMON
from .policy import policy_source
from .verify import verify

_ALL = list(COMMON)  # As the value of --models, this very list stands for ComfyUI's models too.
_MOST_LINES = 5  # This fits an error's heading, and the failure of each transport.
_PACKAGES = ("comfyui-distri", "torch", "diffusers", "transformers", "accelerate", "peft")
# Only these are printed, since other variables hold secrets, addresses and paths.
_SETTINGS = (
    *("DISTRI_TRANSPORT", "DISTRI_MEMORY_GB", "DISTRI_EAGER"),
    *("CUDA_VISIBLE_DEVICES", "PYTORCH_CUDA_ALLOC_CONF"),
    *("NCCL_P2P_DISABLE", "NCCL_P2P_LEVEL", "NCCL_SHM_DISABLE", "OMP_NUM_THREADS"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_devices(parser)
    parser.add_argument(
        "--models", nargs="*", choices=[*COMMON, *COMFY_MODELS], default=_ALL, metavar="NAME",
        help=f"those to predict for (default: {' '.join(COMMON)}, "
        f"and with a ComfyUI {' '.join(COMFY_MODELS)})",
    )  # fmt: skip
    comfyui.add_argument(parser)
    parser.add_argument(
        "--verify", action="store_true",
        help="in place of speeds: run each split on a small model, and compare it with one device",
    )  # fmt: skip
    parser.add_argument(
        "--policy", type=Path, metavar="FILE",
        help="in place of the report: infer a policy for this ComfyUI model, and print its source",
    )  # fmt: skip


def run(arguments: argparse.Namespace) -> int:
    folder = comfyui.find_comfyui(arguments.comfyui)
    if arguments.policy:
        print(policy_source(arguments.policy, folder), end="")
        return 0
    devices = options.offered_devices(arguments.devices)
    if devices == ["cpu"] or (arguments.verify and len(devices) == 1):
        devices *= 2  # One worker would have no link to test.
    print("```")
    _versions()
    _devices(devices)
    try:
        dtypes = {getattr(torch, options.dtype_for(device)) for device in devices}
    except RuntimeError as error:  # torch can count cards whose driver it cannot start.
        _problem("CUDA", error)
        print("```")
        return 1
    dtype = dtypes.pop() if len(dtypes) == 1 else torch.float16  # Cards without bf16 have this.
    if arguments.verify:
        is_well = _verify(devices, torch.bfloat16 if dtype == torch.float32 else dtype)
    else:
        machine, is_well = _measure(devices, dtype)
        if machine and arguments.models:
            names = [*COMMON, *COMFY_MODELS] if arguments.models is _ALL else arguments.models
            _forecasts(names, folder, machine, dtype)
    print("```")
    return 0 if is_well else 1


def _line(name: str, text: str) -> None:
    print(f"  {name:<15} {text}", flush=True)


def _problem(name: str, error: object) -> None:
    lines = [line for line in str(error).splitlines() if line.strip()] or [repr(error)]
    shown = lines if len(lines) <= _MOST_LINES else [lines[0], lines[-1]]
    _line(name, anonymous(" ... ".join(shown)))


def _versions() -> None:
    print("Versions")
    _line("system", system_name())
    _line("python", platform.python_version())
    for package in _PACKAGES:
        try:
            _line(package, metadata.version(package))
        except metadata.PackageNotFoundError:
            _line(package, "not installed as a package")
    for name, version in cuda_versions().items():
        _line(name, version)
    for name in (name for name in _SETTINGS if name in os.environ):
        _line("setting", f"{name}={anonymous(os.environ[name])}")


def _devices(devices: Sequence[str]) -> None:
    print("Devices")
    _line("cpu", f"{os.cpu_count()} threads, {gigabytes(available_ram())} of RAM free")
    cards = [device for device in dict.fromkeys(devices) if device != "cpu"]
    for card in cards:
        try:
            index = torch.device(card).index
            peers = [c for c in cards if c != card and torch.cuda.can_device_access_peer(index, c)]
            size = gigabytes(total_bytes(card))
            _line(card, f"{name_of(card)}, {size}, peer access to {', '.join(peers) or 'none'}")
        except RuntimeError as error:
            _problem(card, error)


class _Warnings(logging.Handler):
    """Prints the log's warnings as lines of the report, while the doctor has workers."""

    def emit(self, record: logging.LogRecord) -> None:
        _problem("problem", record.getMessage().removeprefix("Distri: "))


@contextmanager
def _workers() -> Iterator[Session]:
    """Give a session whose warnings go into the report."""
    session = Session(StandaloneHost())
    log, warnings = logging.getLogger("distri"), _Warnings(logging.WARNING)
    log.addHandler(warnings)
    try:
        yield session
    finally:
        session.close()
        log.removeHandler(warnings)


def _transports(worker_group: WorkerGroup, devices: Sequence[str], are_joined: bool) -> None:
    """List the transports that have failed, and then the one that is in use."""
    if len(devices) == 1:
        return
    for transport in transports_for(devices):
        works = are_joined and not worker_group.has_failed(transport, devices)
        _line("transport", f"{transport.name}: {'passed' if works else 'FAILED'}")
        if works:
            break


def _verify(devices: Sequence[str], half_dtype: torch.dtype) -> bool:
    print("Each split's relative distance from one device in float32 (measured)", flush=True)
    verdicts = []
    try:
        with _workers() as session:
            for verdict in verify(session.worker_group, devices, half_dtype):
                verdicts.append(verdict.passed)
                text = f"{verdict.subject}: {verdict.figures}"
                _problem("passed" if verdict.passed else "FAILED", text)
            _transports(session.worker_group, devices, session.worker_group.has_joined)
    except Exception as error:  # Whatever it is, it belongs in the report.
        _problem("failed", error)
        return False
    if devices[0] == "cpu" or wants_eager():
        _line("graphs", "not tested: they need GPUs, and DISTRI_EAGER unset")
    _line("result", f"{sum(verdicts)} of {len(verdicts)} passed")
    return all(verdicts)


def _measure(devices: Sequence[str], dtype: torch.dtype) -> tuple[Machine | None, bool]:
    """Return the machine, as far as it can be measured, and whether all was well."""
    print(f"Self-test and speeds in {str(dtype).removeprefix('torch.')} (measured)", flush=True)
    try:
        with _workers() as session, tempfile.TemporaryDirectory() as unused:
            profiler = HardwareProfiler(StandaloneHost(), session, Path(unused, "speeds"))
            machine = profiler.measure(devices, dtype)  # The doctor keeps no measurement.
            _transports(session.worker_group, devices, machine.link is not None)
    except Exception as error:  # Whatever it is, it belongs in the report.
        _problem("failed", error)
        return None, False
    if link := machine.link:
        rate, latency = link.rate / 1e9, link.latency * 1e6
        _line("slowest link", f"{rate:.3g} GB/s, {latency:.0f} us for a collective")
    for card in machine.devices:
        speed = card.speed
        flops = f"matmul {speed.matmul / 1e12:.3g}, attention {speed.attention / 1e12:.3g} TFLOP/s"
        rates = f"memory {speed.memory / 1e9:.3g}, upload {speed.upload / 1e9:.3g} GB/s"
        _line(card.name, f"{flops}; {rates}")
    return machine, len(devices) == 1 or machine.link is not None


def _forecasts(
    names: Sequence[str], folder: Path | None, machine: Machine, dtype: torch.dtype
) -> None:
    """`folder` is ComfyUI's. Some models are built by its classes, and the others by diffusers'."""
    print("Speed-up over one worker, by the best exact plan (projected, not measured)")
    on_gpus = machine.names[0] != "cpu"
    if on_gpus:
        share = {d: 0.9 * total_bytes(d) / machine.names.count(d) for d in machine.names}
        cards = (replace(c, free_bytes=min(share[c.name], memory_limit())) for c in machine.devices)
        machine = replace(machine, devices=tuple(cards))
    sources: list[tuple[Mapping[str, Any], Callable[[], None], Callable[..., Advice]]] = [
        (COMMON, partial(require_diffusers, "This forecast"), forecast),
        (COMFY_MODELS, partial(comfyui.import_comfyui, folder), forecast_in_comfyui),
    ]
    for table, import_classes, predict in sources:
        if not (models := [table[name] for name in names if name in table]):
            continue
        try:
            import_classes()
        except ValueError as error:
            _problem("not made", f"{', '.join(model.title for model in models)}. {error}")
            continue
        for model in models:
            try:
                advice = predict(model, machine, dtype, uses_graphs=on_gpus)
                _line(model.title, f"at {model.size}, {in_words(advice)}")
            except Exception as error:  # No plan fits, or this release lacks the class.
                _problem(model.title, error)
