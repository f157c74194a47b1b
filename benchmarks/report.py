"""Runs the contenders in turn and prints what they did."""

import argparse
import os
import re
import statistics
import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

import random_models
from environment import CACHE
from parallel_core import Plan
from parallel_core.plan import describe
from workload import (
    Call,
    Workload,
    as_one_rank,
    pack_module,
    sampler_calls,
    seconds,
    through_workers,
)

_WARM_CALLS = 3  # exact, stale and eager, stale and captured


def parse_plan(text: str) -> Plan:
    """The steady state is what is timed, so the warm-up is cut short."""
    try:
        pairs = (item.split("=") for item in text.split(","))
        fields: dict[str, Any] = {k: int(v) if v.isdigit() else v for k, v in pairs}
        return replace(Plan(**fields), warmup_steps=0)
    except (TypeError, ValueError) as error:
        raise ValueError(f"--plan {text}: {error}. Write it as patch=2,cfg=2") from None


def parse_size(text: str) -> tuple[int, int]:
    """The latent's height and width."""
    size = re.fullmatch(r"(\d+)(?:[x*\u00d7](\d+))?", text.lower())
    if not size or min(int(size[1]), int(size[2] or size[1])) < 64:
        raise ValueError(f"--size {text}: write at least 64 pixels, as 1024 or as 1216x832")
    return int(size[2] or size[1]) // 8, int(size[1]) // 8


def main(user: argparse.Namespace) -> None:
    on_gpu = torch.cuda.is_available() and not user.cpu and not user.count_only
    name = user.model or ("sdxl" if on_gpu else "sdxl-small")
    size = user.size or ("1024" if on_gpu else "512")
    plans, latent = [parse_plan(text) for text in user.plan], (4, *parse_size(size))
    if name not in random_models.FAMILIES and (user.count_only or not Path(name).is_file()):
        raise ValueError(f"--model {name}: use one of {list(random_models.FAMILIES)} or a file")
    if user.repeats < 1 or min(user.link) <= 0:
        raise ValueError("--repeats and --link must be above zero")
    random_models.import_comfy("cuda" if on_gpu else "cpu")
    print(f"{name} at {size}, one call with cond and uncond; torch {torch.__version__}")

    with torch.inference_mode():
        if user.count_only:
            return count_traffic(name, latent, plans)
        CACHE.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE, ignore_cleanup_errors=True) as folder:
            path = Path(name).resolve()
            if name in random_models.FAMILIES:
                path = random_models.write_model(Path(folder) / "model.safetensors", name)
            try:
                Benchmark(path, latent, on_gpu, user).run(plans)
            finally:
                pack_module("nodes.host").SESSION.close()


def count_traffic(name: str, latent: tuple[int, ...], plans: list[Plan]) -> None:
    import comfy.ldm.modules.attention as attention

    attention.optimized_attention = attention.attention_pytorch  # the others ask for free memory
    config = random_models.FAMILIES[name].config
    workload = Workload(latent, config["context_dim"], config.get("adm_in_channels", 0))
    network = random_models.build(name).half()
    model = SimpleNamespace(network=network, forward=lambda inputs: network(**inputs))
    for plan in plans:
        inputs = workload.inputs(torch.float16, torch.device("meta"))
        with as_one_rank(model, plan, inputs) as (call, engine):
            call(), call()
            print(
                f"\n{describe(plan)}\n{describe_traffic(steady_traffic(engine.report()))} (16-bit)"
            )


def steady_traffic(report: dict[str, Any]) -> dict[str, int]:
    return report["traffic"].get("stale") or report["traffic"]["exact"]


def describe_traffic(traffic: dict[str, int]) -> str:
    return (
        f"  counted     {traffic['blocking_bytes'] / 1e6:.1f} MB in "
        f"{traffic['blocking_collectives']} blocking collectives, and "
        f"{traffic['background_bytes'] / 1e6:.1f} MB in {traffic['background_collectives']} "
        "background ones, received by the busiest rank per call"
    )


class Benchmark:
    def __init__(
        self, path: Path, latent: tuple[int, ...], on_gpu: bool, user: argparse.Namespace
    ) -> None:
        import comfy.sd

        from parallel_core.runtime.kernels import FastestAttention
        from parallel_core.weights.resident import ResidentModel
        from parallel_core.weights.source import Source

        self._path, self._on_gpu, self._user = path, on_gpu, user
        self._stock = comfy.sd.load_checkpoint_guess_config(str(path), False, False)[0]
        config = self._stock.model.model_config.unet_config
        if "model_channels" not in config:
            raise ValueError(f"{path.name} is no SD or SDXL checkpoint, as the benchmark needs")
        self._workload = Workload(latent, config["context_dim"], config["adm_in_channels"] or 0)
        self._device = self._stock.load_device
        self._model = ResidentModel(Source("checkpoints", str(path)), self._device)
        self._attention = FastestAttention()
        self._devices = torch.cuda.device_count() if on_gpu else os.cpu_count() or 1
        torch.set_num_threads(1)
        hardware = torch.cuda.get_device_name() if on_gpu else "CPU, one thread for each rank"
        print(f"{self._devices} x {hardware}; medians of {user.repeats}")

    def run(self, plans: list[Plan]) -> None:
        for plan in plans:
            print(f"\n{describe(plan)}, on {plan.world_size} ranks", flush=True)
            if plan.world_size <= self._devices:
                self._measured(plan)
            else:
                print(f"  measured    not run: it takes {plan.world_size} devices")
            self._rank_share(plan)

    def _against_stock(self, contender: Call) -> tuple[float, float]:
        """Seconds of stock and of the contender. They take turns, so drift hits both alike."""
        import comfy.model_management

        comfy.model_management.load_models_gpu([self._stock], force_full_load=True)
        stock = sampler_calls(self._stock, self._workload)
        stock()
        for _ in range(_WARM_CALLS if self._on_gpu else 2):
            contender()
        pairs = [(seconds(stock), seconds(contender)) for _ in range(self._user.repeats)]
        comfy.model_management.unload_all_models()
        return statistics.median(p[0] for p in pairs), statistics.median(p[1] for p in pairs)

    def _measured(self, plan: Plan) -> None:
        session, overheads = pack_module("nodes.host").SESSION, []
        torch.set_num_threads(plan.world_size)  # workers share out the host's threads
        with through_workers(self._path, plan, self._workload) as call:
            torch.set_num_threads(1)
            stock, ours = self._against_stock(
                lambda: overheads.append(seconds(call) - session.worker_seconds)
            )
        peaks = [
            report["memory"].get("peak") or _peak_ram(pid)
            for report, pid in zip(session.reports, session.pids, strict=True)
        ]
        print(f"  measured    {_ratio(stock, ours)}")
        print(f"  measured    {statistics.median(overheads) * 1e3:.1f} ms between host and workers")
        sizes = ", ".join(f"{peak / 1e9:.2f}" if peak else "unknown" for peak in peaks)
        print(f"  measured    peak {'GPU memory' if self._on_gpu else 'RAM'} by rank: {sizes} GB")
        session.close()

    def _rank_share(self, plan: Plan) -> None:
        from parallel_core.weights.comfy_setup import route_attention

        base = self._stock.model
        inputs = self._workload.inputs(base.manual_cast_dtype or base.get_dtype(), self._device)
        self._model.place({})
        with as_one_rank(self._model, plan, inputs) as (call, engine):

            def as_in_a_worker() -> None:
                with route_attention(self._attention):
                    call()

            peak = self._peak_gpu_memory(as_in_a_worker) if self._on_gpu else 0
            stock, share = self._against_stock(as_in_a_worker if self._on_gpu else call)
            traffic = steady_traffic(engine.report())
        self._model.release()
        print(f"  rank share  {_ratio(stock, share)}" + f"; peak {peak / 1e9:.2f} GB" * bool(peak))
        print(describe_traffic(traffic))
        for rate in self._user.link if traffic["blocking_collectives"] else []:
            time = projected(share, traffic, rate * 1e9, self._user.latency * 1e-6)
            link = f"{rate:g} GB/s and {self._user.latency:g} us"
            print(f"  projected   {_ratio(stock, time)}, at {link}")

    def _peak_gpu_memory(self, call: Call) -> int:
        torch.cuda.reset_peak_memory_stats()
        for _ in range(_WARM_CALLS):
            call()
        return torch.cuda.max_memory_allocated()


def projected(share: float, traffic: dict[str, int], rate: float, latency: float) -> float:
    """Blocking traffic adds to the compute. The rest hides behind it, until the link is full."""
    waits = traffic["blocking_bytes"] / rate + traffic["blocking_collectives"] * latency
    return waits + max(share, traffic["background_bytes"] / rate)


def _ratio(stock: float, ours: float) -> str:
    return f"{ours * 1e3:.1f} ms against stock's {stock * 1e3:.1f} ms: {stock / ours:.2f} times"


def _peak_ram(pid: int) -> int:
    """With the mapped file and the libraries. 0 where the system does not say."""
    with suppress(OSError):
        status = Path(f"/proc/{pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) * 1024
    return 0
