"""Opening GGUF files: the forms that converters give them, and what the errors say."""

import sys

import gguf
import numpy as np
import pytest
import torch

import random_models
from environment import comfyui_has
from parallel_core.comfyui.gguf.file import read
from parallel_core.comfyui.gguf.weight import GGUFWeight, values_of
from parallel_core.comfyui.source import Source
from support.gguf_models import QUANTISED_TYPES, finish, write_gguf

windows, older = pytest.mark.windows, pytest.mark.older
MATRIX = {"layer.weight": torch.randn(4, 256, generator=torch.Generator().manual_seed(0))}


def load(path, **options):
    random_models.import_comfy()
    from parallel_core.comfyui import loader

    return loader.load(Source("diffusion_models", str(path), **options))


@pytest.fixture(scope="module")
def wan():
    return random_models.random_weights(random_models.build("wan-small").state_dict())


@windows
def test_every_type_and_shape_is_read_as_the_package_reads_it(tmp_path):
    weights = {kind: torch.randn(2, 512) for kind in (*QUANTISED_TYPES, "F16", "BF16", "F32")}
    weights |= {"Q4_K.conv": torch.randn(16, 16, 3, 3), "F32.video": torch.randn(3, 2, 1, 2, 2)}
    path, config = tmp_path / "José 测试.GGUF", {"config": '{"é": 1}'}
    expected = write_gguf(path, weights, lambda name, _: name.partition(".")[0], metadata=config)
    for copy in (False, True):
        tensors, metadata = read(path, copy)
        assert metadata.items() >= config.items()
        assert tensors.keys() == expected.keys()
        assert all(values_of(tensors[name]).float().equal(expected[name]) for name in expected)
        assert (tensors["F16"].dtype, tensors["BF16"].dtype) == (torch.float16, torch.bfloat16)


def test_a_file_of_stable_diffusion_cpp_gives_its_denoiser_alone(tmp_path):
    weights = {
        "model.diffusion_model.label_emb.0.0.weight": torch.randn(4, 32),
        "model.diffusion_model.middle_block.1.proj_in.weight": torch.randn(32, 32, 1, 1),
        "first_stage_model.decoder.conv_in.weight": torch.randn(4, 32),
    }
    write_gguf(path := tmp_path / "sdxl.gguf", weights, "F16", architecture=None)
    shapes = {name: tuple(tensor.shape) for name, tensor in read(path)[0].items()}
    assert shapes == {"label_emb.0.0.weight": (4, 32), "middle_block.1.proj_in.weight": (32, 32)}


@older
@windows
def test_linears_stay_views_of_the_file_and_all_else_is_dequantised(tmp_path, wan):
    squeezed = {name: w[0] if "modulation" in name else w for name, w in wan.items()}
    expected = write_gguf(path := tmp_path / "wan.gguf", squeezed, lambda *_: "Q8_0", None)
    loaded = load(path)
    weights = dict(loaded.patcher.model.diffusion_model.named_parameters())
    assert {name: w.shape for name, w in weights.items()} == {n: w.shape for n, w in wan.items()}
    assert all(values_of(w).flatten().equal(expected[n].flatten()) for n, w in weights.items())
    quantised = {name for name, weight in weights.items() if isinstance(weight, GGUFWeight)}
    assert quantised == {name for name, weight in wan.items() if weight.ndim in (2, 5)}
    assert loaded.copied_bytes == sum(weights[name].nbytes for name in weights.keys() - quantised)


@pytest.mark.skipif(not comfyui_has("comfy/ops.py", "aimdo_enabled"), reason="an older ComfyUI")
def test_under_dynamic_vram_it_has_the_same_weights(tmp_path, wan, monkeypatch):
    write_gguf(path := tmp_path / "wan.gguf", wan, "Q4_0")

    def outline():
        loaded = load(path, dtype=torch.bfloat16, settled=True)
        weights = loaded.patcher.model.diffusion_model.named_parameters()
        return {name: (repr(type(w)), w.shape, w.dtype, loaded.dtypes[name]) for name, w in weights}

    plain = outline()
    monkeypatch.setattr("comfy.memory_management.aimdo_enabled", True)
    assert outline() == plain
    assert plain["blocks.0.ffn.0.weight"][2:] == (torch.bfloat16, torch.bfloat16)


def test_weight_dtype_is_refused_for_quantised_weights_and_converts_others(tmp_path, wan):
    write_gguf(quantised := tmp_path / "wan.gguf", wan, "Q8_0")
    with pytest.raises(ValueError, match=r"weight_dtype cannot change wan\.gguf.* to default"):
        load(quantised, dtype=torch.float8_e4m3fn)
    write_gguf(plain := tmp_path / "wan16.gguf", wan, "F16")
    dtypes = load(plain, dtype=torch.float8_e4m3fn).dtypes
    assert dtypes["blocks.0.ffn.0.weight"] == torch.float8_e4m3fn


def test_comfyuis_dtype_for_weights_rounds_no_linear_of_a_quantised_file(tmp_path, wan):
    """ComfyUI chooses these dtypes under --fp8_e4m3fn-unet. ComfyUI-GGUF keeps the values too."""

    def kind(name, weight):
        return "Q8_0" if name.startswith("blocks") and weight.ndim == 2 else "F16"

    write_gguf(path := tmp_path / "wan.gguf", wan, kind)
    dtypes = load(path, dtype=torch.float8_e4m3fn, settled=True, cast=torch.float16).dtypes
    for name in ("blocks.0.ffn.0.weight", "blocks.0.ffn.0.bias", "time_embedding.0.weight"):
        assert dtypes[name] == torch.float16


def test_diffusers_names_are_refused_as_they_would_be_dequantised(tmp_path):
    weights = random_models.random_weights(random_models.build("sd3-small").state_dict())
    import comfy.utils

    renamed = {}
    for name, origin in comfy.utils.mmdit_to_diffusers({"depth": 4}).items():
        key, span = (origin, None) if isinstance(origin, str) else origin[:2]
        if key in weights:
            renamed[name] = weights[key].narrow(*span) if span else weights[key]
    write_gguf(path := tmp_path / "sd3.gguf", renamed, "Q8_0")
    with pytest.raises(ValueError, match=r"sd3\.gguf has diffusers' names.* made for ComfyUI"):
        load(path)


@windows
def test_a_file_that_ends_anywhere_too_early_is_called_truncated(tmp_path):
    write_gguf(whole := tmp_path / "whole.gguf", MATRIX, "Q8_0")
    contents = whole.read_bytes()
    cuts = [contents[:length] for length in (*range(160), len(contents) - 1)]
    pages = [
        b"<!doctype html><title>Sign in</title>",
        b"version https://git-lfs.github.com/spec/v1",
    ]
    for number, damaged in enumerate([*cuts, *pages, bytes(len(contents))]):
        (path := tmp_path / f"{number}.gguf").write_bytes(damaged)
        with pytest.raises(ValueError, match=rf"{number}\.gguf .* truncated.* Download .* again"):
            read(path)


@pytest.mark.parametrize(
    ("architecture", "name"),
    [("llama", "blk.0.attn_q.weight"), ("t5encoder", "enc.blk.0.attn_q.weight")],
)
def test_a_language_model_is_called_so(tmp_path, architecture, name):
    write_gguf(path := tmp_path / "text.gguf", {name: torch.randn(4, 32)}, "Q8_0", architecture)
    with pytest.raises(ValueError, match=rf"text\.gguf .* language .*\({architecture}\).* CLIP"):
        load(path)


def test_a_file_of_no_known_model_is_called_so(tmp_path):
    write_gguf(path := tmp_path / "other.gguf", MATRIX, "Q8_0")
    with pytest.raises(ValueError, match=r"not recognise a diffusion model in other\.gguf"):
        load(path)


def test_a_file_that_lacks_a_telling_weight_names_it(tmp_path, wan):
    """ComfyUI-GGUF's converter leaves out 5D weights, and a second tool must add them."""
    unfinished = {name: weight for name, weight in wan.items() if weight.ndim < 5}
    write_gguf(path := tmp_path / "wan.gguf", unfinished, "F16")
    with pytest.raises(ValueError, match=r"wan\.gguf lacks .* patch_embedding\.weight.* complete"):
        load(path)


def test_one_part_of_a_split_model_is_called_so(tmp_path):
    def part_of(count):
        writer = gguf.GGUFWriter(path := tmp_path / f"flux-00001-of-0000{count}.gguf", "flux")
        writer.add_uint16("split.count", count)
        writer.add_tensor("w", np.zeros(4, np.float32))
        finish(writer)
        return path

    assert read(part_of(1))[0].keys() == {"w"}
    with pytest.raises(ValueError, match=r"00003\.gguf is one of the 3 files.* --merge"):
        read(part_of(3))


def test_a_type_that_we_lack_is_named(tmp_path):
    writer = gguf.GGUFWriter(path := tmp_path / "tiny.gguf", "flux")
    kind = gguf.GGMLQuantizationType.IQ2_XXS
    writer.add_tensor("w", np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), raw_dtype=kind)
    finish(writer)
    with pytest.raises(ValueError, match=r"tiny\.gguf .* type IQ2_XXS.* Use a file in Q8_0"):
        read(path)
    # The type's number follows the tensor's last length.
    field = (1).to_bytes(8, "little") + int(kind).to_bytes(4, "little")
    newer = path.read_bytes().replace(field, field[:8] + (200).to_bytes(4, "little"))
    (path := tmp_path / "newer.gguf").write_bytes(newer)
    with pytest.raises(ValueError, match=r"newer\.gguf .* type .*200.* Use a file in Q8_0"):
        read(path)


def test_a_missing_package_is_named(tmp_path, monkeypatch):
    write_gguf(path := tmp_path / "model.gguf", MATRIX, "Q8_0")
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(ValueError, match=r"model\.gguf .* gguf package.* pip install gguf"):
        read(path)
