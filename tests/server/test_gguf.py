"""GGUF models through a real ComfyUI. Each must equal stock on its dequantised weights."""

import shutil

import pytest

from comfy_server import PromptFailed
from support.audio_video import AV_WORKFLOWS
from support.features import controlled, hooked, with_node
from support.gguf_models import gguf_pair
from support.tolerance import TOLERANCE, relative_error
from support.workflows import CFG, FALLS_BACK, auto, batch, offload, patch, sequence, workflow_of

full = pytest.mark.full
pytestmark = pytest.mark.keeps_models
FLUX, WAN, SD15 = map(workflow_of, ("flux-small", "wan-small", "sd15-small"))
WITH_LORA = 2e-3


def error(server, workflow, kind, *split):
    quantised, dequantised = gguf_pair(server, workflow, kind)
    return relative_error(server.sample(quantised, *split), server.stock(dequantised))


def held(server):
    return [report["memory"]["held"] for report in server.last_reports()]


def file_bytes(server, workflow, kind):
    return (server.models / gguf_pair(server, workflow, kind)[0].file).stat().st_size


@pytest.mark.parametrize(
    ("kind", "split"),
    [
        ("Q8_0", []),
        ("Q4_K", [sequence(2)]),
        pytest.param("Q4_K", [], marks=full),
        pytest.param("Q8_0", [sequence(2)], marks=full),
    ],
)
def test_flux_equals_stock_and_stays_quantised(server, kind, split):
    size = file_bytes(server, FLUX, kind)
    lora_bytes = (server.models / "loras" / server.lora(FLUX.family)).stat().st_size
    assert error(server, FLUX, kind, *split) < TOLERANCE
    plain = held(server)
    assert plain == pytest.approx([size] * (len(split) + 1), rel=0.01)
    for strength in (0.8, -0.5):
        assert error(server, FLUX.but(lora=strength), kind, *split) < WITH_LORA
        assert held(server) == pytest.approx([own + lora_bytes for own in plain], rel=0.002)
    assert error(server, FLUX, kind, *split) < TOLERANCE
    assert held(server) == plain
    dequantised = gguf_pair(server, FLUX, kind)[1]
    assert relative_error(server.stock(dequantised.but(lora=0.8)), server.stock(dequantised)) > 0.05


@pytest.mark.older
def test_streamed_blocks_get_their_loras_on_every_rank(server):
    for workflow in (WAN.but(lora=0.8), WAN):
        assert error(server, workflow, "Q5_0", offload(0), CFG) < TOLERANCE
    size = file_bytes(server, WAN, "Q5_0")
    for report in server.last_reports():
        assert 0 < report["streamed_bytes"] / report["exact"] < size


@full
@pytest.mark.parametrize(
    ("workflow", "kind", "split"),
    [
        (SD15, "Q4_K", []),
        (SD15, "Q8_0", [patch(3)]),
        (controlled(SD15, ("lora", 0, 1)), "Q8_0", [patch(2)]),
        (SD15, "Q3_K", [CFG, offload(50)]),
        (SD15.but(shape=(2, 4, 9, 5)), "Q4_1", [batch(2)]),
        (workflow_of("sdxl-small"), "Q5_1", [patch(2)]),
        (WAN, "Q6_K", [sequence(3)]),
        (WAN, "Q2_K", [sequence(ring=2, micro_batches=2), offload(0)]),
        (WAN, "BF16", [patch(2)]),
        (FLUX, "Q4_0", [patch(2), CFG]),
        (FLUX, "F16", [sequence(2)]),
        (workflow_of("ltx23-small"), "Q8_0", [sequence(2)]),
    ],
)
def test_each_family_and_split_equals_stock(server, workflow, kind, split):
    assert error(server, workflow.but(lora=0.8), kind, *split) < TOLERANCE
    reports = server.last_reports()
    assert len(reports) > 1 or not split
    assert server.status()["run"]["verified"] is True or not split


@full
def test_hook_loras_follow_their_prompt_and_keyframes(server):
    server.lora(FLUX.family)
    workflow = hooked(FLUX.but(lora=0.5), keyframes=True)
    for split in ([sequence(2)], [offload(0)]):
        assert error(server, workflow, "Q8_0", *split) < TOLERANCE
    assert error(server, FLUX, "Q8_0", sequence(2)) < TOLERANCE


@full
def test_a_text_refiner_runs_before_auto_has_a_plan(server, hardware):
    hardware(1, 1)
    workflow = AV_WORKFLOWS["minimax, keyframes"].but(lora=0.8)
    assert error(server, workflow, "Q8_0", auto()) < TOLERANCE


@full
@pytest.mark.parametrize(
    "workflow", [FLUX, SD15, workflow_of("wan-humo-small", shape=(1, 16, 3, 10, 6))]
)
def test_auto_traces_the_model_and_infers_a_policy_if_it_must(server, hardware, workflow):
    hardware(1, 1)
    assert error(server, workflow.but(sampler=(("cfg", 1.0),)), "Q8_0", auto()) < TOLERANCE
    assert len(server.last_reports()) == 2
    assert server.status()["run"]["verified"] is True
    assert "can only be guessed" not in server.log()


@full
def test_it_stays_quantised_when_auto_falls_back_to_comfyui(server, hardware):
    hardware(1, 1)
    server.lora(WAN.family)
    noisy = with_node("LateNoise", start=1, prompt=-1)
    workflow = hooked(WAN.but(lora=0.8, model=noisy), keyframes=True)
    server.stock(gguf_pair(server, workflow, "Q4_K")[1])  # Run later, it would unload ours.
    assert error(server, workflow, "Q4_K", auto(), FALLS_BACK) < TOLERANCE
    assert server.status()["run"]["plan"] == "stock ComfyUI"
    host, size = server.request("/testing/fallback"), file_bytes(server, WAN, "Q4_K")
    assert host["private_bytes"] < 1.1 * size and host["counted_bytes"] > 0.9 * size
    assert error(server, WAN.but(lora=0.8), "Q4_K", auto()) < TOLERANCE


@full
@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_blocks_compile_with_their_loras(server):
    quantised, dequantised = gguf_pair(server, WAN.but(lora=0.8), "Q4_K")
    compiled = quantised.but(model=with_node("TorchCompileModel", backend="inductor"))
    latent = server.sample(compiled)
    assert server.last_reports()[0]["compiled"] > 0
    assert "torch.compile failed" not in server.log()
    assert relative_error(latent, server.stock(dequantised)) < TOLERANCE


@full
@pytest.mark.older
def test_a_name_from_windows_opens_and_none_leaves_the_model_folders(server):
    quantised, dequantised = gguf_pair(server, WAN, "Q5_0")
    (folder := server.models / "unet" / "José 测试").mkdir(parents=True)
    outside = server.models / "outside.gguf"
    for path in (folder / "Wan.GGUF", outside):
        shutil.copy(server.models / quantised.file, path)
    latent = server.sample(WAN.but(file="diffusion_models\\José 测试\\Wan.GGUF"), sequence(2))
    assert relative_error(latent, server.stock(dequantised)) < TOLERANCE
    for name in ("../outside.gguf", "..\\outside.gguf", str(outside)):
        with pytest.raises(PromptFailed, match="not in ComfyUI's model folders"):
            server.sample(WAN.but(file=f"diffusion_models/{name}"))


@pytest.mark.older
def test_our_loader_alone_lists_gguf_files_and_names_a_bad_one(server):
    (path := server.models / "unet" / "cut" / "Short.GGUF").parent.mkdir(parents=True)
    path.write_bytes((server.models / gguf_pair(server, WAN, "Q5_0")[0].file).read_bytes()[:-99])
    try:
        for node, listed in (("DistriLoadModel", True), ("UNETLoader", False)):
            assert ("Short.GGUF" in str(server.request(f"/object_info/{node}"))) == listed
        with pytest.raises(PromptFailed, match=r"DistriLoadModel: Short\.GGUF .* truncated"):
            server.sample(WAN.but(file="diffusion_models/cut/Short.GGUF"))
    finally:
        shutil.rmtree(path.parent, ignore_errors=True)
