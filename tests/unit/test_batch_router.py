"""How the host cuts and pairs a step's calls, with a function in place of the workers."""

import weakref
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import random_models
from workload import pack_module

X, SIGMA = torch.zeros(1, 4, 2, 2), torch.ones(1)


def core(name):
    return pack_module(f"parallel_core.{name}")


def call_of(values, cfg=2, model_patches=(), batch=1, **options):
    """A call with one sample for each of `values`."""
    job = SimpleNamespace(plan=core("plan").Plan(cfg=cfg, batch=batch), lora_patches_id="none")
    inputs = {"x": torch.tensor(values), "transformer_options": options}
    step_info = core("layers.branch_state").StepInfo(0, 0, 1.0, None)
    return core("runtime.job").Call(job, inputs, step_info, model_patches=model_patches)


def prompt(text_width):
    """ComfyUI batches two prompts only if their texts are equally wide."""
    from comfy.conds import CONDRegular

    return [{"model_conds": {"text": CONDRegular(torch.zeros(1, text_width))}, "uuid": None}]


class Workers:
    """As a session, it negates each sample, and records what each replica got in each round."""

    def __init__(self):
        self.rounds, self.calls = [], []
        self.rejection = lambda call: None

    def call(self, calls):
        self.rounds.append({rank: call.inputs["x"].tolist() for rank, call in calls.items()})
        self.calls += calls.values()
        return {rank: self.rejection(call) or -call.inputs["x"] for rank, call in calls.items()}


@pytest.fixture
def workers():
    random_models.import_comfy()
    return Workers()


def router(workers, has_policy=True):
    send_calls = pack_module("nodes.remote_model.sending").send_calls
    return pack_module("nodes.remote_model.batch_router").BatchRouter(
        lambda calls: send_calls(workers, calls), has_policy
    )


def evaluate(cfg_parallel, conds, calls_by_prompt):
    """Play ComfyUI, which makes the listed calls for each prompt and adds their outputs up."""

    def evaluate_prompts(chosen):
        return [
            sum(cfg_parallel.call(call_of([value]), 1).item() for value in values) if row else None
            for row, values in zip(chosen, calls_by_prompt, strict=True)
        ]

    return cfg_parallel.evaluate(evaluate_prompts, conds, X, SIGMA)


@pytest.mark.parametrize(
    ("values", "chunks", "cfg", "sent"),
    [
        ([1, 2], 2, 2, {0: [1], 1: [2]}),
        ([1, 2, 3, 4], 2, 2, {0: [1, 2], 1: [3, 4]}),
        ([1, 2, 3], 3, 2, {0: [1, 2], 1: [3]}),
        ([1, 2], 1, 2, {0: [1, 2]}),
        ([1, 2, 3], 2, 2, {0: [1, 2, 3]}),
        ([1, 2], 2, 1, {0: [1, 2]}),
    ],
)
def test_a_batch_is_cut_only_between_conditionings(workers, values, chunks, cfg, sent):
    output = router(workers).call(call_of(values, cfg), chunks)
    assert workers.rounds == [sent]
    assert output.tolist() == [-value for value in values]


def test_each_part_gets_its_own_prompts_and_all_the_sigmas(workers):
    call = call_of([1, 2], cond_or_uncond=[1, 0], sigmas=torch.tensor([7, 8]))
    router(workers).call(call, 2)
    options = [part.inputs["transformer_options"] for part in workers.calls]
    assert [own["cond_or_uncond"] for own in options] == [[1], [0]]
    assert [own["sigmas"].tolist() for own in options] == [[7, 8]] * 2
    assert call.inputs["transformer_options"]["cond_or_uncond"] == [1, 0]


@pytest.mark.parametrize(
    ("calls_by_prompt", "rounds"),
    [
        ([[1], [2]], [{0: [1], 1: [2]}]),
        ([[1, 3], [2, 4]], [{0: [1], 1: [2]}, {1: [4]}, {0: [3]}]),
        ([[], [2]], [{1: [2]}]),
        ([[1], []], [{0: [1]}]),
    ],
    ids=["a pair", "two areas each", "first skipped", "second skipped"],
)
def test_unbatched_prompts_are_paired_and_keep_to_their_groups(workers, calls_by_prompt, rounds):
    outputs = evaluate(router(workers), [prompt(3), prompt(5)], calls_by_prompt)
    assert workers.rounds == rounds
    assert outputs == [-sum(values) for values in calls_by_prompt]


def test_prompts_that_comfyui_can_batch_are_evaluated_together(workers):
    seen = []

    def evaluate_prompts(chosen):
        seen.append([row is not None for row in chosen])
        return [None] * len(chosen)

    router(workers).evaluate(evaluate_prompts, [prompt(3), prompt(3)], X, SIGMA)
    router(workers).evaluate(evaluate_prompts, [prompt(3), prompt(5), prompt(3)], X, SIGMA)
    assert seen == [[True, True], [True, False, True], [False, True, False]]


def test_a_step_that_fails_leaves_no_call_held(workers):
    cfg_parallel = router(workers)

    def evaluate_prompts(chosen):
        if chosen[1]:
            raise KeyError("the second prompt")
        cfg_parallel.call(call_of([1]), 1)

    with pytest.raises(KeyError):
        cfg_parallel.evaluate(evaluate_prompts, [prompt(3), prompt(5)], X, SIGMA)
    cfg_parallel.call(call_of([9]), 1)
    assert workers.rounds == [{0: [9]}]


def some_patch():
    """Only its name is used."""


def test_a_patch_that_mixes_samples_gets_the_whole_batch_from_then_on(workers, caplog):
    rejected = core("layers.model_patches").PatchRejected
    workers.rejection = lambda call: call.batch_slice and rejected(rejected.MIXES_SAMPLES)
    cfg_parallel, call = router(workers), call_of([1, 2], model_patches=[some_patch])
    assert [cfg_parallel.call(call, 2).tolist() for _ in range(2)] == [[-1, -2]] * 2
    assert workers.rounds == [{0: [1], 1: [2]}, {0: [1, 2]}, {0: [1, 2]}]
    assert "some_patch may mix the prompts" in caplog.text


def test_a_patched_batch_is_never_cut_without_a_policy(workers):
    router(workers, has_policy=False).call(call_of([1, 2], model_patches=[some_patch]), 2)
    assert workers.rounds == [{0: [1, 2]}]


def test_only_the_part_whose_patch_resizes_is_sent_again_unsplit(workers):
    rejected = core("layers.model_patches").PatchRejected
    workers.rejection = lambda call: (
        call.inputs["x"].item() == 1 and not call.unsplit and rejected(rejected.CHANGES_SIZE)
    )
    output = router(workers).call(call_of([1, 2], model_patches=[some_patch]), 2)
    assert workers.rounds == [{0: [1], 1: [2]}, {0: [1]}]
    assert output.tolist() == [-1, -2]


@pytest.mark.parametrize(
    ("values", "chunks", "cfg", "batch", "sent"),
    [
        ([1, 2, 3, 4, 5], 1, 1, 3, {0: [1, 2], 1: [3, 4], 2: [5]}),
        ([1, 2, 3, 4, 5, 6], 2, 1, 2, {0: [1, 2, 4, 5], 1: [3, 6]}),
        ([1, 2, 3, 4, 5, 6], 2, 2, 2, {0: [1, 2], 1: [4, 5], 2: [3], 3: [6]}),
        ([1, 2, 3, 4, 5, 6], 3, 2, 2, {0: [1, 3], 1: [5], 2: [2, 4], 3: [6]}),
        ([1, 2], 1, 2, 2, {0: [1], 2: [2]}),
        ([1, 2], 1, 1, 3, {0: [1], 1: [2]}),
        ([1, 2], 2, 1, 2, {0: [1, 2]}),
    ],
)
def test_a_replica_gets_whole_pictures(workers, values, chunks, cfg, batch, sent):
    output = router(workers).call(call_of(values, cfg, batch=batch), chunks)
    assert workers.rounds == [sent]
    assert output.tolist() == [-value for value in values]


def test_a_residual_that_repeats_is_cut_once_and_a_table_not_at_all(workers):
    call, residual = call_of([1, 2, 3, 4], cfg=1, batch=2), torch.arange(4)
    call.inputs.update(control={"input": [residual, residual]}, table=torch.arange(3))
    router(workers).call(call, 2)
    first, second = workers.calls[1].inputs["control"]["input"]
    assert first is second and first.tolist() == [1, 3]
    assert workers.calls[1].inputs["table"].tolist() == [0, 1, 2]


def test_unchanged_conditioning_is_cut_once_and_nothing_outlives_its_snapshot(workers):
    batch_router, hint = router(workers), torch.arange(6)
    for _ in range(2):
        call = replace(call_of([1, 2, 3, 4, 5, 6], cfg=1, batch=2), is_snapshot=True)
        call.inputs["hint"] = hint
        batch_router.call(call, 2)
    hints = [part.inputs["hint"] for part in workers.calls]
    assert hints[0] is hints[2] and hints[1] is hints[3]
    assert [own.tolist() for own in hints[:2]] == [[0, 1, 3, 4], [2, 5]]
    latents = [weakref.ref(part.inputs["x"]) for part in workers.calls[:2]]
    workers.calls.clear()
    assert [latent() for latent in latents] == [None, None]


def evaluate_pair(batch_router, first, second):
    """Play ComfyUI with two prompts that it cannot batch, which make one call each."""

    def evaluate_prompts(chosen):
        calls = zip(chosen, (first, second), strict=True)
        return [batch_router.call(call, 1).tolist() if row else None for row, call in calls]

    return batch_router.evaluate(evaluate_prompts, [prompt(3), prompt(5)], X, SIGMA)


def test_only_the_call_of_a_pair_whose_patch_mixes_pictures_is_sent_again(workers):
    rejected = core("layers.model_patches").PatchRejected
    workers.rejection = lambda call: call.batch_slice and rejected(rejected.MIXES_SAMPLES)
    first = call_of([1, 2], batch=2, model_patches=[some_patch])
    outputs = evaluate_pair(router(workers), first, call_of([3, 4], batch=2))
    assert workers.rounds == [{0: [1], 2: [2], 1: [3], 3: [4]}, {0: [1, 2]}]
    assert outputs == [[-1, -2], [-3, -4]]


def test_calls_with_other_hook_loras_take_turns_but_their_parts_do_not(workers):
    hooked = call_of([3, 4], batch=2)
    hooked.job.lora_patches_id = "a hook"
    evaluate_pair(router(workers), call_of([1, 2], batch=2), hooked)
    assert workers.rounds == [{0: [1], 2: [2]}, {1: [3], 3: [4]}]


@pytest.mark.parametrize(
    ("mixed", "sent"),
    [("prompts", {0: [1, 3], 2: [2, 4]}), ("pictures", {0: [1, 2], 1: [3, 4]})],
)
def test_a_patch_that_mixes_along_one_axis_leaves_the_other_cut(workers, caplog, mixed, sent):
    rejected = core("layers.model_patches").PatchRejected
    workers.rejection = lambda call: (
        len(call.batch_slice["samples"][mixed]) < 2 and rejected(rejected.MIXES_SAMPLES)
    )
    batch_router = router(workers)
    call = call_of([1, 2, 3, 4], batch=2, model_patches=[some_patch])
    assert batch_router.call(call, 2).tolist() == [-1, -2, -3, -4]
    workers.rounds.clear()
    batch_router.call(call, 2)
    assert workers.rounds == [sent]
    assert len(set(caplog.messages)) == 1 and f"may mix the {mixed}" in caplog.text
