"""Micro-batches on real ranks: exact against the unsplit model, and really overlapped."""

import copy
import importlib.util
import logging
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn

from activations import peak_bytes
from parallel_core import Plan, coroutines, parallelize
from parallel_core.comm.group import TransferHandle
from parallel_core.comm.transport import SHM_BACKEND
from parallel_core.layers.attention import OVERRIDE
from parallel_core.layers.micro_batches.deferred import Deferred
from parallel_core.layers.tensor.sharding import split_layers
from parallel_core.plan import token_degree
from parallel_core.planning.memory import MICRO_BATCH_FRACTION
from parallel_core.runtime.heartbeat import Heartbeat
from parallel_core.runtime.worker.worker import Worker
from support import tiny_models, unets
from support.tiny_models import TINY, TRANSFORMERS
from support.tolerance import TOLERANCE, relative_error

full = pytest.mark.full
FLUX = "comfy flux, everything"
SPLITS = [
    {"ring": 3, "micro_batches": 2},
    {"ulysses": 3, "micro_batches": 2},
    {"tp": 3, "micro_batches": 3},
]


def pair(name, resident_percent=100, models=TINY, **fields):
    whole, call = models[name]()
    part = parallelize(copy.deepcopy(whole), Plan(**fields), resident_percent=resident_percent)
    return whole, part, call


def rows_of(layer, function):
    """Return the function's result, and the rows of the layer's input at each of its calls."""
    seen = []
    with layer.register_forward_hook(lambda _, args, __: seen.append(args[0].shape[:-1].numel())):
        return function(), seen


@torch.no_grad()
def check_policy(name, fields):
    whole, part, call = pair(name, **fields)
    # A block's first row ends its self-attention, so it gets the tokens and nothing else.
    model_plan = part.forward._engine.model_plan
    row = split_layers([model_plan.blocks[-1].module], model_plan.policy.shards).rows[0]
    path = next(path for path, module in part.named_modules() if module is row)
    expected, everything = rows_of(whole.get_submodule(path), lambda: call(whole))
    output, own = rows_of(row, lambda: call(part))
    assert relative_error(output, expected) < TOLERANCE
    assert len(own) == fields["micro_batches"] * len(everything)
    owners = token_degree(Plan(**fields)) * fields["micro_batches"]
    assert max(own) < max(everything) / owners + 4  # Text and image round up, in a batch of two.


def policies():
    """The subset turns through the splits."""
    for index, name in enumerate(TRANSFORMERS):
        for offset, fields in enumerate(SPLITS):
            yield pytest.param(name, fields, marks=[] if index % 3 == offset else [full])
    yield "comfy wan", {"ulysses": 2, "ring": 2, "micro_batches": 2}
    for fields in ({"ulysses": 2, "tp": 2}, {"ring": 2, "cfg": 2}):
        yield FLUX, fields | {"micro_batches": 3}


@pytest.mark.parametrize(("name", "fields"), list(policies()), ids=str)
def test_every_policy_equals_its_model_in_micro_batches(ranks, name, fields):
    ranks(Plan(**fields).world_size, check_policy, name, fields)


@torch.no_grad()
def check_exact(name, fields, resident_percent=100):
    whole, part, call = pair(name, resident_percent, **fields)
    for _ in range(2):
        assert relative_error(call(part), call(whole)) < TOLERANCE


@pytest.mark.parametrize("fields", SPLITS, ids=str)
@pytest.mark.parametrize("backend", ["gloo", SHM_BACKEND])
def test_unequal_shares_on_each_transport(ranks, fields, backend):
    ranks(3, check_exact, "comfy wan", fields | {"shares": (3, 2, 2)}, backend=backend)


@torch.no_grad()
def check_order(fields):
    """Return what each micro-batch does in two single blocks of Flux, in order."""
    whole, call = tiny_models.EVEN["flux"]()
    whole.single_blocks = nn.ModuleList(copy.deepcopy(whole.single_blocks[0]) for _ in range(2))
    part, events = parallelize(whole, Plan(micro_batches=2, **fields)), []
    group = part.forward._mesh.tp if "tp" in fields else part.forward._mesh.tokens

    def note(event):
        if coroutine := coroutines.current():
            events.append(f"{event}{coroutine.index}")

    def logged(event, function):
        return lambda *args: (note(event), function(*args))[1]

    part.single_blocks[0].register_forward_pre_hook(lambda *_: events.clear())
    for block in part.single_blocks:
        block.linear1.register_forward_hook(lambda *_: note("qkv"))
        block.linear2.register_forward_pre_hook(lambda *_: note("out"))
    with (
        mock.patch.object(group, "all_to_all", logged("send", group.all_to_all)),
        mock.patch.object(group, "start_all_reduce", logged("send", group.start_all_reduce)),
        mock.patch.object(group, "transfer", logged("modulation", group.transfer)),
        mock.patch.object(TransferHandle, "wait", logged("wait", TransferHandle.wait)),
    ):
        call(part)
    return events


@pytest.mark.parametrize(
    ("fields", "order"),
    [
        (
            {"ring": 2},
            "qkv0 send0  qkv1 send1  wait0 wait0 out0 qkv0 send0  out1 qkv1 send1"
            "  wait0 wait0 out0  out1",
        ),
        (
            {"ulysses": 2},
            "qkv0 send0 send0  qkv1 send1 send1  wait0 wait0 wait0 send0  wait1 send1"
            "  wait0 out0 qkv0 send0 send0  wait1 out1 qkv1 send1 send1"
            "  wait0 wait0 wait0 send0  wait1 send1  wait0 out0  wait1 out1",
        ),
        (
            # The second's sum starts in the first's turn, once that has gathered the modulation.
            {"tp": 2},
            "modulation0 qkv0  qkv1  out0 send0  out1  wait0 modulation0 send0 qkv0  wait1 qkv1"
            "  out0 send0  out1  wait0  send1 wait1",
        ),
    ],
    ids=["ring", "ulysses", "tp"],
)
def test_one_micro_batch_is_in_the_next_block_while_the_other_is_in_this(ranks, fields, order):
    assert ranks(2, check_order, fields) == [order.split()] * 2


@torch.no_grad()
def check_cost(fields):
    """Return the bytes that arrive, and the calls of a modulation layer, without and with."""
    found = []
    for count in (1, 3):
        _, part, call = pair("flux", models=tiny_models.EVEN, micro_batches=count, **fields)
        weight, linear = part.single_blocks[0].modulation.lin.weight, nn.functional.linear
        with mock.patch.object(nn.functional, "linear", side_effect=linear) as spy:
            call(part)
        reads = sum(each.args[1].data_ptr() == weight.data_ptr() for each in spy.call_args_list)
        found.append((part.forward._mesh.traffic.blocking_bytes, reads))
    return found


@pytest.mark.parametrize(
    "fields", [{"ring": 3}, {"ulysses": 3}, {"tp": 3}, {"ulysses": 2, "ring": 2}], ids=str
)
def test_no_more_bytes_travel_and_modulation_runs_once(ranks, fields):
    for without, within in ranks(Plan(**fields).world_size, check_cost, fields):
        assert within == without and within[1] == 1


@torch.no_grad()
def check_activations(name, fields):
    """Return what micro-batches add to a rank's peak, as a fraction of the unsplit model's."""
    whole, call = tiny_models.LONG[name]()
    from comfy.ldm.modules.attention import attention_pytorch

    module = {"flux": "comfy.ldm.flux.math", "wan": "comfy.ldm.wan.model"}[name]
    with mock.patch(f"{module}.optimized_attention", attention_pytorch):  # It holds no scores.
        plans = (Plan(**fields, micro_batches=count) for count in (1, 2))
        parts = [parallelize(copy.deepcopy(whole), plan) for plan in plans]
        unsplit, without, within = (peak_bytes(partial(call, model)) for model in (whole, *parts))
    return (within - without) / unsplit


@pytest.mark.parametrize(
    ("name", "split"),
    [
        pytest.param(name, split, marks=[] if (name, split) == ("wan", "ring") else [full])
        for name in tiny_models.LONG
        for split in ("ring", "ulysses", "tp")
    ],
)
def test_the_memory_model_allows_for_their_activations(ranks, name, split):
    added = ranks(2, check_activations, name, {split: 2}, backend=SHM_BACKEND)
    assert max(added) <= MICRO_BATCH_FRACTION


@torch.no_grad()
def check_offload(name, fields):
    copied = []
    for count in (1, fields["micro_batches"]):
        whole, part, call = pair(name, 0, **fields | {"micro_batches": count})
        for _ in range(2):
            assert relative_error(call(part), call(whole)) < TOLERANCE
        streamer = part.forward._offload.streamer
        copied.append((streamer.copied_bytes, streamer.buffer_bytes))
    return copied


@pytest.mark.parametrize("fields", SPLITS, ids=str)
def test_each_streamed_block_is_still_copied_once(ranks, fields):
    for without, within in ranks(3, check_offload, "comfy flux", fields):
        assert within == without


@full
@pytest.mark.parametrize("name", TRANSFORMERS)
@pytest.mark.parametrize("fields", SPLITS[::2], ids=str)
def test_every_policy_streams_in_micro_batches(ranks, name, fields):
    ranks(3, check_exact, name, fields, 0)


@torch.no_grad()
def check_options(fields):
    """Another pack's kernel gets each layer once, in order, with the model's note of its block."""
    seen = []

    def override(kernel, query, key, value, heads, mask=None, **options):
        seen.append((options["transformer_options"]["block_index"], query.shape[2]))
        distance = torch.arange(query.shape[2])[:, None] - torch.arange(key.shape[2])
        return kernel(query, key, value, heads, mask=mask - 0.3 * distance.abs(), **options)

    whole, part, call = pair(FLUX, **fields)
    options = {"transformer_options": {OVERRIDE: override}}
    assert relative_error(call(part, **options), call(whole, **options)) < TOLERANCE
    assert seen[:4] == seen[4:] and len(set(seen)) == 2


@pytest.mark.parametrize("fields", SPLITS[1:], ids=str)
def test_another_packs_override_sees_what_it_would_without(ranks, fields):
    ranks(3, check_options, fields)


@torch.no_grad()
def check_error(fields):
    """One micro-batch raises while the other waits within a seam, with transfers open."""
    whole, part, call = pair("diffusers flux", **fields)
    module = importlib.import_module(type(whole).__module__)
    kernel = module.dispatch_attention_fn

    def fail(*_):
        if coroutines.current().is_last:
            raise torch.cuda.OutOfMemoryError("no memory")

    with (
        part.single_transformer_blocks[0].proj_mlp.register_forward_hook(fail),
        pytest.raises(torch.cuda.OutOfMemoryError),
    ):
        call(part)
    part.forward._mesh.drain()
    assert module.dispatch_attention_fn is kernel
    assert relative_error(call(part), call(whole)) < TOLERANCE


@pytest.mark.parametrize("fields", SPLITS[::2], ids=str)
def test_an_error_in_one_micro_batch_ends_all_and_the_next_call_is_right(ranks, fields):
    ranks(3, check_error, fields)


@torch.no_grad()
def check_between_blocks():
    """A script keeps one block's result, and changes another's in place."""
    kept = []
    whole, part, call = pair("diffusers flux", tp=2, micro_batches=2)
    for model in (whole, part):
        first, second = model.transformer_blocks[0], model.single_transformer_blocks[0]
        first.register_forward_hook(lambda _, __, output: kept.append(output[1]))
        second.register_forward_hook(lambda _, __, output: (output[1].mul_(2), None)[1])
    assert relative_error(call(part), call(whole)) < TOLERANCE
    assert isinstance(kept[0], Deferred)
    assert relative_error(kept[0].clone(), kept[1]) < TOLERANCE


def test_a_queued_blocks_result_serves_as_the_real_one(ranks):
    ranks(2, check_between_blocks)


@torch.no_grad()
def check_progress(fields):
    """Return the heartbeat's count as the first micro-batch really begins each block."""
    _, part, call = pair("diffusers flux", **fields)
    call(part)  # The count includes imports, which a first call makes.
    worker, counts = Worker(bool, lambda: None), []
    worker._groups.mesh = part.forward._mesh
    heartbeat = Heartbeat(lambda _: None, lambda: worker.collectives)

    def note(*_):
        if coroutines.current().index == 0:
            counts.append(heartbeat._progress()["count"])

    for block in (*part.transformer_blocks, *part.single_transformer_blocks):
        block.register_forward_pre_hook(heartbeat.advance)
        block.attn.register_forward_pre_hook(note)
    call(part)
    return counts


@pytest.mark.parametrize("fields", SPLITS[::2], ids=str)
def test_the_watchdog_sees_progress_in_each_queued_block(ranks, fields):
    for counts in ranks(3, check_progress, fields):
        assert len(counts) > 2 and counts == sorted(set(counts))


@torch.no_grad()
def check_refusals():
    _, part, call = pair("comfy flux", ring=2, micro_batches=4)
    with pytest.raises(ValueError, match=r"micro_batches is 4, .* only 3 tokens.* at most 3"):
        call(part)
    _, part, call = pair("diffusers flux", ring=2, micro_batches=2)
    part.enable_group_offload(torch.device("cpu"), num_blocks_per_group=1)
    with pytest.raises(ValueError, match=r"micro_batches is 2, .* group offloading.* resident_"):
        call(part)


def test_too_few_tokens_and_diffusers_offload_are_refused_on_all_ranks(ranks):
    ranks(2, check_refusals)


@pytest.mark.parametrize("count", [0, -1, 17, 2.0, "2", True])
def test_a_number_that_is_none(count):
    with pytest.raises(ValueError, match=rf"micro_batches is {count!r}\. Use .* from 1 to 16"):
        Plan(ring=2, micro_batches=count)


def test_what_cannot_take_micro_batches_says_so(monkeypatch, caplog):
    flux, _ = TINY["comfy flux"]()
    with pytest.raises(ValueError, match=r"micro_batches is 2, .* UNetModel .* Set it to 1"):
        parallelize(unets.build("comfy"), Plan(tp=2, micro_batches=2))
    with pytest.raises(ValueError, match=r"micro_batches is 2, .* patch parallel\. Set it to 1"):
        parallelize(flux, Plan(tp=2, patch=2, micro_batches=2))
    with caplog.at_level(logging.WARNING, "distri"):
        parallelize(flux, Plan(micro_batches=2))
    assert "micro_batches has no effect" in caplog.text
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    with pytest.raises(ValueError, match="pip install greenlet"):
        parallelize(flux, Plan(ring=2, micro_batches=2))
