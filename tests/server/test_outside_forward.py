"""Latents of video and audio, and the work that ComfyUI asks of a denoiser outside its forward."""

import pytest

import random_models
from support import conditioning
from support.audio_video import AV_WORKFLOWS
from support.features import with_node
from support.tolerance import TOLERANCE, relative_error
from support.workflows import CFG, STOCK, auto, offload, tp, workflow_of

full = pytest.mark.full
MINIMAX, LTX = AV_WORKFLOWS["minimax, keyframes"], AV_WORKFLOWS["ltx 2.3, image"]
WORKFLOWS = {"minimax": MINIMAX, "ltx": LTX, "anima": conditioning.WORKFLOWS["anima"]}
# These layers run in `extra_conds`, and never in the forward.
REFINERS = (
    "llm_adapter.",
    "token_refiner.",
    "condition_proj.",
    "video_embeddings_",
    "audio_embeddings_",
)


def cases(names, in_ci):
    return [pytest.param(name, marks=[] if name in in_ci else [full]) for name in names]


def refiner_lora(server, family):
    """Return the name of a LoRA that changes nothing but the family's text refiners."""
    path = server.models / "loras" / f"{family}-refiner.safetensors"
    if not path.exists():
        weights = random_models.build(family).named_parameters()
        layers = [(n, w) for n, w in weights if n.startswith(REFINERS) and n.endswith(".weight")]
        random_models.write_lora(path, [(name, w) for name, w in layers if w.ndim == 2])
    return path.name


def with_refiner_lora(server, workflow):
    server.file(workflow.family)  # It skips the test on a ComfyUI without this family.
    name = refiner_lora(server, workflow.family)
    changed = workflow.but(model=with_node("LoraLoaderModelOnly", lora_name=name, strength_model=2))
    assert relative_error(server.stock(changed), server.stock(workflow)) > 10 * TOLERANCE
    return changed


@pytest.mark.parametrize("name", cases(AV_WORKFLOWS, ["minimax, references", "ltx 2.3, guide"]))
def test_cfg_parallel_equals_stock(server, name):
    workflow = AV_WORKFLOWS[name].but(sampler=())
    assert server.error(workflow, STOCK, CFG) < TOLERANCE
    assert [report["exact"] for report in server.last_reports()] == [2, 2]
    assert server.status()["run"]["exact"]


@pytest.mark.parametrize("split", cases(["one worker", "tp", "offload"], ["tp"]))
@pytest.mark.parametrize("name", cases(WORKFLOWS, ["minimax", "ltx"]))
def test_a_refiner_has_its_lora(server, name, split):
    nodes = {"one worker": [], "tp": [tp(2)], "offload": [offload(0)]}[split]
    assert server.error(with_refiner_lora(server, WORKFLOWS[name]), *nodes) < TOLERANCE


@pytest.mark.parametrize("name", cases(WORKFLOWS, ["minimax"]))
def test_under_auto_a_refiner_runs_before_the_model_is_placed(server, name):
    workflow = with_refiner_lora(server, WORKFLOWS[name])
    assert server.error(workflow, auto()) < TOLERANCE
    # The second run finds the weights in place, and the third has to do without that LoRA.
    assert server.error(workflow, auto()) < TOLERANCE
    log = server.log()
    assert log.count("Distri: opened") == 1
    assert log.index("Auto chose") < log.index("Distri: opened")
    assert server.error(WORKFLOWS[name], auto()) < TOLERANCE


@full
def test_a_hook_lora_leaves_the_refiner_alone_as_in_stock(server):
    def hooked(graph, prompt):
        lora = {"lora_name": server.lora("minimax-small"), "strength_model": 0.7}
        hooks = graph.add("CreateHookLoraModelOnly", **lora)
        area = {"strength": 1.0, "set_cond_area": "default"}
        return graph.add("ConditioningSetProperties", cond_NEW=prompt, hooks=hooks, **area)

    plain = AV_WORKFLOWS["minimax"].but(sampler=())
    workflow = plain.but(positive=hooked)
    assert relative_error(server.stock(workflow), server.stock(plain)) > 10 * TOLERANCE
    for _ in range(2):  # The second run begins with the hook's weights in the workers.
        assert server.error(workflow, CFG) < TOLERANCE


def test_a_node_may_call_a_child_of_the_denoiser_or_a_layer_of_a_block(server):
    def calling(layer):
        def custom(graph, inputs):
            return graph.add("CallLayer", model=inputs["model"], layer=layer, width=512)

        return workflow_of("wan-small", lora=0.8, custom=custom)

    assert server.error(calling("time_projection")) < TOLERANCE
    assert server.error(calling("blocks.0.ffn"), tp(2)) < TOLERANCE
