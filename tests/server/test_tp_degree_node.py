"""Set TP Degree through a real ComfyUI: families, LoRAs, merges and quantised files."""

import re

import pytest
import torch
from safetensors.torch import load_file

import random_models
from comfy_server import PromptFailed
from environment import comfyui_has
from parallel_core.comfyui.formats import format_of
from parallel_core.comfyui.source import Source
from parallel_core.layers.tensor.shard_spec import ShardSpec
from support.adapters import adapter, with_lora
from support.quantised import BLOCKS, FLUX, packed, quantised
from support.tolerance import TOLERANCE, relative_error
from support.weights import fraction_held
from support.workflows import CFG, LARGE, SHAPES, Workflow, patch, tp, workflow_of

full = pytest.mark.full


# The other families' policies are in the subset through test_tensor_parallel.py.
SUBSET = ("sd15-small", "flux2-small", "hunyuan-i2v-small", "wan-small", "sd35-small")


def held(server):
    return [report["memory"]["held"] for report in server.state()["reports"]]


@pytest.mark.parametrize(
    ("family", "degree"),
    [
        pytest.param(family, degree, marks=[] if family in SUBSET and degree == 3 else [full])
        for family in SHAPES
        for degree in (2, 3)
    ],
)
@pytest.mark.older
def test_family_equals_stock_with_a_lora(server, family, degree):
    workflow = workflow_of(family, lora=0.8, sampler=(("steps", 1),) if family in LARGE else ())
    assert server.error(workflow, tp(degree)) < TOLERANCE
    reports = server.state()["reports"]
    assert [report["traffic"]["exact"]["all_reduces"] > 0 for report in reports] == [True] * degree
    assert fraction_held(family, max(held(server))) < 0.85
    assert relative_error(server.stock(workflow), server.stock(workflow.but(lora=None))) > 0.01


@full
@pytest.mark.parametrize("other", [CFG, patch(2)], ids=["cfg", "patch"])
def test_composes(server, other):
    assert server.error(workflow_of("sd15-small", lora=0.8), tp(2), other) < TOLERANCE
    assert server.calls() == [(2, 0)] * 4


@full
def test_composes_with_stale_patches(server):
    workflow = Workflow(shape=(1, 4, 17, 3), sampler=(("steps", 4),))
    stale = patch(2, "distrifusion", warmup=0)
    assert (
        relative_error(server.sample(workflow, stale, tp(2)), server.sample(workflow, stale))
        < TOLERANCE
    )


def test_new_strengths_keep_the_model_and_zero_gives_it_back(server):
    workflows = [FLUX.but(lora=strength) for strength in (0.8, -0.4)]
    # These come first, or ComfyUI would drop our loader from its cache.
    expected = list(map(server.stock, workflows))
    base = server.sample(FLUX, tp(3))
    opened = server.log().count("Distri: opened flux-small")
    for workflow, latent in zip(workflows, expected, strict=True):
        assert relative_error(server.sample(workflow, tp(3)), latent) < TOLERANCE
    assert torch.equal(server.sample(FLUX.but(lora=0.0), tp(3)), base)
    assert server.log().count("Distri: opened flux-small") == opened > 0


@pytest.mark.parametrize("kind", ["dora", "loha", "lokr", "glora", "oft", "boft", "diff", "set"])
@pytest.mark.older
def test_every_kind_of_adapter(server, kind):
    """On a fused column, a fused row and a gathered layer."""
    torch.manual_seed(0)
    flux, tensors = random_models.build(BLOCKS.family), {}
    for layer in ("linear1", "linear2", "modulation.lin"):
        name = f"single_blocks.0.{layer}"
        for part, tensor in adapter(kind, *flux.get_submodule(name).weight.shape).items():
            tensors[f"diffusion_model.{name}.{part}"] = tensor
    workflow = BLOCKS.but(model=with_lora(server, kind, tensors))
    assert server.error(workflow, tp(3)) < TOLERANCE
    assert relative_error(server.stock(workflow), server.stock(BLOCKS)) > 0.003


def test_lora_with_diffusers_names_lands_in_its_part_of_a_fused_weight(server):
    torch.manual_seed(0)
    layers = {"single_transformer_blocks.0.attn.to_v": 512, "norm_out.linear": 1024}
    layers |= {"single_transformer_blocks.0.proj_mlp": 2048, "transformer_blocks.1.attn.to_k": 512}
    tensors = {}
    for name, outputs in layers.items():
        tensors[f"transformer.{name}.lora_A.weight"] = torch.randn(4, 512) * 0.1
        tensors[f"transformer.{name}.lora_B.weight"] = torch.randn(outputs, 4) * 0.1
    workflow = FLUX.but(model=with_lora(server, "diffusers names", tensors))
    assert server.error(workflow, tp(3)) < TOLERANCE
    assert relative_error(server.stock(workflow), server.stock(FLUX)) > 0.003


@full
def test_lora_that_widens_the_input(server):
    """As Flux's Canny and Depth LoRAs do."""
    torch.manual_seed(0)
    tensors = {
        "diffusion_model.img_in.lora_up.weight": torch.randn(512, 4) * 0.2,
        "diffusion_model.img_in.lora_down.weight": torch.randn(4, 128) * 0.2,
        "diffusion_model.img_in.reshape_weight": torch.tensor([512, 128]),
    }
    assert server.error(FLUX.but(model=with_lora(server, "wider", tensors)), tp(3)) < TOLERANCE
    assert server.error(FLUX, tp(3)) < TOLERANCE


@full
@pytest.mark.parametrize("node", ["ModelMergeSimple", "ModelMergeAdd"])
def test_merge_with_a_model_that_has_its_own_lora(server, node):
    random_models.write_model(
        server.models / "diffusion_models/other.safetensors", BLOCKS.family, 5
    )

    def merged(graph, model):
        other = graph.add("UNETLoader", unet_name="other.safetensors", weight_dtype="default")
        lora = {"lora_name": server.lora(BLOCKS.family), "strength_model": 0.5}
        other = graph.add("LoraLoaderModelOnly", model=other, **lora)
        if node == "ModelMergeAdd":
            other = graph.add("ModelMergeSubtract", model1=other, model2=model, multiplier=0.3)
            return graph.add(node, model1=model, model2=other)
        return graph.add(node, model1=model, model2=other, ratio=0.7)

    workflow = BLOCKS.but(model=merged)
    assert server.error(workflow, tp(3)) < TOLERANCE
    assert relative_error(server.stock(workflow), server.stock(BLOCKS)) > 0.01


def check_still_quantised(server, degree):
    share = max(held(server))
    if BLOCKS is FLUX:
        weights = sum(weight.numel() for weight in random_models.build(FLUX.family).parameters())
        assert share < 0.9 * 4 * weights / degree  # below an even share in fp32
    else:  # much of the small HunyuanVideo is its text refiner, which stays whole
        server.sample(BLOCKS, tp(degree))
        assert share < 0.6 * max(held(server))


@pytest.mark.parametrize("lora", [pytest.param(None, marks=full), 0.8])
@pytest.mark.parametrize(
    "kind",
    [
        "plain fp8",
        "scaled fp8",
        "mixed fp8",
        pytest.param("scaled e5m2", marks=full),
    ],
)
@pytest.mark.older
def test_fp8_equals_stock_and_stays_fp8(server, kind, lora):
    workflow = (
        BLOCKS.but(weight_dtype="fp8_e4m3fn") if kind == "plain fp8" else quantised(server, kind)
    )
    assert server.error(workflow.but(lora=lora), tp(3)) < TOLERANCE
    check_still_quantised(server, 3)


@pytest.mark.parametrize("lora", [pytest.param(None, marks=full), 0.8])
@pytest.mark.parametrize(("kind", "degree"), [("int8", 3), pytest.param("convrot", 2, marks=full)])
def test_int8_strays_no_further_than_stocks_and_stays_int8(server, kind, degree, lora):
    """These kernels round the activations too, and each rank scales its own part of them."""
    # int8 products are very slow on a CPU, and long prompts would be most of their work.
    plain = BLOCKS.but(lora=lora, positive_tokens=5, negative_tokens=5)
    workflow, exact = quantised(server, kind, plain), server.stock(plain)
    stock, ours = server.stock(workflow), server.sample(workflow, tp(degree))
    assert (ours - exact).norm() < 1.1 * (stock - exact).norm() < 0.1 * exact.norm()
    check_still_quantised(server, degree)


@pytest.mark.parametrize(
    ("kind", "degree", "lora"),
    [
        ("smoothed nvfp4", 3, 0.8),
        pytest.param("nvfp4", 2, None, marks=full),
        pytest.param("mxfp8", 2, None, marks=full),
        pytest.param("mxfp8", 3, 0.8, marks=full),
    ],
)
def test_block_scaled_equals_stock_and_stays_quantised(server, kind, degree, lora):
    assert server.error(quantised(server, kind).but(lora=lora), tp(degree)) < TOLERANCE
    check_still_quantised(server, degree)


@pytest.mark.parametrize("kind", ["scaled e5m2", "mixed fp8", "int8"])
def test_quantised_files_are_mapped_and_not_copied(server, kind):
    if kind == "mixed fp8" and not comfyui_has("comfy/ops.py", "comfy_quant"):
        pytest.skip("this ComfyUI converts the plain layers as it loads them")
    random_models.import_comfy()
    from parallel_core.comfyui.loader import load

    path = server.models / quantised(server, kind).file
    loaded = load(Source("diffusion_models", str(path)))
    # An older ComfyUI makes up a scale of 1 for each layer that has none.
    made_up = [name for name in loaded.dtypes if ".scale_" in name and name not in load_file(path)]
    assert loaded.copied_bytes == 4 * len(made_up)


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize(
    "options", [{}, {"per_channel": True}, {"per_channel": True, "convrot": True}]
)
def test_a_cut_of_int8_weights_is_exact(options, dim):
    weight = packed(torch.randn(1024, 1024), "TensorWiseINT8Layout", **options)
    cut = ShardSpec.of_segments(dim, [512, 512], range(1, 2), units=2)
    shard = format_of(weight).take(weight, cut)
    torch.testing.assert_close(shard.dequantize(), cut.take(weight.dequantize()))


def test_a_format_that_cannot_be_split_is_refused_by_name(server):
    server.sample(BLOCKS, tp(3))
    pids = server.state()["pids"]
    with pytest.raises(
        PromptFailed, match=r"cannot split double_blocks.0.img.*stored as ConvRotW4A4"
    ):
        server.sample(quantised(server, "w4a4"), tp(3))
    assert server.error(BLOCKS, tp(3)) < TOLERANCE
    assert server.state()["pids"] == pids


ORIGINAL_NAMES = [
    (r"_attn\.norm\.(q|k)\w+\.", r"_attn_\1_norm."),
    (r"\.norm\.(q|k)\w+\.", r".\1_norm."),
    (r"_norm\.scale", "_norm.weight"),
    (r"(img|txt)_attn\.", r"\1_attn_"),
    (r"\.lin\.", ".linear."),
    (r"mlp\.0\.", "mlp.fc1."),
    (r"mlp\.2\.", "mlp.fc2."),
    (r"(time_in|guidance_in|t_embedder)\.in_layer", r"\1.mlp.0"),
    (r"(time_in|guidance_in|t_embedder)\.out_layer", r"\1.mlp.2"),
    (r"c_embedder\.in_layer", "c_embedder.linear_1"),
    (r"c_embedder\.out_layer", "c_embedder.linear_2"),
]


class Code:
    def __reduce__(self):
        return print, ("this file ran code",)


@full
def test_hunyuans_original_file(server):
    weights = load_file(server.models / server.file("hunyuan-small"))
    for pattern, original in ORIGINAL_NAMES:
        weights = {re.sub(pattern, original, key): value for key, value in weights.items()}
    name = "diffusion_models/mp_rank_00_model_states.pt"
    torch.save({"module": weights, "global_steps": 3}, server.models / name)
    workflow = workflow_of("hunyuan-small")
    assert (
        relative_error(server.sample(workflow.but(file=name), tp(3)), server.stock(workflow))
        < TOLERANCE
    )

    torch.save({"module": weights, "extra": Code()}, server.models / "diffusion_models/code.pt")
    with pytest.raises(PromptFailed, match=r"code\.pt holds more than weights"):
        server.sample(workflow.but(file="diffusion_models/code.pt"), tp(3))
    assert "this file ran code" not in server.log()

    unscaled = {key: weight.to(torch.float8_e4m3fn) for key, weight in weights.items()}
    torch.save({"module": unscaled}, server.models / "diffusion_models/states_fp8.pt")
    with pytest.raises(PromptFailed, match="its scales in another file"):
        server.sample(workflow.but(file="diffusion_models/states_fp8.pt"), tp(3))
