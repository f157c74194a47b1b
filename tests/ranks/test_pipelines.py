"""`parallelize` inside diffusers' unchanged pipelines, on real ranks."""

from dataclasses import dataclass

import diffusers
import pytest
import torch
import torch.distributed as dist

from parallel_core import Plan, parallelize
from parallel_core.cli.options import parse_plan
from parallel_core.library.forward import SplitForward
from support.pipelines import NAMES, TRANSFORMERS, UNETS, build, call, denoiser, lora
from support.tolerance import TOLERANCE, relative_error

full = pytest.mark.full
SYNC = "patch_mode=sync"


def split(name, plan, **options):
    pipe = build(name)
    parallelize(denoiser(pipe), parse_plan(plan), **options)
    return pipe


def assert_same(pipe, whole, **options):
    expected = call(whole, **options)
    assert relative_error(call(pipe, **options), expected) < TOLERANCE, options
    return expected


def as_img2img(pipe):
    kind = getattr(diffusers, type(pipe).__name__.replace("Pipeline", "Img2ImgPipeline"), None)
    if kind:
        other = kind(**pipe.components)
        other.set_progress_bar_config(disable=True)
        return other


def count_calls(pipe):
    """A list that grows whenever this rank runs the model's first layer."""
    calls, model = [], denoiser(pipe)
    first = next(getattr(model, n) for n in ("x_embedder", "pos_embed") if hasattr(model, n))
    first.register_forward_hook(lambda *_: calls.append(1))
    return calls


def run_on(ranks, plan, check, name, *more):
    ranks(parse_plan(plan).world_size, check, name, plan, *more)


def check_once(name, plan):
    assert_same(split(name, plan, resident_percent=50), build(name))


@pytest.mark.parametrize(
    ("name", "plan"),
    list(
        zip(
            NAMES,
            [f"patch=2,{SYNC}", "tp=2", "ring=2", "cfg=2", "ulysses=2", "tp=2", "ulysses=2"],
            strict=True,
        )
    ),
)
def test_each_pipeline_split_and_offloaded(ranks, name, plan):
    run_on(ranks, plan, check_once, name)


def check_strategies(name, size):
    ways = ["patch", "tp"] + ["ulysses", "ring"] * (name in TRANSFORMERS) + ["cfg"] * (size == 2)
    runs = [{}, {"prompt": "two dogs", "size": (16, 4), "steps": 2, "seed": 1}, {"steps": 1}]
    if name == "pixart":  # after one step it wants a scheduler that predicts the picture
        runs[-1]["steps"] = 2
    whole = build(name)
    expected = [call(whole, **run) for run in runs]
    redrawn = as_img2img(whole) and call(as_img2img(whole), steps=4, strength=0.5)
    for index, way in enumerate(ways):
        pipe = split(name, f"{way}={size},{SYNC}", resident_percent=(100, 0)[(index + size) % 2])
        for run, latent in zip(runs, expected, strict=True):
            assert relative_error(call(pipe, **run), latent) < TOLERANCE, (way, run)
        if other := as_img2img(pipe):
            assert relative_error(call(other, steps=4, strength=0.5), redrawn) < TOLERANCE, way


@full
@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("name", NAMES)
def test_every_strategy_over_several_calls(ranks, name, size):
    ranks(size, check_strategies, name, size)


def check_caches(name, plans):
    caches = ["teacache,cache_threshold=10", "first_block,cache_threshold=10", "taylorseer"]
    caches.append("taylorseer,cache_per_block=true")
    exact = call(build(name), steps=6)
    for index, (cache, plan) in enumerate(zip(caches, plans, strict=True)):
        expected = call(split(name, f"cache={cache}"), steps=6)
        assert relative_error(expected, exact) > 2 * TOLERANCE, cache
        pipe = split(name, f"{plan},cache={cache}", resident_percent=(0, 100, 50, 0)[index])
        call(pipe, steps=2, prompt="two dogs")
        assert relative_error(call(pipe, steps=6), expected) < TOLERANCE, (plan, cache)


@full
@pytest.mark.parametrize("name", TRANSFORMERS)
@pytest.mark.parametrize(
    "plans", ["cfg=2 ulysses=2 cfg=2 tp=2", f"ring=3 tp=3 patch=3,{SYNC} ulysses=3"]
)
def test_a_cache_does_what_it_does_on_one_rank(ranks, name, plans):
    ranks(parse_plan(plans.split()[0]).world_size, check_caches, name, plans.split())


def check_loras(name, plan, resident_percent):
    whole, pipe = build(name), build(name)
    weights = {"a": lora(whole, 1), "b": lora(whole, 2)}
    seen = [call(whole, steps=2)]

    def on_both(method, *args, **kwargs):
        for each in (whole, pipe):
            copies = [dict(a) if isinstance(a, dict) else a for a in args]
            getattr(each, method)(*copies, **kwargs)

    def changed(**options):
        seen.append(assert_same(pipe, whole, steps=2, **options))
        assert relative_error(seen[-1], seen[-2]) > 10 * TOLERANCE

    on_both("load_lora_weights", weights["a"], adapter_name="a")
    if cut := "tp" in plan:
        on_both("load_lora_weights", weights["b"], adapter_name="b")
    parallelize(denoiser(pipe), parse_plan(plan), resident_percent=resident_percent)
    changed()
    if not cut:
        on_both("load_lora_weights", weights["b"], adapter_name="b")
    on_both("set_adapters", ["a", "b"], [0.5, 0.8])
    changed()
    changed(scale=0.3)
    on_both("fuse_lora", adapter_names=["b"])
    changed()
    on_both("unfuse_lora")
    on_both("unload_lora_weights")
    changed()
    assert relative_error(seen[-1], seen[0]) < TOLERANCE
    if cut:
        # Flux's loader compares the shapes itself, before it turns to the model.
        words = "size mismatch" if name == "flux" else "add LoRAs or fuse before parallelize"
        with pytest.raises((ValueError, RuntimeError), match=words):
            pipe.load_lora_weights(weights["a"])
        assert_same(pipe, whole, steps=2)


@full
@pytest.mark.parametrize(
    ("name", "plan", "resident_percent"),
    [
        *(("sd", f"patch=3,{SYNC}", 0), ("sd", "tp=2", 100)),
        *(("sdxl", "cfg=2", 50), ("sdxl", "tp=3", 0)),
        *(("flux", "ulysses=3", 50), ("flux", "tp=2", 0), ("flux", "cfg=2", 100)),
        *(("flux", "ring=2,micro_batches=2", 0), ("flux", "tp=2,micro_batches=2", 100)),
        *(("hunyuan", "ring=2", 0), ("hunyuan i2v", "tp=3", 100), ("hunyuan i2v", "cfg=2", 50)),
    ],
)
def test_loras_are_loaded_weighted_fused_and_unloaded(ranks, name, plan, resident_percent):
    run_on(ranks, plan, check_loras, name, resident_percent)


def check_unseeded(name, plan):
    torch.manual_seed(dist.get_rank())
    pipe = split(name, plan)
    results = [call(pipe, seed=None) for _ in range(2)]
    torch.manual_seed(0)
    whole = build(name)
    assert all(relative_error(result, call(whole, seed=None)) < TOLERANCE for result in results)


@pytest.mark.parametrize(
    ("name", "plan"), [("sdxl", "cfg=2"), pytest.param("flux", "tp=3", marks=full)]
)
def test_without_a_seed_all_ranks_end_with_the_first_ones_picture(ranks, name, plan):
    run_on(ranks, plan, check_unseeded, name)


def check_second_calls(name, plan):
    whole, pipe = build(name), split(name, plan)
    calls = count_calls(pipe)
    assert_same(pipe, whole, steps=5)
    assert len(calls) == 2 + 4  # and not 10

    model, whole = denoiser(pipe), denoiser(whole)
    seen = []
    model.register_forward_pre_hook(lambda _, args, kwargs: seen.append(kwargs), with_kwargs=True)
    call(pipe, steps=4)
    inputs = list(seen)

    def same(named):
        assert relative_error(model(**named)[0], whole(**named)[0].detach()) < TOLERANCE

    for named in inputs[:3]:
        same(named)
    inputs[3]["encoder_hidden_states"].mul_(2)  # the guess is for the prompt as it was
    for named in inputs[3:7]:
        same(named)
    for each in (model, whole):  # and now for the model as it was
        each.proj_out.register_forward_hook(lambda _, args, output: 2 * output)
    same(inputs[7])


@pytest.mark.parametrize("name", ["flux", pytest.param("hunyuan", marks=full)])
def test_the_other_half_computes_a_steps_second_call_and_a_wrong_guess_is_dropped(ranks, name):
    run_on(ranks, "cfg=2", check_second_calls, name)


@dataclass
class Boxed:
    value: torch.Tensor


class Boxing(torch.nn.Module):
    def forward(self, x, timestep, prompt):
        return Boxed(x + prompt)


def check_calls_that_cannot_run_ahead(name, plan):
    model = parallelize(Boxing(), parse_plan(plan))
    for step in range(4):
        for prompt in (1, 10):
            x = torch.full((1, 2), step)
            assert model(x, 9 - step, torch.tensor([prompt])).value.tolist() == [
                [step + prompt] * 2
            ]

    whole, pipe = build(name), split(name, plan)
    for each in (whole, pipe):
        denoiser(each).enable_cache(diffusers.FirstBlockCacheConfig(threshold=100))
    assert_same(pipe, whole, steps=4)


def test_a_second_call_is_not_guessed_for_an_object_or_beside_diffusers_caches(ranks):
    run_on(ranks, "cfg=2", check_calls_that_cannot_run_ahead, "flux")


def check_text_encoder_lora(name, plan):
    pipe = split(name, plan)
    before, layer = call(pipe), "encoder.layers.0.self_attn.v_proj"
    path = next(n for n, _ in pipe.text_encoder.named_modules() if n.endswith(layer))
    width = pipe.text_encoder.get_submodule(path).in_features
    torch.manual_seed(0)
    halves = {"lora_A": torch.randn(2, width), "lora_B": torch.randn(width, 2)}
    pipe.load_lora_weights({f"text_encoder.{path}.{k}.weight": w for k, w in halves.items()})
    assert list(pipe.get_list_adapters()) == ["text_encoder"]
    assert call(pipe).shape == before.shape


@full
def test_a_lora_for_the_text_encoder_alone_may_follow_tensor_parallel(ranks):
    run_on(ranks, "tp=2", check_text_encoder_lora, "sd")


def check_lower_start(name, plan):
    """The second run starts below the timestep at which the first one ends."""
    pipe, fresh = (as_img2img(split(name, plan)) for _ in range(2))
    call(pipe, steps=3, strength=1.0, **({"timesteps": [900, 800, 700]} if name in UNETS else {}))
    options = {"steps": 12, "strength": 0.34}
    result = call(pipe, **options)
    assert torch.equal(result, call(fresh, **options))
    assert relative_error(result, call(as_img2img(build(name)), **options)) > 1e-6  # it was stale


@full
@pytest.mark.parametrize("name", ["sdxl", "flux"])
def test_a_run_is_never_taken_for_the_rest_of_the_last(ranks, name):
    run_on(ranks, "patch=2,warmup_steps=1", check_lower_start, name)


def check_their_offloads(name, plan):
    whole = build(name)
    changes_layers = "tp" in plan or name in UNETS

    def group(level):
        options = {"offload_type": level, "num_blocks_per_group": 1}
        return lambda pipe: denoiser(pipe).enable_group_offload(torch.device("cpu"), **options)

    def by_model(pipe):
        pipe.enable_model_cpu_offload(device="cpu")

    for enable in (by_model, group("block_level"), group("leaf_level")):
        after, before = split(name, plan), build(name)
        enable(after)
        enable(before)
        if changes_layers and enable is not by_model:
            with pytest.raises(ValueError, match="Enable that after parallelize"):
                parallelize(denoiser(before), parse_plan(plan))
            pipes = [after]
        else:
            parallelize(denoiser(before), parse_plan(plan))
            pipes = [after, before]
        for pipe in pipes:
            for _ in range(2):  # a rank's own seed shows whether it still takes rank 0's inputs
                result = call(pipe, steps=2, seed=dist.get_rank())
                expected = call(whole, steps=2, seed=dist.get_rank())
                assert (relative_error(result, expected) < TOLERANCE) == (dist.get_rank() == 0)
            if enable is not by_model and "tp" not in plan:
                pipe.load_lora_weights(lora(whole, 1))
                with pytest.raises(ValueError, match="in this order: LoRAs, parallelize, offload"):
                    call(pipe)


@full
@pytest.mark.parametrize(
    ("name", "plan"), [("sd", f"patch=2,{SYNC}"), ("flux", "ulysses=2"), ("flux", "tp=2")]
)
def test_beside_diffusers_own_offloads(ranks, name, plan):
    run_on(ranks, plan, check_their_offloads, name)


def test_streamed_blocks_stay_in_ram_wherever_the_pipeline_goes():
    pipe = split("flux", "tp=1", resident_percent=0)
    model = denoiser(pipe)
    pipe.to("meta", torch.float64)  # in the place of a GPU
    assert pipe.device.type == model.device.type == "meta"
    for name, weight in model.named_parameters():
        assert (weight.is_cpu, weight.dtype) == ("transformer_blocks" in name, torch.float64), name
    parallelize(model, Plan())
    assert all(weight.is_meta for weight in model.parameters())


def test_offload_copies_its_share_and_follows_writes_and_refuses_by_name():
    whole, pipe = build("flux"), split("flux", "tp=1", resident_percent=75)
    assert_same(pipe, whole)
    assert SplitForward.of(denoiser(pipe))._offload.streamer.copied_bytes > 0
    for each in (whole, pipe):
        for weight in denoiser(each).parameters():
            weight.data.mul_(1.5)
    assert_same(pipe, whole)

    with pytest.raises(ValueError, match="resident_percent is 101"):
        parallelize(denoiser(whole), Plan(), resident_percent=101)
    with pytest.raises(ValueError, match="no layers with Block"):
        parallelize(torch.nn.Linear(2, 2), Plan(), resident_percent=0)
    denoiser(pipe).enable_group_offload(torch.device("cpu"), num_blocks_per_group=1)
    with pytest.raises(ValueError, match="group offloading does so already"):
        call(pipe)
