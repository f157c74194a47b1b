"""The benchmark scripts run, count correctly and label their figures. No test reads a time."""

import re
import subprocess
import sys

import pytest
from safetensors.torch import load_file

import random_models
from environment import ROOT, comfyui_dir


def test_benchmarks_quick_weights_have_the_usual_scales(tmp_path):
    quick = load_file(
        random_models.write_model_quickly(tmp_path / "quick.safetensors", "sd3-small")
    )
    usual = random_models.random_weights(random_models.build("sd3-small").state_dict())
    assert {name: w.shape for name, w in quick.items()} == {n: w.shape for n, w in usual.items()}
    for name, weight in usual.items():
        assert 0.6 < quick[name].float().norm() / weight.float().norm() < 1.3, name


def benchmark(*options):
    command = [sys.executable, ROOT / "benchmarks/run.py", "--cpu", *options]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_benchmark_counts_the_traffic_of_full_sdxl():
    printed = benchmark("--count-only", "--model=sdxl", "--size=1024", "--plan=patch=2")
    # Half the keys and values of 10 layers of 4096 x 640 and 60 of 1024 x 1280, for two prompts.
    stale_bytes = (10 * 4096 * 640 + 60 * 1024 * 1280) * 2 * 2
    assert f"{stale_bytes / 1e6:.1f} MB in 8 background" in printed


@pytest.mark.full
def test_benchmark_times_a_batch_of_pictures():
    flags = ["--model=flux-small", "--size=64", "--pictures=3", "--plan=batch=2", "--repeats=1"]
    printed = benchmark(*flags)
    assert "3 pictures" in printed and "batch parallel 2, ranks: 2" in printed
    labels = [line[:14].strip() for line in printed.splitlines() if line.endswith("times")]
    assert labels == ["measured", "rank share"]


@pytest.mark.full
@pytest.mark.parametrize(
    ("model", "limits"),
    [*((name, [55, 31]) for name in ("flux", "hunyuan", "wan", "qwen")), ("sdxl", [60])],
)
def test_largest_share_of_the_real_models(model, limits):
    plans = ["tp=2", "tp=4"][: len(limits)]
    printed = benchmark("--count-only", f"--model={model}", "--size=64", "--plan", *plans)
    shares = map(float, re.findall(r"largest rank: (.*)%", printed))
    assert all(share <= limit for share, limit in zip(shares, limits, strict=True))


@pytest.mark.full
@pytest.mark.parametrize("work", ["hunyuan 848x480x61", "wan 832x480x81"])
def test_activations_of_the_real_video_models_on_four_ranks(work):
    model, size = work.split()
    printed = benchmark("--count-only", f"--model={model}", f"--size={size}", "--plan=ulysses=4")
    assert 20 < float(re.findall(r"at most: (.*)%", printed)[0]) <= 40


@pytest.mark.full
def test_benchmark_labels_each_kind_of_figure():
    printed = benchmark("--model=sd15-small", "--size=64x128", "--plan=patch=2", "--repeats=1")
    labels = [line[:14].strip() for line in printed.splitlines() if line.endswith("times")]
    assert labels == ["measured", "rank share"]
    assert printed.count("projected") == 2


@pytest.mark.full
def test_benchmark_times_a_gguf_model_against_one_worker():
    options = ["--model=flux-small", "--size=64", "--gguf=Q8_0", "--repeats=1"]
    printed = benchmark(*options, "--plan=tp=2")
    assert re.search(r"measured .* against one worker's .* times", printed)
    shard, whole = map(int, re.findall(r"(\d+) MB on the largest rank, of (\d+) MB", printed)[0])
    in_fp32 = 4e-6 * sum(w.numel() for w in random_models.build("flux-small").parameters())
    assert shard < whole < in_fp32 / 2


@pytest.mark.full
def test_benchmark_times_a_rank_share_against_the_plain_one():
    plans = ["ring=2,compression=residual", "ulysses=2,micro_batches=2", "tp=2,micro_batches=2"]
    options = ["--model=flux-small", "--size=128", "--against-plain", "--repeats=1"]
    printed = benchmark(*options, "--plan", *plans)
    assert len(re.findall(r"rank share .* micro-batches: [-+].*%", printed)) == len(plans)


@pytest.mark.full
def test_the_small_flux_runs_beside_diffusers_on_a_free_and_a_slow_link():
    script = [sys.executable, ROOT / "benchmarks/against_diffusers.py"]
    printed = subprocess.check_output([*script, "--plan=ring=2", "--repeats=1"], text=True)
    assert len(re.findall(r"counted .* differs by", printed)) == 3
    assert re.search(r"measured +ring=2 at \d+ MB/s: .* times its free link", printed)


@pytest.mark.full
def test_a_comparison_in_a_server_is_set_beside_the_benchmark():
    script = [sys.executable, ROOT / "benchmarks/comparison.py", "--size=128", "--plan=tp=2"]
    printed = subprocess.check_output([*script, "--presses=1", "--repeats=1"], text=True)
    assert "\ntensor parallel 2\n" in printed
    assert re.findall(r"measured +(.*): .* times", printed) == ["the comparison", "run.py"]
    assert re.search(r"gain differs by [-+].*%", printed)


COMPARE = """
import sys, torch
sys.path[:0] = ["scripts", "benchmarks"]
sys.path.append(sys.path.pop(2))
import random_models
random_models.import_comfy("cpu")
import comfy.sd, own_split, report
family, path = report.FAMILIES["sd15-small"], sys.argv[1]
stock, source = comfy.sd.load_diffusion_model(path), report.Source("diffusion_models", path)
with torch.inference_mode():
    own_split.compare(stock, source, report.Case(family, (8, 8)), 1)
"""


@pytest.mark.full
@pytest.mark.skipif(not (comfyui_dir() / "comfy/multigpu.py").exists(), reason="an older ComfyUI")
def test_benchmark_samples_with_comfyuis_own_cfg_split_and_with_ours(small_sd15):
    """Only the way there: with no second GPU, ComfyUI's split is its plain sampler."""
    command = [sys.executable, "-c", COMPARE, small_sd15]
    printed = subprocess.check_output(command, cwd=ROOT, text=True, timeout=600)
    assert re.findall(r"measured +(\S+): .* times", printed) == ["ComfyUI's", "Distri's"]
