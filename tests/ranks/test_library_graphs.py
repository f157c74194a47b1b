"""`parallelize` on the fast path, with recorded operators in place of CUDA graphs."""

import logging
import weakref
from contextlib import ExitStack, contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from diffusers.models.attention_processor import AttnProcessor

from parallel_core import Plan, nested, parallelize
from parallel_core.cli.options import parse_plan
from parallel_core.comm.transport import SHM_BACKEND
from parallel_core.library import forward, graphs
from support.pipelines import NAMES, build, call, denoiser, lora
from support.recorded_graphs import RecordedGraphs

full = pytest.mark.full
# Recorded operators hold gloo's collectives as a CUDA graph holds NCCL's.
BACKENDS = {"whole": "gloo", "shared memory": SHM_BACKEND, "staged gloo": "gloo"}


class CountedGraphs(RecordedGraphs):
    replays = 0

    def record(self, function):
        output, replay = super().record(function)

        def counted():
            CountedGraphs.replays += 1
            replay()

        return output, counted


@contextmanager
def recording(transport="whole"):
    """A model that is parallelized within this believes that it is on a GPU."""
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(graphs, "has_graphs", lambda: True))
        if transport == "whole":
            stack.enter_context(mock.patch.object(forward, "gpu_backend", lambda: "nccl"))
        yield


@pytest.fixture(autouse=True)
def no_eager_setting(monkeypatch):
    monkeypatch.delenv("DISTRI_EAGER", raising=False)


def replays_of(function, *args, **kwargs):
    """The function's result, and how many passes were replayed within it."""
    before = CountedGraphs.replays
    with mock.patch.object(graphs, "capture_for", lambda device: CountedGraphs()):
        return function(*args, **kwargs), CountedGraphs.replays - before


def eager_because(model):
    return model.forward._engine.last_call()["eager_because"]


def pair(name, plan, transport="whole", prepare=lambda pipe: None):
    """Two pipelines under one plan, of which the first has graphs."""
    fast, eager = build(name), build(name)
    for pipe in (fast, eager):
        prepare(pipe)
    with recording(transport):
        parallelize(denoiser(fast), parse_plan(plan))
    parallelize(denoiser(eager), parse_plan(plan))
    return fast, eager


def compare(fast, eager, **options):
    """Returns the latent, and the number of replays."""
    latent, replays = replays_of(call, fast, **options)
    assert torch.equal(latent, call(eager, **options))
    return latent, replays


def check_pipeline(name, plan, transport):
    fast, eager = pair(name, plan, transport)
    for prompt in ("a cat", "two dogs", "a cat"):
        _, replays = compare(fast, eager, prompt=prompt, steps=5)
    assert eager_because(denoiser(fast)) is None
    return replays


@pytest.mark.parametrize(
    ("name", "plan", "transport", "replays"),
    [
        ("sdxl", "patch=2,warmup_steps=1", "shared memory", 5),
        ("flux", "cfg=2", "whole", 6),  # After the first step, its two calls run side by side.
        ("sd", "batch=2", "shared memory", 5),
        pytest.param("sd", "cfg=2", "staged gloo", 5, marks=full),
        pytest.param("sd", "tp=2", "whole", 5, marks=full),
        pytest.param("pixart", "ring=2,cache=taylorseer", "staged gloo", 5, marks=full),
        pytest.param("hunyuan", "ulysses=2", "shared memory", 10, marks=full),
        # Each of its ten calls is a probe and then a pass.
        pytest.param(
            "flux", "ulysses=2,cache=teacache,cache_threshold=10", "whole", 20, marks=full
        ),
    ],
)
def test_a_replayed_pipeline_equals_an_eager_one(ranks, name, plan, transport, replays):
    found = ranks(2, check_pipeline, name, plan, transport, backend=BACKENDS[transport])
    assert found == [replays] * 2


def check_loras(name, plan):
    fast, eager = pair(name, plan, "shared memory")
    weights = {"a": lora(eager, 1), "b": lora(eager, 2)}
    seen = [compare(fast, eager, steps=2)[0]]

    def changed(method=None, *args, **options):
        for pipe in (fast, eager) if method else ():
            copies = [dict(a) if isinstance(a, dict) else a for a in args]
            getattr(pipe, method)(*copies, **options)
        latent, replays = compare(fast, eager, steps=2, **{} if method else options)
        assert replays > 0, method
        assert not torch.equal(latent, seen[-1]), method
        seen.append(latent)

    changed("load_lora_weights", weights["a"], adapter_name="a")
    changed("load_lora_weights", weights["b"], adapter_name="b")
    changed("set_adapters", ["a", "b"], [0.5, 0.8])
    changed("set_adapters", ["a", "b"], [0.5, 0.7])
    changed(scale=0.3)
    changed("disable_lora")
    changed("enable_lora")
    changed("fuse_lora", adapter_names=["b"])
    changed("unfuse_lora")
    changed("unload_lora_weights")


@pytest.mark.parametrize(
    ("name", "plan"),
    [("flux", "ulysses=2"), pytest.param("sd", "patch=2,patch_mode=sync", marks=full)],
)
def test_no_graph_outlives_a_change_of_loras(ranks, name, plan):
    ranks(2, check_loras, name, plan)


def first_call(pipe):
    """The arguments with which the pipeline calls its denoiser."""
    seen = []
    hook = denoiser(pipe).register_forward_pre_hook(
        lambda _, args, kwargs: seen.append((args, kwargs)), with_kwargs=True
    )
    call(pipe, steps=2)
    hook.remove()
    return seen[0]


def check_hook_on_one_rank():
    fast, eager = pair("flux", "ulysses=2", "shared memory")
    compare(fast, eager, steps=2)
    hooks = []
    if dist.get_rank() == 1:
        for pipe in (fast, eager):
            layer = denoiser(pipe).transformer_blocks[0].ff
            hooks.append(layer.register_forward_hook(lambda _, args, output: 2 * output))
    assert compare(fast, eager, steps=2)[1] == 0
    reason = eager_because(denoiser(fast))
    for hook in hooks:
        hook.remove()
    assert compare(fast, eager, steps=2)[1] == 3
    return reason


def test_a_hook_on_one_rank_keeps_all_eager_until_it_is_removed(ranks):
    reasons = ["another rank cannot capture", "transformer_blocks.0.ff has a hook"]
    assert ranks(2, check_hook_on_one_rank) == reasons


def check_shutdown():
    with recording():
        pipe = build("flux")
        parallelize(denoiser(pipe), Plan(ulysses=2))
    expected, _ = replays_of(call, pipe, steps=2)
    capture = weakref.ref(denoiser(pipe).forward._engine._graphs._capture)
    dist.destroy_process_group(dist.new_group())
    assert capture() is None
    latent, replays = replays_of(call, pipe, steps=2)
    assert torch.equal(latent, expected) and replays == 3


def test_graphs_that_hold_collectives_go_before_a_process_group_does(ranks):
    ranks(2, check_shutdown, backend="gloo")


class OneRank:
    """A model with graphs beside a stock one. One rank needs a plan that does something."""

    def __init__(self, name="pixart", prepare=lambda model: None, **options):
        pipe = build(name)
        self.args, self.kwargs = first_call(pipe)
        self.model, self.stock = denoiser(pipe), denoiser(build(name))
        self.on_both(prepare)
        with recording(), mock.patch("torch.compile", lambda function, **_: function):
            parallelize(self.model, Plan(compile=True), **options)

    def on_both(self, change):
        for model in (self.model, self.stock):
            change(model)

    def replays(self, calls=4):
        """Compares that many calls on different latents, after the last one has returned."""
        latents = [self.args[0] + step for step in range(calls)]

        def results(model):
            return [model(latent, *self.args[1:], **self.kwargs)[0] for latent in latents]

        found, replays = replays_of(results, self.model)
        with torch.no_grad():
            assert all(map(torch.equal, found, results(self.stock)))
        assert not any(result.requires_grad for result in found)
        return replays


def test_each_call_returns_a_tensor_of_its_own_with_autograd_on():
    # The first call is the compiler's, and the second warms up.
    assert OneRank().replays(5) == 3


def halve_in_place(model):
    model.proj_out.weight.data.mul_(0.5)


def halve_elsewhere(model):
    model.proj_out.weight.data = model.proj_out.weight.data * 0.5


def replace_parameter(model):
    model.proj_out.weight = torch.nn.Parameter(model.proj_out.weight.detach() * 0.5)


def set_attribute(model):
    model.norm_out.eps = 0.5


def set_processors(model):
    model.set_attn_processor(AttnProcessor())


@pytest.mark.parametrize(
    ("change", "replays"),
    [
        (halve_in_place, 4),
        *((change, 2) for change in (halve_elsewhere, replace_parameter, set_attribute)),
        (set_processors, 2),
        (lambda model: model.to("cpu"), 2),
    ],
)
def test_a_changed_model_is_captured_anew(change, replays):
    rank = OneRank()
    rank.replays()
    assert rank.replays() == 4
    rank.on_both(change)
    assert rank.replays() == replays


def test_a_changed_global_setting_is_captured_anew():
    rank = OneRank()
    with torch.inference_mode():
        assert rank.replays() == 2
    assert rank.replays() == 2
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        assert rank.replays() == 2


class Counting(torch.nn.Module):
    calls = 0

    def forward(self, x):
        Counting.calls += 1
        return x


def wrap_forward(model):
    inner = model.proj_out.forward
    model.proj_out.forward = lambda x: 2 * inner(x)


def use_sage(model):
    model.transformer_blocks[0].attn1.processor._attention_backend = "sage"


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (wrap_forward, "the forward of proj_out has been replaced"),
        (lambda model: model.transformer_blocks[0].ff.net.append(Counting()), "Counting is an"),
        (use_sage, "the attention backend is sage"),
    ],
)
@pytest.mark.parametrize("before", [True, False], ids=["before parallelize", "after a replay"])
def test_code_that_a_graph_would_miss_keeps_the_model_eager(change, reason, before):
    rank = OneRank(prepare=change) if before else OneRank()
    if not before:
        rank.replays()
        with mock.patch("torch.compile", lambda function, **_: function):
            rank.on_both(change)
            rank.replays(1)
    assert rank.replays() == 0
    assert reason in eager_because(rank.model)


def test_a_call_that_cannot_replay_says_why(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "distri")
    rank, stock_attention = OneRank(), F.scaled_dot_product_attention
    surroundings = {
        "autocast is on": torch.autocast("cpu", torch.bfloat16),
        "DISTRI_EAGER is set": mock.patch.dict("os.environ", DISTRI_EAGER="1"),
        "torch's attention has been replaced": mock.patch.object(
            F, "scaled_dot_product_attention", lambda *a, **k: stock_attention(*a, **k)
        ),
        "an argument holds a value of type object": mock.patch.dict(
            rank.kwargs["added_cond_kwargs"], resolution=object()
        ),
    }
    for reason, surrounding in surroundings.items():
        assert rank.replays() == 2
        with surrounding:
            assert rank.replays() == 0
        assert caplog.text.count(f"without CUDA graphs, as {reason}") == 1


def test_streamed_weights_keep_the_model_eager():
    rank = OneRank(resident_percent=50)
    assert rank.replays() == 0
    assert eager_because(rank.model) == "weights are streamed"


@pytest.mark.parametrize("name", NAMES)
def test_diffusers_models_neither_read_from_nor_upload_to_their_device(name):
    """The meta device stands in for the GPU."""
    pipe = build(name)
    args, kwargs = nested.map_tensors(lambda tensor: tensor.to("meta"), first_call(pipe))
    with recording(), mock.patch("torch.compile", lambda function, **_: function):
        model = parallelize(denoiser(pipe).to("meta"), Plan(compile=True))
    for _ in range(2):
        replays_of(model, *args, **kwargs)
    assert model.forward._engine._graphs._seen
    assert eager_because(model) is None
