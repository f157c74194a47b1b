"""What users store and install: node interfaces and the wheel."""

import re
import shutil
import subprocess
import sys
import zipfile
from importlib.metadata import requires

import pytest
from packaging.requirements import Requirement
from safetensors.torch import load_file

import random_models
from environment import ROOT, comfyui_dir

PATCH = ["degree", "mode", "warmup_steps"]
KSAMPLER = "model seed steps cfg sampler_name scheduler positive negative latent_image denoise"
# Saved workflows hold these names, and the widgets' values in this order.
INTERFACE = {
    "DistriLoadModel": ("Distri Load Model", ["model_name", "weight_dtype"], "MODEL CLIP VAE"),
    "DistriAutoParallel": ("Distri Auto Parallel", ["model", "allow_approximate"], "MODEL"),
    "DistriVAEDecode": ("Parallel VAE Decode", ["samples", "vae", "degree"], "IMAGE"),
    "DistriSetTPDegree": ("Set TP Degree", ["model", "degree"], "MODEL"),
    "DistriSetPatchParallel": ("Set Patch Parallel", ["model", *PATCH], "MODEL"),
    "DistriSetSequenceParallel": (
        "Set Sequence Parallel",
        ["model", "ulysses_degree", "ring_degree"],
        "MODEL",
    ),
    "DistriSetCFGParallel": ("Set CFG Parallel", ["model", "enabled"], "MODEL"),
    "DistriFeatureCache": (
        "Set Feature Cache",
        ["model", "method", "threshold", "interval", "order"],
        "MODEL",
    ),
    "DistriOffload": ("Set Offload", ["model", "resident_percent"], "MODEL"),
    "DistriDevices": ("Set Devices", ["model", "devices"], "MODEL"),
    "DistriPatchParallelSampler": ("Patch-Parallel Sampler", KSAMPLER.split() + PATCH, "LATENT"),
}
OPTIONAL = {
    "DistriSetPatchParallel": ["eight_bit"],
    "DistriSetSequenceParallel": ["eight_bit"],
    "DistriFeatureCache": ["per_block"],
    "DistriDevices": ["shares"],
    "DistriVAEDecode": ["devices"],
}


@pytest.mark.parametrize("name", INTERFACE)
def test_node_interface(studio, name):
    node = studio.server.request(f"/object_info/{name}")[name]
    title, inputs, outputs = INTERFACE[name]
    assert (node["display_name"], node["category"]) == (title, "Distri")
    assert (node["input_order"]["required"], node["output"]) == (inputs, outputs.split())
    assert node["input_order"].get("optional", []) == OPTIONAL.get(name, [])
    entries = node["input"]["required"] | node["input"].get("optional", {})
    assert node["description"] and all(options["tooltip"] for _, options in entries.values())
    page = studio.server.request(f"/extensions/my-distri.v2/docs/{name}.md")
    assert page.decode().startswith(f"# {title}")


SCRIPT = """
import sys, torch
from parallel_core import Plan, parallelize
assert "site" in sys.modules["parallel_core"].__file__
assert not {"comfy", "diffusers"} & sys.modules.keys()
from diffusers import UNet2DModel

torch.manual_seed(0)
unet = UNet2DModel(block_out_channels=(32, 32), down_block_types=["AttnDownBlock2D"] * 2,
                   up_block_types=["AttnUpBlock2D"] * 2).eval()
x = torch.randn(1, 3, 10, 6)
expected = unet(x, 5).sample
split = parallelize(unet, Plan(patch=2))
torch.testing.assert_close(split(x, 5).sample, expected, atol=1e-4, rtol=0)
print("equal on rank", torch.distributed.get_rank())
"""


def test_wheel_is_the_library_alone_and_runs_under_torchrun(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info"))
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "-w", tmp_path, source], check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    library, metadata = sorted((tmp_path / "site").iterdir(), reverse=True)
    assert library.name == "parallel_core"
    assert (library / "py.typed").is_file()
    assert "distri = parallel_core.cli" in (metadata / "entry_points.txt").read_text()
    assert "Requires-Dist: torch" not in (metadata / "METADATA").read_text(encoding="utf-8")

    (tmp_path / "site/script.py").write_text(SCRIPT)
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [sys.executable, *torchrun, "--nproc-per-node=2", "site/script.py"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert run.stdout.count("equal on rank") == 2, run.stderr


def test_the_requirements_can_move_no_package_that_comfyui_needs():
    """pip moves a package only for a bound that it breaks, directly or through a dependency."""

    def listed(file):
        lines = (line.partition("#")[0].strip() for line in file.read_text().splitlines())
        return {r.name.lower(): r for r in map(Requirement, filter(None, lines))}

    comfyuis = listed(comfyui_dir() / "requirements.txt")
    for name, ours in listed(ROOT / "requirements.txt").items():
        if name in comfyuis:
            assert not ours.specifier or ours.specifier == comfyuis[name].specifier
        else:
            assert not [line for line in requires(name) or () if "extra ==" not in line], name


def test_the_registrys_archive_runs_no_pip_and_no_code_from_strings(tmp_path):
    git = ["git", "--git-dir", tmp_path, "--work-tree", ROOT]
    subprocess.run(["git", "init", "--quiet", "--bare", tmp_path], check=True)
    ignoring = ["--exclude-from=.comfyignore", "--exclude-from=.gitignore", "--exclude=/.cache"]
    files = subprocess.check_output(
        [*git, "ls-files", "--others", *ignoring], cwd=ROOT, text=True
    ).split()
    assert {"__init__.py", "requirements.txt", "web/distri.js", "scripts/run_workflow.py"} < {
        *files
    }
    for file in (ROOT / name for name in files if name.endswith(".py")):
        assert not re.search(r"""(?<![\w.])(eval|exec)\(|["']pip["']""", file.read_text()), file


def test_benchmarks_quick_weights_have_the_usual_scales(tmp_path):
    quick = load_file(
        random_models.write_model_quickly(tmp_path / "quick.safetensors", "sd3-small")
    )
    usual = random_models.random_weights(random_models.build("sd3-small").state_dict())
    assert {name: w.shape for name, w in quick.items()} == {n: w.shape for n, w in usual.items()}
    for name, weight in usual.items():
        assert 0.6 < quick[name].float().norm() / weight.float().norm() < 1.3, name


def test_entry_file_imports_without_comfyui():
    code = "import runpy, sys; print(runpy.run_path(sys.argv[1])['NODE_CLASS_MAPPINGS'])"
    assert (
        subprocess.check_output([sys.executable, "-c", code, ROOT / "__init__.py"]).strip() == b"{}"
    )


def benchmark(*options):
    command = [sys.executable, ROOT / "benchmarks/run.py", "--cpu", *options]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_benchmark_counts_the_traffic_of_full_sdxl():
    printed = benchmark("--count-only", "--model=sdxl", "--size=1024", "--plan=patch=2")
    # Half the keys and values of 10 layers of 4096 x 640 and 60 of 1024 x 1280, for two prompts.
    stale_bytes = (10 * 4096 * 640 + 60 * 1024 * 1280) * 2 * 2
    assert f"{stale_bytes / 1e6:.1f} MB in 8 background" in printed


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
    own_split.compare(stock, source, report.Workload(family, (8, 8)), 1)
"""


@pytest.mark.full
@pytest.mark.skipif(not (comfyui_dir() / "comfy/multigpu.py").exists(), reason="an older ComfyUI")
def test_benchmark_samples_with_comfyuis_own_cfg_split_and_with_ours(small_sd15):
    """Only the way there: with no second GPU, ComfyUI's split is its plain sampler."""
    command = [sys.executable, "-c", COMPARE, small_sd15]
    printed = subprocess.check_output(command, cwd=ROOT, text=True, timeout=600)
    assert re.findall(r"measured +(\S+): .* times", printed) == ["ComfyUI's", "Distri's"]
