"""Windows' builds of Python, torch and ComfyUI's packages, run by Wine from `.cache/wine`.

The pack then takes its Windows branches for pipes, processes, mappings and paths. Wine shows
nothing of CUDA, the commit limit or speed.
"""

import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path, PureWindowsPath

from environment import CACHE, ROOT

_FOLDER = CACHE / "wine"
_PYTHON = _FOLDER / "python" / "python.exe"
_PREFIX = _FOLDER / "prefix"
_COMPILER = "x86_64-w64-mingw32-gcc"
_DEBIAN_PACKAGES = ("wine", "wine64", "gcc-mingw-w64-x86-64-win32")
# These have no Windows build, or the tests that run there do not need them.
_LEFT_OUT = re.compile(r"nvidia-|cuda|triton|mypy|ruff|playwright|librt|ast.serialize", re.I)
# Extensions that are written in Rust take random numbers from this function, which Wine 8 lacks.
_RANDOM_SOURCE = """
#include <windows.h>
#include <ntsecapi.h>
__declspec(dllexport) BOOL WINAPI ProcessPrng(BYTE *out, SIZE_T n) { return RtlGenRandom(out, n); }
"""


def run(*arguments: str) -> int:
    """Run Windows' Python with `arguments`, after setting it up if need be. Returns its status."""
    _ensure_programs()
    try:
        _ensure_python()
        _ensure_packages()
        _ensure_prefix()
    except subprocess.CalledProcessError as error:
        raise SystemExit(
            f"{error.cmd[0]} failed, for the reason above. Run this command again to retry."
        ) from None
    # Under Wine, Python starts only if its standard streams are pipes.
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    command = ["wine", str(_PYTHON), *arguments]
    python = subprocess.Popen(command, cwd=ROOT, env=_variables(), **pipes)  # type: ignore[call-overload]
    relay = subprocess.Popen(["cat"], stdin=python.stdout)
    try:
        return python.wait()
    finally:
        subprocess.call(["wineserver", "--kill"], env=_variables())  # only this prefix's processes
        relay.wait()


def _variables() -> dict[str, str]:
    variables = {name: value for name, value in os.environ.items() if name != "GLOO_SOCKET_IFNAME"}
    variables.pop("PYTHONDONTWRITEBYTECODE", None)  # or every worker would compile torch again
    if comfyui := variables.get("COMFYUI_DIR"):
        variables["COMFYUI_DIR"] = _windows_path(Path(comfyui))
    return variables | {
        "WINEPREFIX": str(_PREFIX),
        "WINEDEBUG": "-all",
        # Wine must not offer to install Mono and Gecko, and its own C runtime is incomplete.
        "WINEDLLOVERRIDES": "mscoree=;mshtml=;ucrtbase=n,b",
        "KMP_AFFINITY": "disabled",  # Wine 8 cannot answer what Intel's OpenMP asks about NUMA
    }


def _windows_path(path: Path) -> str:
    return str(PureWindowsPath("Z:/", *path.resolve().parts[1:]))


def _ensure_programs() -> None:
    if sys.platform != "linux" or platform.machine() != "x86_64":
        raise SystemExit("--windows needs Windows, or Linux on x86-64 for Wine.")
    if not (_PYTHON.exists() or shutil.which("micromamba")):
        raise SystemExit("--windows takes Windows' Python from conda-forge. Install micromamba.")
    if shutil.which("wine") and shutil.which(_COMPILER):
        return
    install = ["apt-get", "install", "-y", "-qq", "--no-install-recommends", *_DEBIAN_PACKAGES]
    can_install = os.geteuid() == 0 and shutil.which("apt-get")
    if not can_install or subprocess.call(["apt-get", "update", "-qq"]) or subprocess.call(install):
        raise SystemExit(
            "--windows needs Wine and MinGW's gcc. On Debian or Ubuntu, install them with: "
            f"sudo apt-get install {' '.join(_DEBIAN_PACKAGES)}"
        )


def _ensure_python() -> None:
    if not _PYTHON.exists():
        print(f"Making a Windows environment in {_FOLDER}. This takes minutes, once.", flush=True)
        version = "python={}.{}".format(*sys.version_info)
        where = ["--prefix", str(_PYTHON.parent), "--platform", "win-64", "-c", "conda-forge"]
        subprocess.run(["micromamba", "create", "--quiet", "--yes", *where, version], check=True)


def _ensure_packages() -> None:
    """Install the Windows build of each package that the running Python has."""
    pip, site, stamp = [sys.executable, "-m", "pip"], _FOLDER / "site", _FOLDER / "installed.txt"
    frozen = subprocess.check_output([*pip, "list", "--format=freeze"], text=True).split()
    pins = [pin.partition("+")[0] for pin in frozen if not _LEFT_OUT.match(pin)]
    pins.append("colorama")  # pytest and tqdm need it on Windows alone
    if stamp.exists() and stamp.read_text().split() == pins:
        return
    shutil.rmtree(site, ignore_errors=True)
    options = ["--quiet", "--no-deps", "--only-binary=:all:", "--platform=win_amd64"]
    subprocess.run([*pip, "install", *options, "--target", str(site), *pins], check=True)
    link = _PYTHON.parent / "Lib" / "site-packages" / "distri.pth"
    link.write_text(f"import site; site.addsitedir({_windows_path(site)!a})\n")
    stamp.write_text("\n".join(pins))


def _ensure_prefix() -> None:
    library = _PREFIX / "drive_c" / "windows" / "system32" / "bcryptprimitives.dll"
    if not library.exists():
        quiet = {"env": _variables(), "capture_output": True}
        subprocess.run(["wine", "winecfg", "-v", "win10"], check=True, **quiet)  # type: ignore[call-overload]
        command = [_COMPILER, "-shared", "-x", "c", "-", "-ladvapi32", "-o", str(library)]
        subprocess.run(command, input=_RANDOM_SOURCE, text=True, check=True)
