"""Shards of block-scaled and GGUF weights, against the same cut of their dequantised values."""

import pytest
import torch
from torch import nn

import random_models
from parallel_core.comfyui.formats import format_of, note_input_groups, stored_bytes
from parallel_core.comfyui.gguf.blocks import TYPES
from parallel_core.comfyui.gguf.weight import GGUFWeight, Layout
from parallel_core.layers.tensor.shard_spec import ShardSpec
from parallel_core.layers.tensor.sharding import Shard, Sharding
from parallel_core.offload.packing import stored_tensors
from parallel_core.overrides import Overrides
from parallel_core.proof.activations import round_anew
from support.adapters import adapter
from support.gguf_models import QUANTISED_TYPES, encoded
from support.quantised import FORMATS, packed
from support.tolerance import relative_error

BLOCK_SCALED = ["TensorCoreNVFP4Layout", "TensorCoreMXFP8Layout"]
THIRDS = (range(2), range(2, 4), range(4, 5))  # Three ranks share five heads.


def gguf_weight(kind, *shape):
    block = TYPES[kind]
    values = torch.randn(shape).view(-1, block.values) * shape[1] ** -0.5
    blocks = torch.from_numpy(encoded(values, kind)).view(-1, block.nbytes)
    return GGUFWeight(blocks, Layout(kind, shape), torch.float32)


def shard_of(weight, spec):
    """Cut as a worker does, and hold its count of the bytes to the real shard."""
    weight_format = format_of(weight)
    weight_format.check_cut("the weight", weight, spec)
    shard = weight_format.take(weight, spec)
    assert type(shard) is type(weight)
    assert weight_format.placed_bytes(weight, torch.float32, spec) == stored_bytes(shard)
    return shard


@pytest.mark.parametrize("layout", BLOCK_SCALED)
@pytest.mark.parametrize(
    ("shape", "dim", "segments"),
    [
        ((480, 200), 0, [160, 160, 160]),
        ((75, 96), 0, [25, 25, 25]),  # These shards end inside the padding's unit.
        ((200, 800), 1, [160, 640]),
    ],
)
def test_a_block_scaled_shard_is_what_quantising_its_values_gives(layout, shape, dim, segments):
    """So it has the padding and the tiles that the kernels expect, to the last byte."""
    values = torch.randn(shape)
    weight = packed(values, layout)
    same_scale = {"scale": weight._params.scale} if "NVFP4" in layout else {}
    for own in THIRDS:
        spec = ShardSpec.of_segments(dim, segments, own, units=5)
        shard, expected = shard_of(weight, spec), packed(spec.take(values), layout, **same_scale)
        assert torch.equal(shard.dequantize(), spec.take(weight.dequantize()))
        for name, part in stored_tensors(shard).items():
            other = stored_tensors(expected)[name]
            assert (part.shape, part.dtype) == (other.shape, other.dtype) and part.is_contiguous()
            assert torch.equal(part.flatten().view(torch.uint8), other.flatten().view(torch.uint8))


@pytest.mark.parametrize("layout", BLOCK_SCALED)
def test_a_shard_may_end_with_a_padded_block_but_not_inside_another(layout):
    weight = packed(torch.randn(32, 72), layout)
    last = ShardSpec(1, (range(32, 72),), 72)
    assert torch.equal(shard_of(weight, last).dequantize(), weight.dequantize()[:, 32:])
    with pytest.raises(ValueError, match=r"stored as (NVFP4|MXFP8), which scales inputs in blocks"):
        shard_of(weight, ShardSpec(1, (range(36),), 72))


@pytest.mark.parametrize("layout", BLOCK_SCALED)
def test_heads_of_72_channels_are_shared_out_in_whole_blocks(layout):
    attention = nn.ModuleDict({"to_q": nn.Linear(32, 1152), "to_out": nn.Linear(1152, 32)})
    attention.heads, row = 16, attention.to_out
    row.weight = nn.Parameter(packed(row.weight.detach(), layout), requires_grad=False)
    note_input_groups(attention)
    rule = Shard(of="ModuleDict", units="heads", columns=("to_q",), rows=("to_out",))
    specs = [Sharding(attention, [rule], rank, 3).specs[row, "weight"] for rank in range(3)]
    assert [shard_of(row.weight, spec).shape[1] // 72 for spec in specs] == [8, 4, 4]


def quantising_linear(stored):
    """Return ComfyUI's layer as a Blackwell card has it, with a stand-in for the kernel."""
    import comfy.ops

    layer = comfy.ops.mixed_precision_ops({}, torch.float32).Linear(1024, 64, bias=False)
    layer.load_state_dict(dict(stored), strict=False)
    layer._forward = lambda x, weight, _: x.dequantize() @ weight.dequantize().T
    return layer


@pytest.mark.parametrize(
    ("kind", "extras", "rounds_alike"),
    [
        ("mxfp8", {}, True),
        ("nvfp4", {"input_scale": torch.tensor(0.1)}, True),
        ("nvfp4", {}, False),
    ],
)
@torch.inference_mode()
def test_a_row_rounds_its_inputs_as_the_whole_does_or_as_the_proof_expects(
    kind, extras, rounds_alike
):
    """Without a stored scale, NVFP4 scales the inputs by their largest, which one rank has."""
    stored, x = FORMATS[kind](torch.randn(64, 1024)) | extras, torch.randn(48, 1024)
    x[:, 5] *= 40
    whole, parts = quantising_linear(stored), []
    for own in (range(1), range(1, 2)):
        spec, row = ShardSpec.of_segments(1, [1024], own, 2), quantising_linear(stored)
        row.weight = nn.Parameter(shard_of(whole.weight, spec), requires_grad=False)
        parts.append(row(spec.take(x)))
    expected = whole(x)
    assert relative_error(expected, x @ whole.weight.dequantize().T) > 0.01
    with Overrides() as overrides:
        round_anew(whole, overrides)
        rounding = relative_error(whole(x), expected)
    difference = relative_error(sum(parts), expected)
    assert difference < 1e-5 if rounds_alike else 1e-3 < difference < rounding


@pytest.mark.parametrize("kind", QUANTISED_TYPES)
@pytest.mark.parametrize(
    ("shape", "dim", "segments"),
    [
        ((30, 512), 0, [10, 10, 10]),
        ((6, 2560), 1, [320, 640, 1600]),  # Heads of 64 end inside the blocks of K types.
        ((20, 320), 0, [20]),  # As in SDXL's files, these rows begin inside such blocks.
        ((20, 320), 1, [320]),
        ((20, 320, 3, 3), 0, [20]),
        ((4, 1280, 3, 3), 1, [320, 960]),
    ],
)
def test_any_cut_of_a_gguf_weight_is_exact(kind, shape, dim, segments):
    weight = gguf_weight(kind, *shape)
    for own in THIRDS:
        spec = ShardSpec.of_segments(dim, segments, own, units=5)
        assert torch.equal(shard_of(weight, spec).dequantised(), spec.take(weight.dequantised()))


def test_a_gguf_shard_holds_only_the_blocks_that_cover_it():
    weight = gguf_weight("Q4_K", 6, 1280)
    heads = (range(4), range(4, 7), range(7, 10))
    shards = [shard_of(weight, ShardSpec.of_segments(1, [1280], own, 10)) for own in heads]
    assert [shard.blocks.untyped_storage().nbytes() // (6 * 144) for shard in shards] == [2, 2, 2]
    assert [bool(shard.block_layout.trims) for shard in shards] == [False, True, True]


SEGMENTS = [80, 160, 80]
SHAPE = (320, 320)


def patch_of(kind, shape=SHAPE, offset=None, function=None):
    """Return a patch as ComfyUI's loader makes it from a file of that kind."""
    random_models.import_comfy()
    import comfy.lora

    base, _, dora = kind.partition(" with DoRA by ")
    tensors = adapter(base, *shape)
    if dora:
        tensors["dora_scale"] = 0.5 + torch.rand(
            (shape[0], 1) if dora == "output" else (1, shape[1])
        )
    named = {f"layer.{part}": tensor for part, tensor in tensors.items()}
    value = comfy.lora.load_lora(named, {"layer": "layer.weight"})["layer.weight"]
    return (0.7, value, 1.0, offset, function)


def check_cut_patches(patches, dim, shape=SHAPE):
    """Return the last rank's LoRAs."""
    from comfy.lora import calculate_weight

    from parallel_core.comfyui.gguf.lora import LorasAtUse
    from parallel_core.comfyui.gguf.lora_shards import cut_patches

    whole = gguf_weight("Q8_0", *shape).dequantised()
    expected = calculate_weight(patches, whole.clone(), "layer")
    assert relative_error(expected, whole) > 0.05
    for own in THIRDS:
        spec = ShardSpec.of_segments(dim, SEGMENTS, own, units=5)
        cut, shard = cut_patches("layer", patches, whole.clone(), spec), spec.take(whole)
        loras = LorasAtUse("layer", cut, shard, shard.device)
        torch.testing.assert_close(loras(shard), spec.take(expected))
    return loras


KINDS = ["lora", "dora", "loha", "lokr", "oft", "diff", "set"]


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("kind", [*KINDS, "loha with DoRA by output", "lokr with DoRA by output"])
def test_an_adapter_on_a_shard_equals_that_on_the_whole_weight(kind, dim):
    check_cut_patches([patch_of(kind)], dim)


@pytest.mark.parametrize(("dim", "shape"), [(0, (320, 64)), (1, (64, 320))])
def test_dora_by_input_and_after_other_patches(dim, shape):
    kinds = ["lora", "lora with DoRA by input", "diff", "dora"]
    check_cut_patches([patch_of(kind, shape) for kind in kinds], dim, shape)


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("rows", [range(80, 240), range(16, 64), range(48, 208)])
def test_an_adapter_with_an_offset_lands_in_its_rows(kind, dim, rows):
    offset = (0, rows.start, len(rows))
    check_cut_patches([patch_of(kind, (len(rows), 320), offset=offset)], dim)


@pytest.mark.parametrize("dim", [0, 1])
def test_swapped_halves_and_a_merge_with_a_patched_gguf_model(dim):
    other = [(gguf_weight("Q4_K", *SHAPE), lambda weight, **_: weight), patch_of("dora")]
    from comfy.utils import swap_scale_shift

    check_cut_patches(
        [patch_of("lora", function=swap_scale_shift), (0.3, other, 0.7, None, None)], dim
    )


@pytest.mark.parametrize("dim", [0, 1])
def test_a_rank_keeps_only_its_part_of_a_factor_or_a_difference(dim):
    assert check_cut_patches([patch_of("lora")], dim).nbytes == 4 * 4 * (320 + 64)
    assert check_cut_patches([patch_of("diff")], dim).nbytes == 4 * 320 * 64


@pytest.mark.parametrize(("kind", "mixed_dim"), [("boft", 0), ("glora", 1)])
def test_an_adapter_that_mixes_the_ranks_channels_is_refused_by_name(kind, mixed_dim):
    check_cut_patches([patch_of(kind)], 1 - mixed_dim)
    with pytest.raises(ValueError, match=f"LoRA of the kind {kind.upper()} to layer of a GGUF"):
        check_cut_patches([patch_of(kind)], mixed_dim)
