"""The benchmarks' slow link, on a clock that the test moves."""

import importlib.util

import torch

import throttle


def test_chunks_arrive_one_after_another_at_the_rate_over_all_groups(monkeypatch):
    spec = importlib.util.find_spec("parallel_core.comm.shm_buffer")
    spec.loader.exec_module(shm_buffer := importlib.util.module_from_spec(spec))
    with throttle.throttled():
        throttle.install(shm_buffer)
        throttle.set_rate(1000)
    memories = torch.zeros(2, shm_buffer.buffer_bytes(3), dtype=torch.uint8)
    first, second = (shm_buffer.SendBuffer(memory, 3) for memory in memories)

    def found_at(seconds):
        monkeypatch.setattr(throttle.time, "perf_counter_ns", lambda: round(seconds * 1e9))
        return [first.find(1, 1), first.find(2, 1), second.find(1, 1), first.find(1, 2)]

    found_at(10)
    first.publish(0, 2000, {1: 1, 2: 1})
    second.publish(0, 500, {1: 1})
    assert found_at(11.99) == [None] * 4
    assert found_at(12) == found_at(12.49) == [(0, 2000), (0, 2000), None, None]
    assert found_at(12.5)[2] == (0, 500)
    found_at(20)  # An idle link saves nothing up.
    first.publish(1, 1000, {1: 2})
    assert (found_at(20.99)[3], found_at(21)[3]) == (None, (1, 1000))
