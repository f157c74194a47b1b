"""Sequence and patch parallelism for transformers on real ranks, against the unsplit model."""

import copy
import logging
import sys
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.utils.flop_counter import FlopCounterMode

from activations import peak_bytes
from parallel_core import Plan, library, parallelize
from parallel_core.engine.mode import ExecutionMode
from parallel_core.layers.attention import OVERRIDE
from parallel_core.layers.sequence import ulysses_ring
from parallel_core.plan import split, token_degree
from support import tiny_models
from support.server import TELLS_FILES
from support.tiny_models import TINY, TRANSFORMERS
from support.tolerance import TOLERANCE, relative_error

full = pytest.mark.full
SPLITS = [{"ulysses": 3}, {"ring": 3}, {"patch": 3}]
MORE_SPLITS = [
    *({"ulysses": 2}, {"ring": 2}, {"ulysses": 2, "ring": 2}),
    *({name: 2, "tp": 2} for name in ("ulysses", "ring", "patch")),
    *({name: 2, "cfg": 2} for name in ("ulysses", "ring", "patch")),
]


def pair(name, **fields):
    whole, call = TINY[name]()
    return whole, parallelize(copy.deepcopy(whole), Plan(**{"patch_mode": "sync"} | fields)), call


def blocks_of(part):
    return [block.module for block in part.forward._engine.model_plan.blocks]


def tokens_seen(model, call, block):
    """The call's result, and the tokens that the block's linears got."""
    seen = []
    linears = [layer for layer in block.modules() if hasattr(layer, "in_features")]

    def count(_layer, _inputs, output):
        has_batch = output.ndim > 2 or len(output) <= 2
        seen.append((output[0] if has_batch else output).shape[:-1].numel())

    hooks = [layer.register_forward_hook(count) for layer in linears]
    output = call(model)
    for hook in hooks:
        hook.remove()
    return output, seen


@torch.no_grad()
def check_policy(name, fields):
    whole, part, call = pair(name, **fields)
    last = blocks_of(part)[-1]
    path = next(path for path, module in part.named_modules() if module is last)
    expected, all_tokens = tokens_seen(whole, call, whole.get_submodule(path))
    output, own_tokens = tokens_seen(part, call, last)
    assert relative_error(output, expected) < TOLERANCE
    # Text and image each round up.
    shares = token_degree(Plan(**fields))
    assert any(
        own < min(every, every / shares + 2)
        for own, every in zip(own_tokens, all_tokens, strict=True)
    )


@pytest.mark.parametrize("name", TRANSFORMERS)
@pytest.mark.parametrize(
    "fields", [*SPLITS, *(pytest.param(fields, marks=full) for fields in MORE_SPLITS)], ids=str
)
@pytest.mark.quick_cases("{'ulysses': 3}", "3}-comfy flux", "3}-comfy wan")
def test_every_policy_equals_its_model_on_a_share_of_the_tokens(ranks, name, fields):
    ranks(Plan(**fields).world_size, check_policy, name, fields)


@pytest.mark.parametrize("fields", MORE_SPLITS[2:], ids=str)
def test_pairs_of_strategies(ranks, fields):
    ranks(4, check_policy, "comfy flux, everything", fields)


@pytest.mark.skipif(not TELLS_FILES, reason="an older ComfyUI ignores some of them")
@torch.no_grad()
def test_the_masks_references_and_residuals_of_those_cases_change_the_result():
    for name, extras in tiny_models.EXTRAS.items():
        model, call = TINY[name]()
        for extra in extras:
            if extra != "ref_latent":  # without which the residuals would not fit
                assert relative_error(call(model, without=extra), call(model)) > 1e-3, extra


def traffic_of(part, call):
    traffic = part.forward._mesh.traffic
    before = traffic.snapshot()
    call(part)
    return traffic.since(before)


@torch.no_grad()
def check_bytes(name, blocks, fields):
    """The difference that one more block makes, in activations."""
    counts = []
    for fewer in (0, 1):
        model, call = tiny_models.EVEN[name]()
        del getattr(model, blocks)[2 - fewer :]
        counts.append(traffic_of(parallelize(model, Plan(**fields, patch_mode="sync")), call))
    tokens = 24 + 12 * (name == "flux")
    activation = 2 * tokens * 192 * 4
    return (counts[0].blocking_bytes - counts[1].blocking_bytes) / activation


@pytest.mark.parametrize(("name", "blocks"), [("flux", "double_blocks"), ("wan", "blocks")])
@pytest.mark.parametrize(
    ("ulysses", "ring", "patch"), [(3, 1, 1), (4, 1, 1), (1, 3, 1), (2, 2, 1), (1, 1, 3)]
)
def test_bytes_of_a_layer(ranks, name, blocks, ulysses, ring, patch):
    size = ulysses * ring * patch
    expected = 4 * (ulysses - 1) / (size * ulysses) + 2 * (ring * patch - 1) / size
    fields = {"ulysses": ulysses, "ring": ring, "patch": patch}
    assert ranks(size, check_bytes, name, blocks, fields) == pytest.approx([expected] * size)


@torch.no_grad()
def check_head(name):
    model, call = TINY[name]()
    part, shapes = parallelize(copy.deepcopy(model), Plan(ring=3)), []
    part.proj_out.register_forward_hook(
        lambda _, args, output: shapes.append((args[0].shape[1], output.shape[1]))
    )
    assert relative_error(call(part), call(model)) < TOLERANCE
    return shapes[0]


@pytest.mark.parametrize("name", ["diffusers flux", "diffusers hunyuan", "diffusers pixart"])
def test_a_named_output_head_runs_on_the_ranks_own_tokens(ranks, name):
    own, whole = zip(*ranks(3, check_head, name), strict=True)
    assert list(own) == [len(part) for part in split(whole[0], 3)]


@torch.no_grad()
def check_work():
    whole, call = tiny_models.EVEN["flux"]()
    part, counts = parallelize(copy.deepcopy(whole), Plan(ulysses=3)), []
    for model in (whole, part):
        with FlopCounterMode(display=False) as counter:
            call(model)
        by_module = counter.get_flop_counts()
        counts.append(sum(by_module["Flux.single_blocks.0"].values()))
    return counts[1] / counts[0]


def test_a_rank_does_a_third_of_a_blocks_arithmetic(ranks):
    assert all(1 / 3 <= share < 0.35 for share in ranks(3, check_work))  # modulation is whole


@torch.no_grad()
def check_activations(name, fields):
    whole, call = tiny_models.LONG[name]()
    part = parallelize(copy.deepcopy(whole), Plan(**fields))
    from comfy.ldm.modules.attention import attention_pytorch

    home = sys.modules[{"flux": "comfy.ldm.flux.math", "wan": "comfy.ldm.wan.model"}[name]]
    with pytest.MonkeyPatch.context() as patch:
        # The CPU's default holds the scores, which would flatter any split.
        patch.setattr(home, "optimized_attention", attention_pytorch)
        patch.setattr(
            ulysses_ring, "QUERIES_OF_ONE_STAGE", 6400
        )  # as many stages as a real video has
        inputs, split = call(dict), part.forward  # below the broadcast: inputs are no activations
        run = partial(split._engine._split.run, split._denoiser.forward, inputs, ExecutionMode())
        own = min(peak_bytes(run) for _ in range(4))  # gloo's thread may let go of a buffer late
        return own / peak_bytes(lambda: whole(**inputs))


@pytest.mark.parametrize(("name", "fields"), [("flux", {"ring": 4}), ("wan", {"ulysses": 4})])
def test_a_rank_of_four_holds_at_most_two_fifths_of_the_activations(ranks, name, fields):
    assert 0.2 < max(ranks(4, check_activations, name, fields)) <= 0.4


@torch.no_grad()
def check_override():
    """It favours neighbouring tokens, so it needs them all, in their order."""
    lengths = []

    def override(kernel, query, key, value, heads, mask=None, **options):
        lengths.append(query.shape[2])
        distance = torch.arange(query.shape[2])[:, None] - torch.arange(key.shape[2])
        return kernel(query, key, value, heads, mask=mask - 0.3 * distance.abs(), **options)

    whole, part, call = pair("comfy flux, everything")
    options = {"transformer_options": {OVERRIDE: override}}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ulysses_ring, "QUERIES_OF_ONE_STAGE", 1)
        two = parallelize(part, Plan(ulysses=2))
        assert relative_error(call(two, **options), call(whole, **options)) < TOLERANCE
    assert lengths == [7 + 6 + 5] * 8  # once a layer, split or not
    assert relative_error(call(whole, **options), call(whole)) > 0.01
    with pytest.raises(ValueError, match=r"Ring attention cannot use .* override.* Use Ulysses"):
        call(parallelize(part, Plan(ring=2)), **options)


def test_ulysses_chains_to_another_packs_override(ranks):
    ranks(2, check_override)


@torch.no_grad()
def check_override_from_the_side(name):
    """It favours the first keys, in the audio's attention to the video too."""

    def override(kernel, query, key, value, heads, mask=None, **options):
        bias = -0.2 * torch.arange(key.shape[1]).view(1, 1, 1, -1)
        return kernel(
            query, key, value, heads, mask=bias + (0 if mask is None else mask), **options
        )

    whole, part, call = pair(name, ulysses=3)
    options = {"transformer_options": {OVERRIDE: override}}
    assert relative_error(call(part, **options), call(whole, **options)) < TOLERANCE
    assert relative_error(call(whole, **options), call(whole)) > 0.01


@pytest.mark.parametrize("name", [name for name in TINY if "dilated guides" in name])
def test_another_packs_override_gets_a_side_streams_keys_and_the_guides_masks(ranks, name):
    ranks(3, check_override_from_the_side, name)


@torch.no_grad()
def check_backends():
    from diffusers.models.attention_dispatch import AttentionBackendName, _AttentionBackendRegistry

    import random_models

    random_models.import_comfy()
    from comfy.ldm.flux import math
    from comfy.ldm.modules import attention

    whole, part, call = pair("comfy flux, everything", ulysses=3)
    for backend in ("basic", "split", "pytorch"):
        kernel, heads = getattr(attention, f"attention_{backend}").__wrapped__, []

        def counted(*args, kernel=kernel, heads=heads, **options):
            heads.append(args[3])
            return kernel(*args, **options)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(math, "optimized_attention", attention.wrap_attn(counted))
            assert relative_error(call(part), call(whole)) < TOLERANCE
        assert heads == [len(split(5, 3)[dist.get_rank()])] * 4 + [5] * 4

    whole, part, call = pair("diffusers flux", ulysses=3)
    backends, used = _AttentionBackendRegistry._backends, []

    def chosen(**arguments):
        used.append(arguments["query"].shape[1])
        return backends[AttentionBackendName.NATIVE](**arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(backends, AttentionBackendName._NATIVE_MATH, chosen)
        for module in part.modules():
            if hasattr(module, "processor"):
                module.processor._attention_backend = AttentionBackendName._NATIVE_MATH
        assert relative_error(call(part), call(whole)) < TOLERANCE
    assert used == [9 + 7] * 4


def test_ulysses_uses_the_backend_that_the_user_chose(ranks):
    ranks(3, check_backends)


@torch.no_grad()
def check_counted_masks(fields):
    """As flash_varlen and sage_varlen do, this backend keeps as many first keys as a mask has."""
    from diffusers.models.attention_dispatch import AttentionBackendName, _AttentionBackendRegistry

    backends = _AttentionBackendRegistry._backends
    native = backends[AttentionBackendName.NATIVE]

    def counting(attn_mask, **arguments):
        prefix = torch.arange(attn_mask.shape[-1]) < attn_mask.sum(-1, keepdim=True)
        return native(attn_mask=prefix, **arguments)

    whole, part, call = pair("diffusers hunyuan", **fields)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(backends, AttentionBackendName.NATIVE, counting)
        short = {"encoder_attention_mask": torch.tensor([[1] + [0] * 6] * 2)}
        assert relative_error(call(part, **short), call(whole, **short)) < TOLERANCE

    whole, part, call = pair("diffusers flux", **fields)
    keys = {"joint_attention_kwargs": {"attention_mask": torch.arange(32).view(2, 16) % 3 > 0}}
    assert relative_error(call(part, **keys), call(whole, **keys)) < TOLERANCE


@pytest.mark.parametrize("fields", SPLITS, ids=str)
def test_masks_of_keys_as_diffusers_backends_read_them(ranks, fields):
    ranks(3, check_counted_masks, fields)


@torch.no_grad()
def check_excess(degree):
    messages = []
    handler = logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("distri").addHandler(handler)
    whole, part, call = pair("comfy wan i2v, two heads", ulysses=degree)
    assert relative_error(call(part), call(whole)) < TOLERANCE
    logging.getLogger("distri").removeHandler(handler)
    return messages


@pytest.mark.parametrize(("degree", "words"), [(3, "1 with ring 3"), (4, "2 with ring 2")])
def test_ring_takes_the_ranks_that_have_no_head(ranks, degree, words):
    (message,), *others = ranks(degree, check_excess, degree)
    assert f"there are 2, so this runs as Ulysses {words}" in message
    assert not any(others)


def trajectory(model, call, steps=4):
    return [call(model, time=0.9 - 0.1 * step) for step in range(steps)]


@torch.no_grad()
def check_stale(name):
    whole, part, call = pair(name, patch=3, patch_mode="displaced", warmup_steps=1)
    first = trajectory(part, call)
    errors = list(map(relative_error, first, trajectory(whole, call)))
    assert max(errors[:2]) < TOLERANCE < min(errors[2:]), errors
    assert all(map(torch.equal, trajectory(part, call), first))

    # Where nothing moves, what is stale is also right. Only the stacks' results are waited for,
    # and a side stream's attention.
    for step in range(3):
        call(part, time=0.95 - 1e-7 * step)
    traffic = traffic_of(part, lambda model: first.append(call(model, time=0.95 - 4e-7)))
    assert relative_error(first[-1], call(whole, time=0.95 - 4e-7)) < TOLERANCE
    model_plan = part.forward._engine.model_plan
    side_layers = sum(len(block.side_attention_layers) for block in model_plan.blocks)
    assert traffic.blocking_collectives == len(model_plan.policy.stacks) + side_layers
    assert traffic.background_bytes > 0


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_stale_keys_are_exact_in_warm_up_and_at_rest(ranks, name):
    ranks(3, check_stale, name)


@torch.no_grad()
def check_other_prompt_lengths():
    whole, part, call = pair("comfy flux", patch=3, patch_mode="displaced", warmup_steps=0)
    for words in (7, 12, 2, 7):
        context = torch.randn(2, words, 4096, generator=torch.Generator().manual_seed(0))
        for time in (0.9, 0.9 - 1e-7, 0.9 - 2e-7):
            output = call(part, context=context, time=time)
        assert relative_error(output, call(whole, context=context, time=time)) < TOLERANCE


def test_a_new_prompt_length_gets_new_stale_buffers(ranks):
    ranks(3, check_other_prompt_lengths)


@torch.no_grad()
def check_refusals():
    from diffusers import ContextParallelConfig, FirstBlockCacheConfig
    from diffusers.models.attention_processor import AttnProcessor

    whole, part, call = pair("diffusers flux", ulysses=3)
    few = {"hidden_states": torch.zeros(2, 2, 64), "img_ids": torch.zeros(2, 3)}
    with pytest.raises(ValueError, match=r"FluxTransformer2DModel makes 2 tokens.*at most 2"):
        call(part, **few)
    with pytest.raises(ValueError, match=r"mask of shape .* does not cover the 16 tokens"):
        call(part, joint_attention_kwargs={"attention_mask": torch.ones(2, 1, 1, 5)})
    block = part.transformer_blocks[0]
    hook = block.register_forward_pre_hook(lambda _, a, k: (a, k | {"depth": 1}), with_kwargs=True)
    with pytest.raises(ValueError, match="an argument, depth, that its policy does not know"):
        call(part)
    hook.remove()
    assert relative_error(call(part), call(whole)) < TOLERANCE
    theirs = copy.deepcopy(whole)
    theirs.transformer_blocks[0].attn.processor._parallel_config = ContextParallelConfig(
        ring_degree=3
    )
    with pytest.raises(ValueError, match="context parallelism already splits it"):
        parallelize(theirs, Plan(ring=3))
    whole.enable_cache(FirstBlockCacheConfig())
    with pytest.raises(ValueError, match="diffusers' hook fbc"):
        parallelize(whole, Plan(ring=3))

    whole, part, call = pair("diffusers pixart", patch=3, patch_mode="displaced")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            library.state_check, "free_bytes", lambda _: 1000 if dist.get_rank() == 1 else 1e9
        )
        # Keys and values of 2 layers, 2 samples, 6 tokens and 40 channels.
        with pytest.raises(ValueError, match=r"is 7.68e-06 GB .* Use sequence parallel"):
            call(part)
    assert relative_error(call(part), call(whole)) < TOLERANCE
    part.set_attn_processor(AttnProcessor())
    with pytest.raises(ValueError, match="a kernel that the split cannot reach"):
        call(part)


def test_refusals_reach_every_rank_and_the_next_call_works(ranks):
    ranks(3, check_refusals)


def test_models_without_a_stack_are_refused_with_a_split_that_works():
    unet, _ = TINY["diffusers conditional unet"]()
    with pytest.raises(ValueError, match=r"no policy for UNet2DConditionModel.*patch parallel"):
        parallelize(unet, Plan(ulysses=2))
    pixart, _ = TINY["comfy pixart"]()
    pixart.blocks[1].attn.sr_ratio = 2
    with pytest.raises(ValueError, match=r"PixArtMS: it compresses its keys. Use tensor"):
        parallelize(pixart, Plan(patch=2))


@torch.no_grad()
def check_moved():
    wan, _ = TINY["comfy wan"]()
    wan.layers = wan._modules.pop("blocks")
    with pytest.raises(ValueError, match="WanModel: it has no blocks, which its policy names"):
        parallelize(wan, Plan(ulysses=2))
    _, pixart, call = pair("comfy pixart", ulysses=2)
    with pytest.MonkeyPatch.context() as patch:
        patch.delitem(sys.modules, "comfy.ldm.pixart.blocks")
        with pytest.raises(ValueError, match="a kernel that the split cannot reach"):
            call(pixart)
        check_policy("comfy flux", {"ulysses": 2})


def test_a_family_that_has_moved_is_refused_and_the_others_work(ranks):
    ranks(2, check_moved)
