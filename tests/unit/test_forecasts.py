"""The doctor's forecasts for ComfyUI's models: their sizes, their gains, and finding ComfyUI."""

import re
from dataclasses import replace

import pytest
import torch

import random_models
from environment import comfyui_dir
from parallel_core.cli import comfyui
from parallel_core.cli.forecast import forecast_in_comfyui, in_words
from parallel_core.comfyui.common_models import COMFY_MODELS
from parallel_core.planning.machine import Device, Link, Machine, Speed

SPEED = Speed(150e12, 100e12, 150e12, 900e9, 20e9, 2e-6, 20e-6)
TWO_CARDS = Machine(tuple(Device(f"cuda:{i}", SPEED, 44e9) for i in range(2)), Link(100e9, 20e-6))
BILLIONS = {
    **{"minimax": 20.1, "ltx2": 21.0, "ltxv": 1.9, "krea2": 12.8},
    **{"chroma": 8.9, "anima": 2.1, "wan": 14.3, "vace": 17.3},
}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name in ("minimax", "ltx2", "krea2") else pytest.mark.full)
        for name in COMFY_MODELS
    ],
)
def test_a_model_has_its_real_size_and_gains_on_fast_cards(name):
    model = COMFY_MODELS[name]
    module = model.kind.rpartition(".")[0].replace(".", "/")
    if not (comfyui_dir() / f"comfy/ldm/{module}.py").exists():
        pytest.skip(f"this ComfyUI has no {model.title}")
    random_models.import_comfy()
    weights = model.empty(torch.bfloat16).parameters()
    assert round(sum(weight.numel() for weight in weights) / 1e9, 1) == BILLIONS[name]
    assert 1.5 < forecast_in_comfyui(model, TWO_CARDS, torch.bfloat16, True).speedup <= 2


def test_on_a_slow_link_a_forecast_says_what_compression_would_gain():
    if not (comfyui_dir() / "comfy/ldm/chroma/model.py").exists():
        pytest.skip("this ComfyUI has no Chroma")
    random_models.import_comfy()
    slow = replace(TWO_CARDS, link=Link(3e9, 30e-6))
    advice = forecast_in_comfyui(
        replace(COMFY_MODELS["chroma"], prompts=1), slow, torch.bfloat16, True
    )
    found = re.fullmatch(
        r"([\d.]+) times, .* holds it back, .*compression.* be ([\d.]+) times", in_words(advice)
    )
    assert found and float(found[2]) > 1.15 * float(found[1])


def test_comfyui_is_the_named_one_or_else_the_one_that_holds_the_pack(tmp_path, monkeypatch):
    monkeypatch.delenv("COMFYUI_DIR", raising=False)
    monkeypatch.setattr(comfyui, "_PACK", tmp_path / "custom_nodes" / "distri")
    with pytest.raises(ValueError, match="Name its folder with --comfyui"):
        comfyui.import_comfyui(comfyui.find_comfyui(None))
    with pytest.raises(ValueError, match="holds no ComfyUI"):
        comfyui.find_comfyui(tmp_path)
    (tmp_path / "comfy").mkdir()
    (tmp_path / "comfy" / "sd.py").touch()
    assert comfyui.find_comfyui(None) == tmp_path
    assert comfyui.find_comfyui(comfyui_dir()) == comfyui_dir()
