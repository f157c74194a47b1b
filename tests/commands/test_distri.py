"""The `distri` command, as a user runs it."""

import getpass
import json
import math
import os
import shutil
import signal
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path
from unittest import mock

import diffusers
import numpy as np
import psutil
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file

from environment import ROOT
from parallel_core import Plan
from parallel_core.cli import bench, doctor, options, output, verify
from parallel_core.cli.forecast import forecast
from parallel_core.cli.generate import _default_plan
from parallel_core.cli.main import main
from parallel_core.cli.models import COMMON
from parallel_core.cli.pipeline import PipelineFolder
from parallel_core.comm import transport
from parallel_core.planning.machine import Device, Link, Machine, Speed
from parallel_core.runtime.host.pool import WorkerError
from parallel_core.runtime.host.worker_group import WorkerGroup
from support import pipelines

full = pytest.mark.full


def _tokenizer(folder):
    letters = "abcdefghijklmnopqrstuvwxyz"
    words = ["<|startoftext|>", "<|endoftext|>", *letters, *(f"{c}</w>" for c in letters)]
    folder.mkdir(exist_ok=True)
    (folder / "vocab.json").write_text(json.dumps({word: i for i, word in enumerate(words)}))
    (folder / "merges.txt").write_text("#version: 0.2\n")
    return transformers.CLIPTokenizer.from_pretrained(folder, model_max_length=77)


@pytest.fixture(scope="module")
def sd(tmp_path_factory):
    """A folder, and the pipeline that it holds."""
    base, pipe = tmp_path_factory.mktemp("command"), pipelines.build("sd")
    pipe.register_modules(tokenizer=_tokenizer(base / "words"))
    pipe.save_pretrained(base / "my model")
    return base / "my model", pipe


def generate(*arguments):
    return main(["generate", *map(str, arguments), "--devices=cpu"])


def largest_difference(path, image):
    return np.abs(np.asarray(Image.open(path), dtype=int) - np.asarray(image)).max()


def test_generate_gives_the_pipelines_own_picture(sd, tmp_path, capfd):
    folder, pipe = sd
    start, lora, path = (tmp_path / name for name in ("in.png", "a lora.safetensors", "o ut.png"))
    pipelines.picture(24, 32).save(start)
    save_file(pipelines.lora(pipe, 1), lora)
    flags = ["--plan=tp=2", "--steps=4", "--seed=3", "--resident=50", "--set=strength=0.75"]
    files = ["--image", start, "--lora", f"{lora}:0.5", "-o", path]
    assert generate(folder, "a cat", "--negative-prompt=dog", *flags, *files) == 0
    printed = capfd.readouterr()
    assert "tensor parallel 2, exact" in printed.out and printed.err.count(" 0/3 ") == 1

    pipe = diffusers.StableDiffusionImg2ImgPipeline.from_pretrained(folder)
    pipe.load_lora_weights(lora, adapter_name="a")
    pipe.set_adapters(["a"], [0.5])
    settings = {"num_inference_steps": 4, "strength": 0.75, "negative_prompt": "dog"}
    seeded = torch.Generator().manual_seed(3)
    expected = pipe("a cat", Image.open(start), generator=seeded, **settings).images[0]
    assert largest_difference(path, expected) <= 1


@full
def test_generate_writes_each_picture_of_a_batch(sd, tmp_path, capfd):
    folder, _ = sd
    flags = ["--pictures=3", "--plan=batch=2", "--steps=2", "--seed=3", "-o", tmp_path / "cat.png"]
    assert generate(folder, "a cat", *flags) == 0
    assert "batch parallel 2, exact" in capfd.readouterr().out
    pipe = diffusers.StableDiffusionPipeline.from_pretrained(folder)
    seeded = torch.Generator().manual_seed(3)
    made = pipe("a cat", num_inference_steps=2, num_images_per_prompt=3, generator=seeded).images
    for number, expected in enumerate(made, 1):
        assert largest_difference(tmp_path / f"cat-{number}.png", expected) <= 1
    assert _default_plan(pipe.unet, 2, pictures=4) == Plan(batch=2)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("", "needs a prompt"),
        ("cat --plan=tp", "Write it as patch=2,cfg=2"),
        ("cat --plan=ulysses=2", "Sequence parallel has no policy for UNet2DConditionModel"),
        ("cat --plan=tp=64", "takes 64 workers"),
        ("cat --frames=5", "Leave --frames out"),
        ("cat --plan=batch=0", "batch is 0. Use a whole number"),
        ("cat --size=0", "write pixels"),
        ("cat --set=colour=1", "takes no colour"),
        ("cat --set=guidance_scale=1 --negative-prompt=dog", "would ignore --negative-prompt"),
        ("cat --lora=absent.safetensors:2", "no file absent.safetensors"),
        ("cat --image=absent.png", "cannot be read"),
        ("cat --resident=101", "from 0 to 100"),
        ("cat -o=cat.mp4", "makes a picture"),
        ("cat -o=absent/cat.png", "a folder that you can write to"),
    ],
)
@pytest.mark.quick
def test_mistakes_are_named_before_any_worker_starts(sd, capsys, monkeypatch, flags, words):
    monkeypatch.delattr("parallel_core.cli.generate.run_on_ranks")
    assert generate(sd[0], *flags.split()) == 1
    assert words in capsys.readouterr().err


def test_values_as_json_or_as_python_writes_them():
    texts = ["false", "False", "None", ".5", "[1, 2]", "a cat", "teacache"]
    assert list(map(options.parse_value, texts)) == [False, False, None, 0.5, [1, 2], *texts[5:]]


def test_defaults_suit_a_small_pixel_model():
    with torch.device("meta"):
        assert _default_plan(diffusers.UNet2DModel(32), 8).patch == 4
    found = PipelineFolder(Path(), {"unet": []}, diffusers.DDPMPipeline)
    assert found.dtype_for(None, "bfloat16") == "float32"
    with pytest.raises(ValueError, match="cannot run in bfloat16"):
        found.dtype_for("bfloat16", "bfloat16")


@pytest.mark.parametrize("suffix", ["webp", "gif", "mp4"])
def test_a_video_has_all_its_frames(tmp_path, suffix):
    path = tmp_path / f"a video.{suffix}"
    output.write(path, [Image.new("RGB", (33, 16), (60 * i, 0, 0)) for i in range(4)], fps=8)
    if suffix == "mp4":
        with pytest.importorskip("av").open(path) as video:
            assert len(list(video.decode())) == 4
    else:
        assert Image.open(path).n_frames == 4


@full
def test_generate_makes_a_video(tmp_path):
    pipe = pipelines.build("hunyuan")
    sizes = {"hidden_size": 12, "intermediate_size": 8, "vocab_size": 60, "num_hidden_layers": 2}
    llama = transformers.LlamaModel(transformers.LlamaConfig(num_attention_heads=2, **sizes))
    clip, tokenizer = pipelines.clip(6), _tokenizer(tmp_path / "words")
    pipe.register_modules(
        text_encoder=llama, tokenizer=tokenizer, text_encoder_2=clip, tokenizer_2=tokenizer
    )
    pipe.save_pretrained(tmp_path / "model")
    flags = ["--plan=ulysses=2", "--steps=2", "--size=32x48x5", "-o", tmp_path / "cat.webp"]
    assert generate(tmp_path / "model", "a cat", *flags) == 0
    with Image.open(tmp_path / "cat.webp") as video:
        assert (video.size, video.n_frames) == ((32, 48), 5)


@full
def test_a_workers_failure_is_one_error(sd, tmp_path, capfd):
    save_file({"other.lora_A.weight": torch.ones(2, 2)}, lora := tmp_path / "other.safetensors")
    assert generate(sd[0], "cat", "--plan=cfg=2", "--lora", lora, "-o", tmp_path / "o.png") == 1
    printed = capfd.readouterr().err
    assert printed.count("distri: Worker") == 1 and "Traceback" not in printed
    assert "No weight of other.safetensors fits" in printed


@full
@pytest.mark.skipif(os.name == "nt", reason="Ctrl+C is sent as a signal")
@pytest.mark.parametrize("event", ["Ctrl+C", "killed parent", "killed worker"])
def test_no_process_and_no_folder_is_left(tmp_path, event):
    blocks = {"down_block_types": ["DownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2}
    unet = diffusers.UNet2DModel(32, block_out_channels=(32, 32), **blocks)
    diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()).save_pretrained(tmp_path / "model")
    flags = ["--plan=patch=2", "--devices=cpu", "--steps=999", "-o", tmp_path / "o.png"]
    command = [sys.executable, "-m", "parallel_core", "generate", tmp_path / "model", *flags]
    variables = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(
        command,
        cwd=ROOT,
        env=variables,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # even in a background job
    ) as parent:
        assert any("/999" in line for line in parent.stderr)
        children = psutil.Process(parent.pid).children()
        workers = [child for child in children if child.cmdline()[-1].endswith("main.py")]
        assert len(workers) == 2 and any(tmp_path.glob("distri-*"))
        victim = workers[1] if event == "killed worker" else parent
        victim.send_signal(signal.SIGINT if event == "Ctrl+C" else signal.SIGKILL)
        printed = parent.communicate(timeout=60)[1]
    alive = psutil.wait_procs(children, timeout=10)[1]
    assert all(worker.status() == psutil.STATUS_ZOMBIE for worker in alive)
    assert not any(tmp_path.glob("distri-*")) and "Traceback" not in printed
    assert parent.returncode == {"Ctrl+C": 130, "killed parent": -9, "killed worker": 1}[event]
    assert printed.count("was killed") == (event == "killed worker")


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """`distri` in a new environment, from a git URL. It borrows torch and diffusers from ours."""
    base = tmp_path_factory.mktemp("installed")
    source, home = base / "source", base / "an environment"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info"))
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for step in ("init -q", "add .", "commit -qm all"):
        subprocess.run([*git, *step.split()], check=True)
    venv.create(home)
    paths = sysconfig.get_paths(vars={"base": home, "platbase": home})
    Path(paths["purelib"], "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    pip = [Path(paths["scripts"], "python"), "-m", "pip", "--quiet"]
    subprocess.run([*pip, "install", f"git+{source.as_uri()}"], check=True, cwd=base)
    shutil.rmtree(source, ignore_errors=True)
    assert Path(paths["purelib"], "parallel_core/py.typed").exists()
    assert not Path(paths["purelib"], "nodes").exists()

    def distri(*arguments, code=0, **variables):
        command = [Path(paths["scripts"], "distri"), *arguments]
        run = subprocess.run(
            command, cwd=base, env=os.environ | variables, capture_output=True, text=True
        )
        assert run.returncode == code, run.stdout + run.stderr
        return run.stdout

    return distri


@full
def test_a_trained_model_by_name_on_two_workers(installed, tmp_path):
    name, path = "google/ddpm-cifar10-32", tmp_path / "picture.png"
    flags = ["--plan=patch=2,patch_mode=sync", "--steps=5", "--seed=0", "--devices=cpu"]
    assert "on cpu, cpu" in installed("generate", name, *flags, "-o", path)
    pipe, seeded = diffusers.DDPMPipeline.from_pretrained(name), torch.Generator().manual_seed(0)
    assert largest_difference(path, pipe(generator=seeded, num_inference_steps=5).images[0]) <= 1


@full
def test_doctor_reports_and_keeps_secrets(installed):
    printed = installed("doctor", "--devices=cpu", "--models", "pixart", DISTRI_SECRET="hunter2")
    for words in (
        "shared memory: passed",
        "GB/s",
        "projected",
        "PixArt-alpha    at 1024",
        "diffusers",
    ):
        assert words in printed
    assert "hunter2" not in printed and " /" not in printed


@full
def test_bench_from_the_wheel_times_the_library(installed):
    flags = ["--cpu", "--model=flux-small", "--size=64", "--repeats=1"]
    printed = installed("bench", *flags, "--plan", "ulysses=2", "ring=4096")
    figures = [line.split() for line in printed.splitlines() if line.endswith("times")]
    assert [figure[0] for figure in figures] == ["measured"] and "not run" in printed


@full
def test_doctor_goes_on_when_no_transport_works(capsys, monkeypatch):
    monkeypatch.setenv("DISTRI_TRANSPORT", "gloo")
    monkeypatch.setenv("GLOO_DEVICE_TRANSPORT", "none")
    assert main(["doctor", "--devices=cpu", "--models", "flux"]) == 1
    printed = capsys.readouterr().out
    assert "gloo: FAILED" in printed and "TFLOP/s" in printed and "by one worker" in printed


def test_errors_lose_their_paths_and_names():
    user = getpass.getuser()
    text = rf'File "/a b/c.py", {user} at C:\Users\x\y.py and /opt/z: 10.1.2.3, 3 GB/s'
    expected = "File <path>, <name> at <path> and <path>: <address>, 3 GB/s"
    assert doctor.anonymous(text) == expected


@full
@pytest.mark.parametrize(
    ("name", "billions"),
    [("sd15", 0.86), ("sdxl", 2.57), ("pixart", 0.61), ("flux", 11.9), ("hunyuan", 12.82)],
)
def test_common_models_have_their_real_sizes_and_gain_on_fast_cards(name, billions):
    weights = COMMON[name].empty(torch.bfloat16).parameters()
    assert round(sum(weight.numel() for weight in weights) / 1e9, 2) == billions
    speed = Speed(150e12, 100e12, 150e12, 900e9, 20e9, 2e-6, 20e-6)
    machine = Machine(tuple(Device(f"cuda:{i}", speed, 40e9) for i in range(2)), Link(100e9, 20e-6))
    assert 1.2 < forecast(COMMON[name], machine, torch.bfloat16, uses_graphs=True).speedup <= 2


def test_bench_has_plans_for_all_cards_and_finds_the_pack(tmp_path, capfd):
    for cards in range(2, 9):
        for kind in ((True, True), (False, False)):
            plans = map(options.parse_plan, bench.default_plans(cards, *kind))
            assert max(plan.world_size for plan in plans) == cards
    assert main(["bench", "--comfyui", str(tmp_path)]) == 1
    pack = tmp_path / "custom_nodes/my pack"
    for folder in (tmp_path / "comfy", pack / "parallel_core", pack / "benchmarks"):
        folder.mkdir(parents=True)
    script = "import os, sys; print(os.environ['COMFYUI_DIR'], *sys.argv[1:]); sys.exit(3)"
    (pack / "benchmarks/run.py").write_text(script)
    assert main(["bench", "--cpu", "--comfyui", str(tmp_path)]) == 3
    expected = f"{tmp_path} --model sdxl-small --repeats 5 --plan cfg=2 patch=2 tp=2 --cpu"
    assert expected in capfd.readouterr().out


@pytest.mark.parametrize(
    "text",
    [
        *("patch=2 cfg=2", "patch=2,cfg=2,", "Patch=2, CFG=2", " patch = 2 ; cfg = 2 "),
        *("'patch=2,cfg=2'", "patch\uff1d2\uff0ccfg\uff1d2", "cfg=2,patch=2,patch-mode=Displaced"),
        'cfg=2,patch=2,patch_mode="displaced"',
    ],
)
def test_plans_as_people_type_them(text):
    assert options.parse_plan(text) == Plan(patch=2, cfg=2)


def test_plans_with_shares_and_switches():
    expected = Plan(ring=2, shares=(2, 1.5), eight_bit=True, cache="teacache")
    assert options.parse_plan("ring=2 shares=2 : 1.5 eight_bit=True cache=TeaCache") == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("patch", "patch has no value. The fields are: tp, patch, ulysses"),
        ("pacth=2", r"no field 'pacth' \(did you mean patch\?\). The fields are: tp, patch"),
        ("ring=2,shares=2,1", "no field '1'.*,shares=2:1"),
        ("tp=2,TP=4", "tp is given twice"),
        ("tp=two", "tp is 'two'. Use a whole number"),
        (",", "it is empty"),
    ],
)
def test_plans_that_are_refused(text, message):
    with pytest.raises(ValueError, match=message):
        options.parse_plan(text)


@pytest.mark.windows
def test_verify_runs_each_split_without_gloo_or_diffusers(capsys, monkeypatch):
    monkeypatch.setenv("GLOO_DEVICE_TRANSPORT", "none")
    monkeypatch.setitem(sys.modules, "diffusers", None)
    assert main(["doctor", "--verify", "--devices=cpu"]) == 0
    printed = capsys.readouterr().out
    for words in (
        "CFG parallel",
        "Ulysses 2",
        "ring 2",
        "(sync)",
        "(displaced)",
        "tensor parallel",
    ):
        assert printed.count(words) == 2
    assert "12 of 12 passed" in printed and "shared memory: passed" in printed
    assert len(printed.splitlines()) < 40


@pytest.mark.parametrize(
    ("eager", "graphs", "replayed", "passes"),
    [
        (1, 1, 3, True),
        (1.01, 1, 3, False),
        (1, 1.01, 3, False),
        (1, math.nan, 3, False),
        (1, 1, 0, False),
    ],
)
def test_verify_fails_a_wrong_result_and_a_call_that_was_not_replayed(
    eager, graphs, replayed, passes
):
    exact, report = torch.ones(3), {"replayed": replayed, "eager_because": "a capture failed"}
    found = {"eager": eager * exact, "with_graphs": graphs * exact, "report": report}
    verdict = verify.judge("a split", found, exact, 1e-4, must_replay=True)
    assert verdict.passed == passes and ("a capture failed" in verdict.figures) == (not replayed)


def test_verify_goes_on_without_a_transport_that_hangs_after_its_link_test(monkeypatch):
    worker_group = WorkerGroup(mock.Mock(), mock.Mock())
    monkeypatch.setattr(transport, "nccl_version", lambda: "2.27")
    devices, report = ("cuda:0", "cuda:1"), {"replayed": 2}

    def run(worker_group, name, plan, *_):
        worker_group.pool = mock.Mock(transport=worker_group.usable_transports(devices)[0])
        if worker_group.pool.transport.backend == "nccl" and plan.world_size > plan.cfg:
            raise WorkerError("Distri worker 0 hangs")
        return {"eager": torch.ones(1), "with_graphs": torch.ones(1), "report": report}

    monkeypatch.setattr(verify, "_run", run)
    monkeypatch.setattr(worker_group, "start_early", mock.Mock())
    passed = [verdict.passed for verdict in verify.verify(worker_group, devices, torch.float16)]
    assert passed == [True, True, False, False, *[True] * 8]
    assert worker_group.pool.transport == transport.SHARED_MEMORY


@full
def test_doctor_names_the_transport_that_it_fell_back_to(capsys, monkeypatch):
    ways = [transport.Transport("NCCL", "nccl-that-is-not-there"), transport.SHARED_MEMORY]
    for module in ("cli.doctor", "runtime.host.worker_group"):
        monkeypatch.setattr(f"parallel_core.{module}.transports_for", lambda _: ways)
    monkeypatch.setitem(sys.modules, "diffusers", None)
    assert main(["doctor", "--devices=cpu"]) == 0
    printed = capsys.readouterr().out
    assert "NCCL: FAILED" in printed and "shared memory: passed" in printed
    assert printed.count("needs diffusers") == 1
