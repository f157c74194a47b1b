"""Times the contenders against stock ComfyUI, and watches their memory."""

import argparse
import os
import statistics

import comfy.model_management
import torch
from comfy.model_patcher import ModelPatcher

from activations import process_bytes, ram_growth
from counting import describe_traffic, steady_traffic
from parallel_core import Plan
from parallel_core.comfyui.setup import compute_dtype, route_attention
from parallel_core.comfyui.source import Source
from parallel_core.comfyui.worker_model import WorkerModel
from parallel_core.comm.group import Traffic
from parallel_core.engine.model_plan import sharding_for
from parallel_core.engine.sdpa_autotune import FastestAttention
from parallel_core.planning.cost import over_link
from parallel_core.planning.machine import Link
from workload import (
    Call,
    Case,
    as_one_rank,
    busiest_rank,
    pack_host,
    sampler_calls,
    seconds,
    through_workers,
)

# The first call is exact, the second is stale and eager, and the third is captured.
_WARM_CALLS = 3


class Timing:
    """Times one case under one plan after another, and prints the figures of each."""

    def __init__(
        self, stock: ModelPatcher, source: Source, case: Case, user: argparse.Namespace
    ) -> None:
        self._stock, self._source, self._case, self._user = stock, source, case, user
        self._on_gpu = stock.load_device.type == "cuda"
        self._devices = torch.cuda.device_count() if self._on_gpu else os.cpu_count() or 1
        self._attention = FastestAttention()
        torch.set_num_threads(1)
        hardware = torch.cuda.get_device_name() if self._on_gpu else "CPU, a thread for each rank"
        print(f"{self._devices} x {hardware}; medians of {user.repeats}")
        is_level = "MALLOC_TRIM_THRESHOLD_" in os.environ and user.same_attention
        if not self._on_gpu and not is_level:
            print("CPU workers also gain from settings that stock lacks; see the docs.")

    def run(self, plan: Plan) -> None:
        if plan.world_size <= self._devices:
            self._measured(plan)
        else:
            print(f"  measured    not run: it takes {plan.world_size} devices")
        if not self._user.measured_only:
            self._rank_share(plan)

    def _against_stock(self, contender: Call) -> tuple[float, float]:
        """Return the seconds of stock and the contender. They take turns, to share any drift."""
        comfy.model_management.load_models_gpu([self._stock])
        stock = sampler_calls(self._stock, self._case)
        stock()
        for _ in range(_WARM_CALLS if self._on_gpu else 1):
            contender()
        pairs = [(seconds(stock), seconds(contender)) for _ in range(self._user.repeats)]
        comfy.model_management.unload_all_models()
        return statistics.median(p[0] for p in pairs), statistics.median(p[1] for p in pairs)

    def _measured(self, plan: Plan) -> None:
        session, overheads = pack_host().session, []
        growth: dict[int, int] = {}
        torch.set_num_threads(plan.world_size)  # The workers divide the host's threads.
        with through_workers(
            self._source, plan, self._case, lambda pids: ram_growth(pids, growth)
        ) as call:
            torch.set_num_threads(1)
            share = max(used["held"] for used in session.memory.values())
            stock, ours = self._against_stock(
                lambda: overheads.append(seconds(call) - session.worker_seconds)
            )
        peaks = [
            report["memory"].get("peak") or process_bytes(pid, "VmHWM")
            for report, pid in zip(session.reports, session.pids, strict=True)
        ]
        sizes = ", ".join(f"{peak / 1e9:.2f}" if peak else "unknown" for peak in peaks)
        print(f"  measured    {_ratio(stock, ours)}")
        print(f"  measured    {statistics.median(overheads) * 1e3:.1f} ms between host and workers")
        print(f"  measured    peak {'GPU memory' if self._on_gpu else 'RAM'} by rank: {sizes} GB")
        if any(growth.values()):
            print(
                f"  measured    loading {share / 1e6:.0f} MB of weights raised a worker's private "
                f"RAM by at most {max(growth.values()) / 1e6:.0f} MB"
            )
        session.close()

    def _rank_share(self, plan: Plan) -> None:
        base, device = self._stock.model, self._stock.load_device
        inputs = self._case.inputs(base.diffusion_model, compute_dtype(base), device)
        model = WorkerModel(self._source, device, lambda net: sharding_for(net, plan, 0).specs)
        mesh, peak = busiest_rank(model.network, plan, self._case.size[-2]), ""
        model.place()
        with as_one_rank(model, plan, mesh, inputs, self._case.pictures) as (call, engine):

            def as_in_a_worker() -> None:
                with route_attention(self._attention):
                    call()

            if self._on_gpu:  # The peak is taken before stock's weights are there too.
                torch.cuda.reset_peak_memory_stats()
                for _ in range(_WARM_CALLS):
                    as_in_a_worker()
                peak = f"; peak {torch.cuda.max_memory_allocated() / 1e9:.2f} GB"
            stock, share = self._against_stock(as_in_a_worker if self._on_gpu else call)
            report = engine.report()
        model.release()
        traffic, latency = steady_traffic(report), self._user.latency
        eager = f"; eager, as {report['eager_because']}" if report["eager_because"] else ""
        print(f"  rank share  {_ratio(stock, share)}{peak}{eager if self._on_gpu else ''}")
        print(describe_traffic(traffic))
        if not traffic["blocking_collectives"]:
            return
        for rate in self._user.link:
            time = over_link(share, Traffic(**traffic), Link(rate * 1e9, latency * 1e-6))
            print(f"  projected   {_ratio(stock, time)}, at {rate:g} GB/s and {latency:g} us")


def _ratio(stock: float, ours: float) -> str:
    return f"{ours * 1e3:.1f} ms against stock's {stock * 1e3:.1f} ms: {stock / ours:.2f} times"
