"""Whatever happens to a worker is one error in the node, and the next run equals a fresh one."""

import os
import sys

import psutil
import pytest

from comfy_server import PromptFailed
from support.features import hooked, with_node
from support.processes import eventually, gone
from support.server import Server
from support.tolerance import TOLERANCE
from support.workflows import Workflow, patch, sequence, workflow_of

full = pytest.mark.full
SD15 = Workflow(shape=(1, 4, 17, 3))
FAULTS = {
    "raises": ("raise OSError('bad disk')", r"worker 1 \(cpu\): OSError: bad disk"),
    "out of memory": ("import torch; torch.empty(1 << 50)", r"worker 1 \(cpu\): .*memory"),
    "killed": ("import os; os.kill(os.getpid(), 9)", r"worker 1 \(cpu\) died by SIGKILL"),
    "hangs": ("import time; time.sleep(1e6)", r"worker 1 \(cpu\) hangs: it is in <module>"),
    "freezes": ("sum(range(10**18))", r"worker 1 \(cpu\) hangs: it gives no sign"),
}
SUBSET = [("collective", "raises"), ("collective", "killed"), ("collective", "hangs")]


def on_rank_1(code):
    return f"import torch.distributed as d\nif d.get_rank() == 1: {code}"


def gated(folder):
    """A workflow whose calls wait, between two blocks, for a file named `go`."""
    code = f"from pathlib import Path; import time\nhere = Path({str(folder)!r})\n"
    code += "(here / 'inside').touch()\nwhile not (here / 'go').exists(): time.sleep(0.05)"
    return SD15.but(model=with_node("RunInEachBlock", code=code))


@pytest.mark.parametrize(
    ("stage", "fault"),
    [
        pytest.param(stage, fault, marks=[] if (stage, fault) in SUBSET else [full])
        for stage in ("collective", "loading", "start-up")
        for fault in FAULTS
        if fault != "freezes" or stage == "collective"
    ],
)
def test_fault(server, tmp_path, stage, fault):
    code, message = FAULTS[fault]
    server.sample(SD15, patch(2))
    workflow, workers = SD15, [psutil.Process(pid) for pid in server.state()["pids"]]
    if stage == "start-up":
        workers[0].kill()
        # ComfyUI imports this package. The later of two processes is rank 1.
        (tmp_path / "einops.py").write_text(
            "import os, sys, psutil\n"
            "if os.getpid() == max(c.pid for c in psutil.Process().parent().children()): "
            + code
            + "\n"
            f"sys.path.remove({str(tmp_path)!r}); del sys.modules['einops']; import einops"
        )
        server.set_variable("PYTHONPATH", str(tmp_path))
    else:
        node = "RunInEachBlock" if stage == "collective" else "RunWhileLoading"
        workflow = SD15.but(model=with_node(node, code=on_rank_1(code)))
    if fault in ("hangs", "freezes"):
        server.set_variable("DISTRI_HANG_SECONDS", "30" if stage == "start-up" else "5")
    with pytest.raises(PromptFailed, match=message):
        server.sample(workflow, patch(2))
    assert all(map(gone, workers))
    server.set_variable("PYTHONPATH", "")
    server.set_variable("DISTRI_HANG_SECONDS", "")
    assert server.error(SD15, patch(2)) < TOLERANCE


@full
def test_a_stopped_worker_does_not_stop_the_host(server):
    server.sample(SD15, patch(2))
    worker = psutil.Process(server.state()["pids"][1])
    server.set_variable("DISTRI_HANG_SECONDS", "5")
    # The next message is the hook's LoRA, which is more than a pipe holds.
    server.lora("sd15-small")
    workflow = hooked(SD15.but(model=with_node("SignalAfterACall", pid=worker.pid, name="SIGSTOP")))
    with pytest.raises(PromptFailed, match=r"worker 1 \(cpu\) hangs: it gives no sign"):
        server.sample(workflow, patch(2))
    assert gone(worker)


@full
def test_a_worker_that_dies_between_two_calls(server):
    server.sample(SD15, patch(2))
    killing = with_node("SignalAfterACall", pid=server.state()["pids"][1], name="SIGKILL")
    with pytest.raises(PromptFailed, match=r"worker 1 \(cpu\) died"):
        server.sample(SD15.but(model=killing), patch(2))


@full
def test_a_slow_call_is_no_hang(server):
    server.sample(SD15, patch(2))
    server.set_variable("DISTRI_HANG_SECONDS", "5")
    slow = with_node("RunInEachBlock", code=on_rank_1("import time; time.sleep(1.5)"))
    workflow = SD15.but(sampler=(("steps", 1),))
    assert server.sample(workflow.but(model=slow), patch(2)).allclose(
        server.stock(workflow), atol=0.01
    )


@full
def test_a_slow_call_in_micro_batches_is_no_hang(server):
    workflow = workflow_of("flux-small", sampler=(("steps", 1),))
    split = sequence(2, micro_batches=2)
    server.sample(workflow, split)
    server.set_variable("DISTRI_HANG_SECONDS", "6")
    # This model queues two blocks at a time, and only both together take too long.
    slow = with_node("RunInEachAttention", code=on_rank_1("import time; time.sleep(4)"))
    output = server.sample(workflow.but(model=slow), split)
    assert output.allclose(server.stock(workflow), atol=0.01)


def test_bad_patience(server):
    server.set_variable("DISTRI_HANG_SECONDS", "soon")
    with pytest.raises(PromptFailed, match=r"DISTRI_HANG_SECONDS is 'soon'. Use a number"):
        server.sample(SD15, patch(2))


@pytest.mark.older
def test_cancel_returns_in_the_middle_of_a_call_and_keeps_the_weights(server, tmp_path):
    expected = server.sample(SD15, patch(2))
    first = server.submit(server.graph(gated(tmp_path), [patch(2)]))
    eventually((tmp_path / "inside").exists)
    before = server.log()
    for prompt in (first, None):  # the second run waits for the first one's call
        prompt = prompt or server.submit(server.graph(SD15, [patch(2)]))
        server.interrupt(prompt)
        with pytest.raises(PromptFailed, match="interrupted"):
            server.wait(prompt, timeout=120)
    (tmp_path / "go").touch()
    assert server.sample(SD15, patch(2)).equal(expected)
    assert not {"starting", "opened"} & set(server.log()[len(before) :].split())


@full
@pytest.mark.parametrize("sign", ["starting workers", "opened"])
def test_cancel_before_the_first_call(server, sign):
    server.sample(SD15, patch(2))
    psutil.Process(server.state()["pids"][0]).kill()
    logged = len(server.log())
    prompt = server.submit(server.graph(SD15.but(lora=0.8), [patch(2)]))
    eventually(lambda: sign in server.log()[logged:])
    server.interrupt(prompt)
    with pytest.raises(PromptFailed, match="interrupted"):
        server.wait(prompt, timeout=120)
    assert server.error(SD15, patch(2)) < TOLERANCE
    assert server.log()[logged:].count("starting workers") == 1


@full
@pytest.mark.skipif(sys.platform == "win32", reason="stops a process by a signal")
def test_two_comfyuis_at_once_and_one_killed_outright(server, tmp_path):
    temporary = tmp_path / "temporary"
    temporary.mkdir()
    variables = os.environ | {"TMPDIR": str(temporary)}
    with Server(tmp_path / "base", environment=variables) as second:
        prompt = second.submit(second.graph(gated(tmp_path), [patch(2)]))
        eventually((tmp_path / "inside").exists, 180)
        assert server.error(SD15, patch(2)) < TOLERANCE
        (tmp_path / "go").touch()
        second.wait(prompt)
        assert second.error(SD15, patch(2)) < TOLERANCE

        children = psutil.Process(second.process.pid).children()
        assert len(children) == 3
        assert list(temporary.glob("distri-*"))
        children[-1].suspend()  # so it cannot leave by itself
    eventually(lambda: all(map(gone, children)))
    assert not list(temporary.glob("distri-*"))
    assert server.error(SD15, patch(2)) < TOLERANCE
