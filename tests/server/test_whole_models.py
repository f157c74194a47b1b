"""Whole checkpoints, diffusers folders and the trained model."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

import demo
import random_models
from comfy_server import PromptFailed
from environment import ROOT
from support.templates import ids_of
from support.tolerance import TOLERANCE, relative_error
from support.workflows import Workflow, patch


@pytest.fixture
def trained(server):
    demo.install_trained_model(server)

    def pictures(degree, mode, steps=50, count=4):
        graph = demo.trained_workflow(degree, mode, steps, seed=0)
        (inputs,) = ids_of(graph.nodes, "DistriDemoInputs")
        graph.nodes[inputs]["inputs"]["count"] = count
        return demo.pictures(server, server.run(graph))

    return pictures


@pytest.mark.full
@pytest.mark.parametrize(("mode", "least"), [("displaced", 42), ("distrifusion", 33)])
def test_picture_quality_on_two_bands(server, trained, mode, least):
    whole = trained(1, "sync")
    quality = demo.psnr(whole, trained(2, mode))
    print(f"{mode}: mean {quality.mean():.1f} dB, worst {quality.min():.1f} dB")
    assert server.calls() == [(5, 45)] * 2
    assert quality.mean() >= least
    assert whole.std() > 30  # pictures, and not a flat grey that any split would match


def test_the_default_mode_keeps_one_short_picture_close(server, trained):
    """This picture gets 46 dB. The `distrifusion` mode, whose norms are stale too, gets 28 dB."""
    whole = trained(1, "sync", steps=25, count=1)
    quality = demo.psnr(whole, trained(2, "displaced", steps=25, count=1))
    assert server.calls() == [(5, 20)] * 2
    assert quality.mean() >= 42
    assert whole.std() > 30


def test_trained_model_gives_what_diffusers_gives(server, trained):
    from diffusers import DDIMScheduler, UNet2DModel

    unet = UNet2DModel.from_pretrained(demo.TRAINED_MODEL)
    scheduler = DDIMScheduler.from_pretrained(demo.TRAINED_MODEL, clip_sample=False, steps_offset=1)
    scheduler.set_timesteps(5)
    x = torch.randn(4, 3, 32, 32, generator=torch.manual_seed(0))
    x *= (1 - scheduler.alphas_cumprod[scheduler.timesteps[0]]).sqrt()  # as ComfyUI starts
    for timestep in scheduler.timesteps:
        with torch.no_grad():
            x = scheduler.step(unet(x, timestep).sample, timestep, x).prev_sample
    expected = ((x.movedim(1, -1) / 2 + 0.5).clamp(0, 1) * 255).byte().numpy()
    assert np.abs(trained(3, "sync", steps=5).astype(int) - expected).max() <= 1


def companions():
    """A random text encoder and VAE, under a checkpoint's names."""
    from diffusers import AutoencoderKL
    from transformers import CLIPTextConfig, CLIPTextModel

    with torch.device("meta"):
        sizes = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12}
        clip = CLIPTextModel(CLIPTextConfig(**sizes)).state_dict()
        vae = AutoencoderKL(
            down_block_types=["DownEncoderBlock2D"] * 4,
            up_block_types=["UpDecoderBlock2D"] * 4,
            block_out_channels=[128, 256, 512, 512],
            layers_per_block=2,
        ).state_dict()
    clip = {"text_model." + name.removeprefix("text_model."): w for name, w in clip.items()}
    return random_models.random_weights(clip), random_models.random_weights(vae)


@pytest.mark.full
def test_demo_on_a_checkpoint_with_its_text_encoder_and_vae(tmp_path):
    clip, vae = companions()
    extras = {f"cond_stage_model.transformer.{name}": w for name, w in clip.items()}
    extras |= {f"first_stage_model.{name}": w for name, w in vae.items()}
    path = random_models.write_model(tmp_path / "my model.safetensors", "sd15-small", extras=extras)
    options = ["--checkpoint", path, "--size", "128", "--steps", "2", "--mode", "sync"]
    command = [sys.executable, ROOT / "scripts/demo.py", *options, "--output", tmp_path / "out.png"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "PSNR" in printed

    unsplit, split = np.split(
        np.array(Image.open(tmp_path / "out.png"))[20:].astype(int), 2, axis=1
    )
    assert np.abs(unsplit - split).max() <= 1
    assert unsplit.std() > 10


@pytest.mark.full
def test_diffusers_pipeline_folder(server):
    """ComfyUI knows diffusers UNets by their exact sizes, and this is the smallest of those."""
    from diffusers import UNet2DConditionModel

    with torch.device("meta"):
        unet = UNet2DConditionModel(
            block_out_channels=(320, 640, 1280),
            down_block_types=["DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"],
            up_block_types=["CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"],
            **{"mid_block_type": None, "layers_per_block": 1, "cross_attention_dim": 768},
        )
    root = server.models / "diffusers/tiny sd"
    unet.save_config(root / "unet")
    (root / "model_index.json").write_text("{}")
    weights = root / "unet/diffusion_pytorch_model.safetensors"
    save_file(random_models.random_weights(unet.state_dict()), weights)
    for name, tensors in zip(
        ("text_encoder/model", "vae/diffusion_pytorch_model"), companions(), strict=True
    ):
        (root / name).parent.mkdir()
        save_file(tensors, root / f"{name}.safetensors")

    def latent(workflow, stock):
        graph = server.graph(workflow, [] if stock else [patch(2)])
        if stock:
            graph.nodes["1"] = {
                "class_type": "DiffusersLoader",
                "inputs": {"model_path": "tiny sd"},
            }
        return server.latent(graph)

    def encoded(graph, _):
        return graph.add("CLIPTextEncode", clip=["1", 1], text="a cat")

    def v_prediction(graph, model):
        return graph.add("ModelSamplingDiscrete", model=model, sampling="v_prediction", zsnr=False)

    workflow = Workflow(file="diffusers/tiny sd", shape=(1, 4, 9, 4), positive=encoded)
    assert relative_error(latent(workflow, False), latent(workflow, True)) < TOLERANCE

    (root / "scheduler").mkdir()
    scheduler = root / "scheduler/scheduler_config.json"
    scheduler.write_text(json.dumps({"prediction_type": "v_prediction"}))
    expected = latent(workflow.but(model=v_prediction), True)
    assert relative_error(latent(workflow, False), expected) < TOLERANCE

    scheduler.write_text("{")
    with pytest.raises(PromptFailed, match=r"scheduler_config\.json is damaged"):
        latent(workflow, False)
