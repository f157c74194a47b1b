"""Which of a denoiser's methods leave the host, and how MiniMax H3's payload travels."""

from unittest import mock

import pytest
import torch
from torch import nn

import random_models
from families import FAMILIES
from parallel_core import nested
from parallel_core.comfyui import input_objects, on_demand, outside_forward
from parallel_core.comfyui.source import Source
from parallel_core.runtime.network import wire
from workload import pack_module

FAMILY = FAMILIES["minimax-small"]


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(3))
        self.blocks = nn.ModuleList([nn.Linear(3, 3)])

    def without_weights(self, x):
        return 2 * x.to(self.gain.dtype)

    def with_a_bare_parameter(self, x):
        try:
            return x.add_(1) * self.gain
        except Exception:
            return None

    def with_a_block(self, x, more=None):
        return self.blocks[0](x)

    def remembering(self, x):
        self.last = self.blocks[0](x)

    def init_kv_caches(self):
        return []


def redirected():
    random_models.import_comfy()
    denoiser, workers = Denoiser(), mock.Mock(return_value=torch.zeros(3))
    pack_module("nodes.remote_model.outside_forward").redirect_methods(denoiser, workers)
    return denoiser, workers


def test_only_a_method_that_computes_with_weights_goes_to_the_workers():
    denoiser, workers = redirected()
    assert denoiser.without_weights(torch.ones(3)).tolist() == [2, 2, 2]
    workers.assert_not_called()
    for name in ("with_a_bare_parameter", "with_a_block"):
        assert getattr(denoiser, name)(torch.ones(3)).tolist() == [0, 0, 0]
        (call,) = workers.call_args.args
        assert (call["path"], call["args"][0].tolist()) == (name, [1, 1, 1])


def test_what_the_workers_cannot_do_is_refused_by_name():
    denoiser, _ = redirected()
    with pytest.raises(ValueError, match=r"Denoiser\.init_kv_caches .* makes state"):
        denoiser.init_kv_caches()
    with pytest.raises(ValueError, match=r"Denoiser\.with_a_block .* takes a function"):
        denoiser.with_a_block(torch.ones(3), more=lambda: None)
    for name in ("remembering", "with_a_bare_parameter"):
        with pytest.raises(ValueError, match=rf"Denoiser\.{name} .* keeps state"):
            outside_forward.run_method(Denoiser(), name, [torch.ones(3)], {})


@pytest.fixture(scope="module")
def minimax(tmp_path_factory):
    if not FAMILY.is_in_comfyui():
        pytest.skip("this ComfyUI has no MiniMax H3")
    path = tmp_path_factory.mktemp("models") / "diffusion_models" / "minimax.safetensors"
    random_models.write_model(path, "minimax-small")
    from parallel_core.comfyui.worker_model import WorkerModel

    return lambda: WorkerModel(
        Source("diffusion_models", str(path)), torch.device("cpu"), lambda _: {}
    )


@torch.inference_mode()
def test_an_unplaced_model_loads_only_its_refiner_and_keeps_none_of_it(minimax, monkeypatch):
    monkeypatch.setattr(on_demand, "ON_DEMAND_BYTES", 1 << 20)
    model, placed, call = (
        minimax(),
        minimax(),
        ("preprocess_text_embeds", [torch.randn(1, 5, 96)], {}),
    )
    placed.place()

    def loaded_bytes():
        return sum(
            w.shard_bytes for w in model.weights if w.current.data_ptr() != w.mapped.data_ptr()
        )

    weights = on_demand.OnDemandWeights(model, {})
    with weights.serving():
        assert torch.equal(model.call_method(*call), placed.call_method(*call))
    assert {key.split(".")[1] for key in weights.read_keys} == {"condition_proj", "token_refiner"}
    assert loaded_bytes() == 0


def encoded_steps(model):
    """Return what travels at two steps of a run whose payload is built as `extra_conds` does."""
    from comfy.ldm.minimax.model import PackedLayout

    plan = pack_module("parallel_core.plan").Plan()
    model_plan = pack_module("parallel_core.engine.model_plan").ModelPlan(model.network, plan)
    builder = pack_module("nodes.remote_model.call_builder").CallBuilder(model_plan)
    encoder = pack_module("parallel_core.runtime.input_cache").InputEncoder()
    (latents, _), named = random_models.random_inputs(FAMILY, 1, (3, 4, 6), torch.float32)
    layout = PackedLayout(77, 3, 4, 6, 5)
    named["minimax_payload"] = {"seed": 1, "layout": layout}
    for step in (1, 2):
        inputs = {"x": [step * part for part in latents], "timestep": torch.tensor([9.0 / step])}
        call = builder.build(mock.Mock(plan=plan, replacements=None), inputs | named)
        ((_, encoded),) = encoder.encode(0, call)
        yield encoded


def test_the_layout_travels_once_as_data_and_arrives_as_itself(minimax):
    first, second = encoded_steps(minimax())
    assert len(nested.tensors(first["tensors"])) == 9
    assert len(nested.tensors(second["tensors"])) == 3  # These are video, audio and timestep.
    arrived = wire.decode([bytearray(frame) for frame in wire.encode(first)])
    inputs = input_objects.restored(nested.unflatten(arrived["tree_spec"], arrived["tensors"]))
    layout = inputs["minimax_payload"]["layout"]
    assert (type(layout).__name__, layout.signature) == ("PackedLayout", (77, 3, 4, 6, 5))
    assert layout.position_ids.shape == (77 + 10 + 18, 3)


def test_a_worker_builds_no_object_but_a_record_of_comfyuis_models():
    random_models.build("flux-small")  # A class that is not imported would be refused anyway.
    for names in [("pathlib", "Path"), ("comfy.ldm.flux.model", "Flux")]:
        with pytest.raises(ValueError, match=f"holds a {names[0]}"):
            input_objects.restored({"distri_class": names})
