"""Opening a model's file: what it takes of private memory, and what its errors say."""

import json
import logging
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

import random_models
from environment import ROOT, comfyui_has
from families import FAMILIES
from parallel_core.comfyui.lora import failing_loudly
from parallel_core.comfyui.mapped_file import CopyOnWrite, MappedFile
from parallel_core.comfyui.source import Source

windows = pytest.mark.windows


@windows
def test_views_equal_what_safetensors_reads_under_any_name(tmp_path):
    values = torch.arange(-6.0, 6).view(3, 4)
    dtypes = ["float32", "bfloat16", "float16", "float8_e4m3fn", "float8_e5m2", "int8", "bool"]
    tensors = {name: values.to(getattr(torch, name)) for name in dtypes}
    tensors |= {"scalar": torch.tensor(2.5), "empty": torch.zeros(0, 3)}
    save_file(tensors, plain := tmp_path / "plain.safetensors", {"note": "é"})
    (path := tmp_path / "José 测试.safetensors").write_bytes(plain.read_bytes())
    file, expected = MappedFile(path), load_file(plain)
    assert file.metadata == {"note": "é"}
    views = file.tensors()
    assert sorted(expected) == list(views)
    for name, view in views.items():
        assert view.dtype == expected[name].dtype and view.float().equal(expected[name].float())


def with_header(header, data=bytes(8)):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


ENTRY = {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}


@pytest.mark.parametrize(
    "contents",
    [
        *(b"", b"<!doctype html><title>Sign in</title>", b"version https://git-lfs", bytes(64)),
        *(with_header({"w": ENTRY}, bytes(7)), with_header([]), with_header({"w": 1})),
        with_header({"w": ENTRY | {"shape": [1]}}),
        with_header({"w": ENTRY | {"data_offsets": [-8, 0]}}),
    ],
)
def test_a_damaged_file_is_called_so(tmp_path, contents):
    (path := tmp_path / "model.safetensors").write_bytes(contents)
    with pytest.raises(ValueError, match=r"model\.safetensors .* damaged.* again"):
        MappedFile(path)


def test_a_newer_dtype_is_no_damage(tmp_path):
    (path := tmp_path / "new.safetensors").write_bytes(with_header({"w": ENTRY | {"dtype": "F3"}}))
    with pytest.raises(NotImplementedError, match=r"type F3.* Update"):
        MappedFile(path)


@windows
@pytest.mark.parametrize(
    ("name", "reader", "error"),
    [
        ("a.safetensors", "mmap.mmap", OSError("[WinError 1455] The paging file is too small")),
        ("a.safetensors", "mmap.mmap", MemoryError()),
        ("a.ckpt", "torch.load", RuntimeError("Couldn't open file mapping, error code: <1455>")),
        ("a.ckpt", "torch.load", RuntimeError("unable to mmap 9 bytes: Cannot allocate memory")),
    ],
)
def test_too_small_a_page_file_is_no_damage(tmp_path, monkeypatch, name, reader, error):
    random_models.import_comfy()
    from parallel_core.comfyui import loader as comfy_loader

    def refuse(*args, **kwargs):
        raise error

    (tmp_path / name).write_bytes(with_header({"w": ENTRY}))
    monkeypatch.setattr(reader, refuse)
    with pytest.raises(ValueError, match=r"too little memory .* Enlarge the page file") as failure:
        comfy_loader.load(Source("diffusion_models", str(tmp_path / name)))
    assert "damaged" not in str(failure.value)


def write_sparse_flux(path):
    """A Flux of the real width, whose weights are a hole in the file. Returns their bytes."""
    family, header, end = FAMILIES["flux"].sized(depth=4, depth_single_blocks=8), {}, 0
    for name, like in random_models.build(family).state_dict().items():
        start, end = end, end + 2 * like.numel()
        header[name] = {"dtype": "BF16", "shape": like.shape, "data_offsets": [start, end]}
    with path.open("wb") as file:
        file.write(with_header(header, b""))
        file.truncate(file.tell() + end)
    return end


# RLIMIT_DATA counts private writable memory, touched or not, as Windows' commit limit does.
OPEN_UNDER_A_LIMIT = """
import resource, sys, psutil, torch
sys.path.append("scripts")
import random_models
random_models.import_comfy()
from parallel_core.comfyui import loader as comfy_loader, source, worker_model

path, allowed = sys.argv[1], int(sys.argv[2])
torch.ones(1 << 20).sum()  # starts torch's threads, whose stacks count too
limit = psutil.Process().memory_info().data + allowed
resource.setrlimit(resource.RLIMIT_DATA, (limit, resource.RLIM_INFINITY))
in_the_host = comfy_loader.load(source.Source("diffusion_models", path), companions=True)
in_a_worker = worker_model.WorkerModel(
    source.Source("diffusion_models", path, torch.bfloat16), torch.device("cpu"), lambda _: {}
)
print(in_the_host.copied_bytes, in_a_worker.shard_bytes)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_DATA and a sparse file")
@pytest.mark.older
def test_opening_five_gigabytes_takes_at_most_a_tenth_of_that(tmp_path):
    size = write_sparse_flux(path := tmp_path / "flux.safetensors")
    assert size > 5e9
    command = [sys.executable, "-c", OPEN_UNDER_A_LIMIT, path, str(size // 10)]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert run.stdout.split() == ["0", str(size)], run.stderr


@windows
@pytest.mark.older
def test_a_file_with_diffusers_names_equals_what_the_stock_loader_makes_of_it(tmp_path):
    """ComfyUI swaps the halves of its last modulation in place."""
    network = random_models.build("sd3-small")
    import comfy.sd
    import comfy.utils

    from parallel_core.comfyui import loader as comfy_loader

    weights, renamed = random_models.random_weights(network.state_dict()), {}
    depth = len(network.joint_blocks)
    for name, origin in comfy.utils.mmdit_to_diffusers({"depth": depth}).items():
        key, span = (origin, None) if isinstance(origin, str) else origin[:2]
        if key in weights:
            renamed[name] = (weights[key].narrow(*span) if span else weights[key]).clone()
    save_file(renamed, path := tmp_path / "a.safetensors")
    ours = comfy_loader.load(Source("diffusion_models", str(path))).patcher.model.state_dict()
    stock = comfy.sd.load_diffusion_model(str(path)).model.state_dict()
    swapped = "diffusion_model.final_layer.adaLN_modulation.1.weight"
    assert not stock[swapped].equal(renamed["norm_out.linear.weight"].float())
    assert all(ours[name].float().equal(weight.float()) for name, weight in stock.items())


def test_a_write_to_a_view_goes_to_a_copy_or_is_refused(tmp_path):
    save_file({name: torch.ones(4) for name in "abcd"}, path := tmp_path / "a.safetensors")
    views = MappedFile(path).tensors()
    with CopyOnWrite(views.values()):
        views["a"][1:] = 0
        views["b"] *= 2
        views["c"].zero_()[:1].add_(3)
        with pytest.raises(NotImplementedError, match="--disable-mmap"):
            views["d"][:2].zero_()
    assert [float(view.sum()) for view in views.values()] == [1, 8, 3, 4]


def test_a_weight_that_the_file_lacks_has_memory_of_its_own(tmp_path):
    weights = random_models.random_weights(random_models.build("sd3-small").state_dict())
    from parallel_core.comfyui import loader as comfy_loader

    missing = [f"joint_blocks.1.x_block.mlp.fc{index}.weight" for index in (1, 2)]
    save_file({n: w for n, w in weights.items() if n not in missing}, tmp_path / "a.safetensors")
    loaded = comfy_loader.load(Source("diffusion_models", str(tmp_path / "a.safetensors")))
    first, second = map(loaded.patcher.model.diffusion_model.get_parameter, missing)
    assert first.data_ptr() != second.data_ptr() and not first.any()


@pytest.mark.skipif(not comfyui_has("comfy/ops.py", "aimdo_enabled"), reason="an older ComfyUI")
def test_under_dynamic_vram_the_weights_have_the_same_dtypes(tmp_path, monkeypatch):
    path = random_models.write_model(tmp_path / "diffusion_models/a.safetensors", "sd3-small")
    from parallel_core.comfyui import loader as comfy_loader

    source = Source("diffusion_models", str(path), torch.float8_e4m3fn)
    plain = comfy_loader.load(source).dtypes
    monkeypatch.setattr("comfy.memory_management.aimdo_enabled", True)
    monkeypatch.setattr("comfy.utils.load_safetensors", lambda name: (load_file(name), {}))
    dynamic = comfy_loader.load(source).dtypes
    assert plain["joint_blocks.0.x_block.mlp.fc1.weight"] == torch.float8_e4m3fn
    assert {name: dynamic.get(name) for name in plain} == plain


def test_a_new_worker_opens_only_the_file_that_the_host_has_opened(tmp_path):
    path = random_models.write_model(tmp_path / "diffusion_models/a.safetensors", "sd3-small")
    from parallel_core.comfyui import loader as comfy_loader

    stamp = comfy_loader.load(Source("diffusion_models", str(path))).stamp
    source = Source("diffusion_models", str(path), stamp=stamp)
    assert comfy_loader.load(source).stamp == stamp
    random_models.write_model(path.with_name("b.safetensors"), "sd3-small", seed=1).replace(path)
    with pytest.raises(ValueError, match=r"a\.safetensors has changed on disk"):
        comfy_loader.load(source)


def test_a_lora_for_which_memory_runs_out_is_no_mismatch():
    """ComfyUI's adapters catch either failure, and only log it."""
    with pytest.raises(MemoryError, match="no room to apply a LoRA"), failing_loudly("img_in"):
        logging.error("ERROR lora img_in CUDA out of memory. Tried to allocate a block of size")
