"""Inferred policies on real ranks, against the whole model. Written policies are hidden."""

import re
import sys
from types import ModuleType
from unittest import mock

import pytest
import torch

from environment import ROOT, comfyui_dir, comfyui_has
from inferred_classes import ATTENTION, INFERRED, TOKENS
from parallel_core import Plan, parallelize
from parallel_core.engine.model_plan import ModelPlan
from parallel_core.inference.infer import infer_policy
from parallel_core.inference.merging import merge_policies
from parallel_core.inference.printing import source_of
from parallel_core.layers.branch_state import StepInfo
from parallel_core.policies import BY_CLASS
from parallel_core.policies.inferred import InferredPolicy, attach
from support.inferred import (
    engine_of,
    hiding_written_policies,
    inferred,
    model_and_call,
    share_of,
    verdict_on,
)
from support.other_models import OTHERS
from support.recorded_graphs import RecordedGraphs
from support.tiny_models import TINY
from support.tolerance import TOLERANCE, relative_error

full = pytest.mark.full
ULYSSES, RING, TP = {"ulysses": 3}, {"ring": 3}, {"tp": 2}
# Each of our families is here once, and some again with masks, references and residuals.
HIDDEN = [
    *("comfy flux, everything", "comfy wan, time by frame", "comfy qwen, everything"),
    *("comfy sd3.5", "comfy lumina, two key heads", "comfy hunyuan, token replacement"),
]
MORE_HIDDEN = [
    *("comfy pixart", "comfy flux 2, references at time zero", "comfy z-image, references"),
    *("comfy krea2, references", "comfy chroma, everything", "comfy anima", "comfy wan s2v"),
    *("comfy wan scail 2", "comfy wan animate", "comfy ltxv", "comfy ltx 2.0"),
    "comfy minimax, keyframes",
]


def check_split(ranks, name, fields, policy=None):
    """Return the share of the last rank, which has the fewest tokens and heads."""
    text = (policy or inferred(name)).to_json()
    shares = ranks(Plan(**fields).world_size, share_of, name, text, fields)
    assert max(share.error for share in shares) < TOLERANCE
    return shares[-1]


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        pytest.param(name, fields, marks=[] if name in HIDDEN and fields is not RING else [full])
        for name in (*HIDDEN, *MORE_HIDDEN)
        for fields in (ULYSSES, RING, TP)
        if name in TINY
    ],
    ids=str,
)
def test_our_families_are_split_with_their_policies_hidden(ranks, name, fields):
    assert inferred(name).stacks
    share = check_split(ranks, name, fields)
    assert share.linears < 0.95
    assert (share.weights < 1) == (fields is TP)


@full
@pytest.mark.parametrize(
    "fields", [{"patch": 3}, {"ulysses": 2, "tp": 2}, {"ring": 2, "micro_batches": 2}], ids=str
)
def test_an_inferred_policy_serves_the_other_plans(ranks, fields):
    assert check_split(ranks, "comfy flux, everything", fields).linears < 0.7


def outcomes():
    for class_name, outcome in INFERRED.items():
        file = class_name.rpartition(".")[0].replace(".", "/") + ".py"
        exists = (comfyui_dir() / file).exists() and comfyui_has(file, class_name.split(".")[-1])
        marks = [pytest.mark.skipif(not exists, reason="this ComfyUI lacks the class")]
        marks += [] if outcome.name in ("Boogu", "Mochi") else [full]
        yield pytest.param(class_name, outcome, marks=marks, id=outcome.name)


@pytest.mark.parametrize(("class_name", "outcome"), list(outcomes()))
def test_each_other_transformer_is_split_as_the_table_says(ranks, class_name, outcome):
    policy = inferred(outcome.name)
    assert policy.class_name == class_name and class_name not in BY_CLASS
    found = TOKENS if policy.stacks else ATTENTION if policy.attention else None
    assert found == outcome.sequence, policy.obstacle
    if found == TOKENS:
        assert check_split(ranks, outcome.name, ULYSSES).linears < 0.95
        check_split(ranks, outcome.name, RING)
        check_split(ranks, outcome.name, {"ulysses": 2, "micro_batches": 2})
    elif found == ATTENTION:
        share = check_split(ranks, outcome.name, ULYSSES)
        assert share.linears == 1 and share.attention < 0.9
    assert check_split(ranks, outcome.name, TP).weights < 1
    assert cuts_most_weights(outcome.name) == outcome.tensor
    for fields in (TP, {"ulysses": 2}) if found else (TP,):
        verdict = ranks(2, verdict_on, outcome.name, policy.to_json(), fields)[0]
        assert verdict.outcome == "verified", verdict.text


def cuts_most_weights(name):
    """Whether the rules cut two thirds of the weights in the blocks that grow with the latent."""
    model = model_and_call(name)[0]
    attach(model, (policy := inferred(name)).to_json())
    specs = ModelPlan(model, Plan(tp=2)).sharding(0).specs
    cut = {getattr(*ref) for ref in specs}
    paths = [stack.path for stack in policy.stacks] or list(policy.attention)
    weights = [w for path in paths for w in model.get_submodule(path).parameters()]
    return 3 * sum(w.numel() for w in weights if w in cut) > 2 * sum(w.numel() for w in weights)


@pytest.mark.skipif(not comfyui_has("comfy/model_base.py", "MiniMaxH3"), reason="an older ComfyUI")
def test_the_table_leaves_out_no_transformer():
    source = (comfyui_dir() / "comfy/model_base.py").read_text(encoding="utf-8")
    classes = set(re.findall(r"unet_model=(comfy\.ldm\.[\w.]+)", source))
    left_out = {name.rpartition(".")[2] for name in classes - BY_CLASS.keys() - INFERRED.keys()}
    # Three are no denoisers, and the sampler of the fourth calls its blocks itself.
    assert left_out == {"RTv4", "DepthAnything3Net", "SAM3Model", "CausalWanModel"}
    assert {outcome.name for outcome in INFERRED.values()} == OTHERS.keys()


def test_the_guide_has_that_table():
    guide = (ROOT / "docs/families.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| ([^|]+) \| (Tokens|Attention alone|No) \| (Yes|Part) \|", guide, re.M)
    listed = {name: tuple(cells) for names, *cells in rows for name in names.split(", ")}
    assert listed == {
        name: ((sequence or "no").capitalize(), "Yes" if tensor else "Part")
        for name, sequence, tensor in INFERRED.values()
    }


@pytest.mark.parametrize(
    ("name", "obstacle"),
    [
        ("pools", "mix their tokens outside attention, by mean"),
        ("pools in long sequences", "mix their tokens outside attention, by mean"),
        ("convolves", "mix their tokens outside attention, by avg_pool1d"),
        ("shifts", "mix their tokens outside attention, by roll"),
        ("numbers", "number their tokens, by arange"),
        ("picks", "pick tokens by a position"),
        ("reads a value", "reads the values of a tensor"),
    ],
)
def test_where_the_tokens_cannot_be_split_attention_alone_is(ranks, name, obstacle):
    assert not inferred(name).stacks and obstacle in inferred(name).obstacle
    share = check_split(ranks, name, ULYSSES)
    assert share.linears == 1 and share.attention < 0.4


def test_attention_alone_with_more_ranks_than_heads_and_beside_tensor_parallel(ranks):
    check_split(ranks, "pools", {"ulysses": 4})
    assert check_split(ranks, "pools", {"ulysses": 2, "tp": 2}).weights < 0.5


@pytest.mark.parametrize("fields", [RING, {"patch": 2}], ids=str)
def test_attention_alone_is_no_ring_and_no_patch_parallel(fields):
    model = model_and_call("pools")[0]
    attach(model, inferred("pools").to_json())
    with pytest.raises(ValueError, match=r"Only the attention of ToyModel.* by mean.* Use Ulysses"):
        ModelPlan(model, Plan(**fields))


def test_a_refusal_says_what_inference_has_found_in_its_way():
    model = torch.nn.Sequential(torch.nn.Conv2d(4, 4, 3, padding=1))
    policy = infer_policy(model, lambda inputs: model(inputs["x"]), {"x": torch.ones(1, 4, 8, 8)})
    attach(model, policy.to_json())
    with pytest.raises(ValueError, match="infers none, since it has no list of blocks"):
        ModelPlan(model, Plan(ulysses=2))
    with pytest.raises(ValueError, match="infers none, since no linears"):
        ModelPlan(model, Plan(tp=2))


def test_another_packs_lazy_module_cannot_end_an_inference(monkeypatch):
    class Lazy(ModuleType):
        """As under `importlib.util.LazyLoader`, any attribute imports it, and that fails."""

        def __getattribute__(self, name):
            raise ImportError("No module named 'an_optional_dependency'")

    expected, call = inferred("plain"), model_and_call("plain")
    with monkeypatch.context() as patching:
        patching.setitem(sys.modules, "lazy", Lazy("lazy"))
        found = infer_policy(*call)
    assert found == expected


@pytest.mark.older
def test_a_cancel_is_neither_lost_in_a_trace_nor_taken_for_the_models_failure():
    model, _, inputs = model_and_call("AuraFlow")
    from comfy import model_management

    from parallel_core.comfyui.inference import infer_for
    from parallel_core.comfyui.trace import work_of

    with mock.patch.object(model_management, "interrupt_processing", True):
        assert infer_for(model, inputs).stacks
        assert work_of(model, ModelPlan(model, Plan()), inputs)
        assert model_management.processing_interrupted()


def test_a_model_on_which_inference_raises_can_still_run_whole():
    model, forward, inputs = model_and_call("plain")
    with mock.patch("parallel_core.inference.infer.infer_shards", side_effect=KeyError("layer")):
        attach(model, infer_policy(model, forward, inputs).to_json())
    assert "tracing it raised KeyError" in ModelPlan(model, Plan(cfg=2)).policy.eager_because
    with pytest.raises(ValueError, match="infers none, since tracing it raised KeyError"):
        ModelPlan(model, Plan(ulysses=2))


@pytest.mark.parametrize(
    ("name", "gathers"),
    [("plain", []), ("as many tokens as channels", []), ("centres between blocks", [0, 1])],
)
def test_tokens_are_gathered_only_where_the_model_reads_them(ranks, name, gathers):
    (stack,) = inferred(name).stacks
    assert stack.gathers_after == gathers
    assert stack.follow == {"positions": ("along", "IMAGE", 0)}
    assert check_split(ranks, name, ULYSSES).linears < 0.4


@torch.no_grad()
def call_with_a_hint(text):
    engine, inputs = engine_of("plain", text, Plan(ulysses=2))
    forward = model_and_call("plain")[1]
    inputs["hint"] = inputs["x"].flip(2)
    try:
        return relative_error(engine.call(inputs, StepInfo(0, 0, 0.0, None)), forward(inputs))
    except ValueError as error:
        return str(error)


def test_an_argument_that_was_absent_is_refused_until_it_is_inferred(ranks):
    first = inferred("plain")
    assert "an argument, hint, that its policy" in ranks(2, call_with_a_hint, first.to_json())[0]
    model, forward, inputs = model_and_call("plain")
    merged = merge_policies(first, infer_policy(model, forward, inputs | {"hint": inputs["x"]}))
    assert max(ranks(2, call_with_a_hint, merged.to_json())) < TOLERANCE
    assert merge_policies(first, first) == first
    assert merge_policies(first, inferred("pools")) is None


def test_a_policy_is_the_same_at_every_size_and_after_json():
    assert inferred("plain") == inferred("as many tokens as channels")
    for name in ("plain", "pools", "comfy flux, everything"):
        assert InferredPolicy.from_json(inferred(name).to_json()) == inferred(name)


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("counts its calls", r"it keeps layers\.\d\.calls from call to call"),
        ("remembers its stream", r"it keeps layers\.\d\.last from call to call"),
        ("draws in Python", "two equal calls of it do not run the same operators"),
        ("reads a value", "it reads values from the GPU"),
    ],
)
def test_a_model_that_python_steers_says_why_it_is_eager(name, reason):
    engine, _ = engine_of(name, inferred(name).to_json(), Plan())
    assert re.match(reason, engine.obstacle_to_graphs())


@torch.inference_mode()
def check_replay(name, text, fields):
    forward = model_and_call(name)[1]
    with hiding_written_policies():
        engine, inputs = engine_of(name, text, Plan(**fields), RecordedGraphs())
    assert engine.obstacle_to_graphs() is None
    for step in range(4):
        moved = inputs | {"x": inputs["x"] + step, "transformer_options": {}}
        output = engine.call(moved, StepInfo(0, step, -step, None))
        assert relative_error(output, forward(moved | {"transformer_options": {}})) < TOLERANCE
    assert engine.report()["replayed"] == 3


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("pools", {"ulysses": 2}),
        ("centres between blocks", {"ulysses": 2}),
        ("comfy flux, everything", {"ulysses": 2}),
        pytest.param("comfy wan, time by frame", {"ulysses": 2, "tp": 2}, marks=full),
    ],
    ids=str,
)
def test_any_other_is_replayed(ranks, name, fields):
    ranks(Plan(**fields).world_size, check_replay, name, inferred(name).to_json(), fields)


def test_the_uploads_that_a_policy_can_spare_are_found():
    assert inferred("comfy wan, time by frame").cpu_factories == ["sinusoidal_embedding_1d"]


def share_by_source(name, source, fields):
    """Run `source` as a file of parallel_core/policies, and split the model by its policy."""
    module = ModuleType("parallel_core.policies.printed")
    module.__package__ = "parallel_core.policies"
    exec(source, vars(module))
    (policy,) = module.POLICIES
    return share_of(name, None, fields, written=dict.fromkeys(policy.classes, policy))


@pytest.mark.parametrize(
    "name",
    [
        "pools",
        "comfy qwen, everything",
        *(
            pytest.param(name, marks=full)
            for name in (
                *HIDDEN[:2],
                "comfy hunyuan, token replacement",
                "comfy pixart",
                "Cosmos",
                "Stable Audio",
            )
        ),
    ],
)
def test_the_printed_source_runs_as_a_policy_file(ranks, name):
    fields = {"ulysses": 2, "tp": 2}
    printed = ranks(4, share_by_source, name, source_of(inferred(name)), fields)
    assert printed[-1].error < TOLERANCE
    assert printed[-1][1:] == check_split(ranks, name, fields)[1:]


def test_the_library_infers_nothing():
    with pytest.raises(ValueError, match="no policy for ToyModel"):
        parallelize(model_and_call("plain")[0], Plan(ulysses=2))
