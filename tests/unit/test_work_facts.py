"""What tells one step's work from another's, and what does not."""

from types import SimpleNamespace

import pytest
import torch

import random_models
from workload import pack_module


def outline(tokens=77, size=8, cfg=True, options=None, control=None, **model_conds):
    random_models.import_comfy()
    text = {"c_crossattn": torch.randn(1, tokens, 4), "attention_mask": torch.ones(1, 1, 1, tokens)}
    held = {name: SimpleNamespace(cond=value) for name, value in (text | model_conds).items()}
    cond = {"model_conds": held, "control": control}
    work_facts = pack_module("nodes.remote_model.work_facts")
    conds, x = [[cond], [cond] if cfg else None], torch.randn(1, 4, size, size)
    # The key is a digest of this text, so that must hold no address and no value.
    return repr(work_facts.outline_of_step(conds, x, {"transformer_options": options or {}}))


def patched():
    return {"patches": {"attn1_patch": [lambda *inputs: inputs]}}


class ControlNet:
    previous_controlnet = None


def test_values_the_texts_length_and_the_addresses_of_code_make_no_other_work():
    assert outline() == outline(tokens=231)
    assert outline(options=patched()) == outline(options=patched())
    assert outline(control=ControlNet()) == outline(control=ControlNet())


@pytest.mark.parametrize(
    "change",
    [
        {"size": 10},
        {"cfg": False},
        {"options": patched()},
        {"control": ControlNet()},
        {"ref_latents": [torch.zeros(1, 4, 8, 6)]},
    ],
    ids=lambda change: next(iter(change)),
)
def test_sizes_prompts_patches_controlnets_and_references_do(change):
    usual = {"ref_latents": [torch.zeros(1, 4, 8, 8)]}
    assert outline(**usual) != outline(**usual | change)
