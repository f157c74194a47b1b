"""Where a model's weights are, and what moves for a job. No worker runs here."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

from parallel_core import Plan
from parallel_core.comfyui.source import Source
from parallel_core.offload.residency import WeightSizes
from parallel_core.planning.memory import MemoryNeed
from parallel_core.runtime.host.placement import WeightPlacement
from parallel_core.runtime.host.placement_decision import (
    Action,
    Contents,
    State,
    WeightsRecord,
    decide,
)
from parallel_core.runtime.job import Job

JOB = Job("model", Source("", "model"), "none", {}, Plan(ulysses=3), ("cpu",) * 3)
LORA = replace(JOB, lora_patches_id="lora", lora_patches={"a": [], "b": []})
SIZES = [WeightSizes(1100, [100] * 10)] * 3
AMPLE, NEED = [5000] * 3, MemoryNeed(min_bytes=200, preferred_bytes=400)
MAPPED = WeightsRecord((0, 0, 0), State.MAPPED)
PLACED = WeightsRecord((0, 0, 0), State.PLACED, Contents("none", 0))


def after(decision):
    return WeightsRecord(decision.streamed_blocks, State.PLACED, decision.contents)


@pytest.mark.parametrize("state", State)
def test_only_weights_that_are_known_to_be_in_place_are_kept(state):
    decision = decide(replace(PLACED, state=state), JOB, SIZES, AMPLE, NEED)
    is_in_place = state in (State.PLACED, State.TRIMMED)
    assert decision.action is (Action.KEEP if is_in_place else Action.PLACE)
    assert decision.trim_first is not is_in_place


def test_evicted_weights_are_restored_unless_all_must_move():
    evicted = replace(PLACED, evicted={1: frozenset("a")})
    assert decide(evicted, JOB, SIZES, AMPLE, NEED).action is Action.RESTORE
    assert decide(evicted, LORA, SIZES, AMPLE, NEED).action is Action.PLACE


def test_a_hook_lora_keeps_the_runs_state_unless_blocks_stream():
    assert decide(PLACED, LORA, SIZES, AMPLE, NEED).trim_first
    assert not decide(PLACED, LORA, SIZES, AMPLE, NEED, mid_run=True).trim_first
    assert decide(PLACED, LORA, SIZES, [5000, 900, 5000], NEED, mid_run=True).trim_first


def test_only_a_rank_that_is_short_streams_and_small_changes_move_nothing():
    first = decide(MAPPED, JOB, SIZES, [5000, 1000, 5000], NEED)
    # 800 bytes are left for weights. Five blocks must go, as two buffers take their place.
    assert first.streamed_blocks == (0, 6, 0)
    for usable, action in [(900, "KEEP"), (1100, "KEEP"), (800, "PLACE"), (1200, "PLACE")]:
        assert decide(after(first), JOB, SIZES, [5000, usable, 5000], NEED).action is Action[action]


def test_weights_that_cannot_fit_are_refused_with_a_remedy():
    with pytest.raises(torch.cuda.OutOfMemoryError, match=r"10 of its 10 blocks.*Use an fp8"):
        decide(MAPPED, JOB, SIZES, [5000, 5000, 250], NEED)
    fixed = replace(JOB, resident_percent=50)
    assert decide(MAPPED, fixed, SIZES, AMPLE, NEED).streamed_blocks == (5, 5, 5)
    with pytest.raises(torch.cuda.OutOfMemoryError, match="Lower resident_percent"):
        decide(MAPPED, fixed, SIZES, [700] * 3, NEED)


class Cancelled(Exception):
    pass


class RecordingPool:
    """Answers as three workers would, and lists the requests that move or free weights."""

    closed, devices, cancel_at = False, ["cpu"] * 3, None

    def __init__(self):
        self.sent = []

    def ask(self, requests, *_):
        message = next(iter(requests.values()))
        if message.name not in ("weight_sizes", "limit_memory", "memory"):
            loras = "".join(message.arguments.get("lora_patches", ""))
            self.sent.append(f"{message.name} {loras}".strip())
        if message.name == self.cancel_at:
            raise Cancelled
        memory = {"held": 1100, "others": 0}
        answers = {
            "weight_sizes": vars(SIZES[0]),
            "evict": {"keys": ["b"], "memory": memory | {"held": 1000}},
        }
        return dict.fromkeys(requests, answers.get(message.name, memory))

    def during(self, action, *arguments):
        self.sent.clear()
        action(*arguments)
        return self.sent


def test_a_placement_sends_only_what_its_state_calls_for():
    pool = RecordingPool()
    placement = WeightPlacement(mock.Mock(reserved_bytes=lambda _: 0), pool, JOB)
    assert pool.during(placement.trim) == pool.during(placement.release) == []
    assert pool.during(placement.load, LORA, NEED, []) == [
        *("open", "trim", "place", "apply_loras ab")
    ]
    assert pool.during(placement.load, LORA, NEED, []) == []
    assert pool.during(placement.trim) == ["trim"]
    assert pool.during(placement.trim) == []
    assert pool.during(placement.keep_loaded, LORA, []) == []
    assert pool.during(placement.evict, "cpu", 50) == ["trim", "evict"]
    assert pool.during(placement.keep_loaded, LORA, []) == ["place", "apply_loras b"]

    # A cancelled placing leaves some weights on the devices, and nobody knows which.
    pool.cancel_at = "place"
    with pytest.raises(Cancelled):
        placement.load(JOB, NEED, [])
    pool.cancel_at = None
    assert placement.occupies_devices
    assert pool.during(placement.load, LORA, NEED, []) == ["trim", "place", "apply_loras ab"]
    assert pool.during(placement.release) == ["release"]
    assert pool.during(placement.release) == []
