"""What users install: the wheel, the requirements and the Registry's archive."""

import re
import shutil
import subprocess
import sys
import zipfile
from importlib.metadata import requires

from packaging.requirements import Requirement

from environment import ROOT, comfyui_dir
from support.templates import NAMES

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
    assert {f"workflows/{name}.{kind}" for name in NAMES for kind in ("json", "jpg")} < {*files}
    for file in (ROOT / name for name in files if name.endswith(".py")):
        assert not re.search(r"""(?<![\w.])(eval|exec)\(|["']pip["']""", file.read_text()), file


def test_entry_file_imports_without_comfyui():
    code = "import runpy, sys; print(runpy.run_path(sys.argv[1])['NODE_CLASS_MAPPINGS'])"
    assert (
        subprocess.check_output([sys.executable, "-c", code, ROOT / "__init__.py"]).strip() == b"{}"
    )


def test_the_command_runs_in_a_python_that_does_not_search_the_current_folder():
    """`-I` does that, as the `._pth` file of the portable ComfyUI's Python does."""
    command = [sys.executable, "-I", "parallel_core", "--help"]
    assert "doctor" in subprocess.check_output(command, cwd=ROOT, text=True)
