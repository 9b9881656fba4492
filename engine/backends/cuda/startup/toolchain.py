"""Points FlashInfer at a compiler. It reads these variables as it is imported, or as it builds."""

import os
import re
import shutil
import subprocess
import sysconfig
import zlib
from contextlib import suppress
from pathlib import Path

import torch

from .....ipc.errors import StartupError

INSTALL_EXTRA = "install Stoker's `cuda` extra: `pip install '.[cuda]'` in a clone"
WHEELS = Path(torch.__file__).parents[1] / "nvidia"
FIRST_NVCC = {(10, 0): (12, 8), (10, 3): (12, 9), (11, 0): (13, 0), (12, 0): (12, 9)}  # by card


def prepare_toolchain(capability: tuple[int, int]) -> None:
    """For a card of this compute capability. Raises `StartupError` if nothing can build for it."""
    os.environ.setdefault("FLASHINFER_CUDA_ARCH_LIST", _dotted(capability))  # else: every card's
    os.environ.setdefault("FLASHINFER_USE_CUDA_NORM", "1")  # the other kind compiles per shape
    if not shutil.which("ninja"):  # as in a venv that is not activated
        os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])
    if not shutil.which(os.environ.get("CXX", "c++")):
        raise StartupError("there is no C++ compiler for its kernels; install g++")
    os.environ["CUDA_HOME"] = str(_pip_toolkit() or _system_toolkit(capability))


def _pip_toolkit() -> Path | None:
    """The toolkit from pip. It is preferred: it has torch's CUDA version, which the driver runs."""
    major = (torch.version.cuda or "").partition(".")[0]
    home = WHEELS / f"cu{major}"
    if not (home / "bin" / "nvcc").exists():
        return None
    # FlashInfer links with -lcudart and -lcuda, and the wheels have no files of those names.
    cache = Path(os.environ.get("FLASHINFER_WORKSPACE_BASE", Path.home()), ".cache", "flashinfer")
    libraries = cache / f"link-{zlib.crc32(bytes(home)):08x}"
    libraries.mkdir(parents=True, exist_ok=True)
    (libraries / "libcuda.so").touch()  # our modules call nothing in it
    with suppress(FileExistsError):
        (libraries / "libcudart.so").symlink_to(home / "lib" / f"libcudart.so.{major}")
    _add_flags("FLASHINFER_EXTRA_LDFLAGS", f"-L{libraries} -Wl,-rpath,{home / 'lib'}")
    return home


def _system_toolkit(capability: tuple[int, int]) -> Path:
    home = Path(os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or _toolkit_on_path())
    nvcc = home / "bin" / "nvcc"
    if not nvcc.exists():
        raise StartupError(f"there is no nvcc to build its kernels; {INSTALL_EXTRA}")
    needed = max((first for card, first in FIRST_NVCC.items() if card <= capability), default=())
    release = re.search(r"release (\d+)\.(\d+)", _output_of(nvcc, "--version"))
    if release and (found := (int(release[1]), int(release[2]))) < needed:
        raise StartupError(
            f"a GPU of compute capability {_dotted(capability)} needs nvcc {_dotted(needed)} or "
            f"later, and {nvcc} is {_dotted(found)}; {INSTALL_EXTRA}"
        )
    if not (home / "include" / "cublasLt.h").exists():  # torch's own wheels bring the headers
        for header in WHEELS.glob("*/include/cublasLt.h"):
            _add_flags("FLASHINFER_EXTRA_CUDAFLAGS", f"-isystem {header.parent}")
    return home


def _toolkit_on_path() -> Path:
    """Asks nvcc, since the one on the PATH may be a script far from its toolkit."""
    if not (nvcc := shutil.which("nvcc")):
        return Path("/usr/local/cuda")
    steps = _output_of(nvcc, "--dryrun", "-E", "-x", "cu", os.devnull)
    top = re.search(r"^#\$ TOP=(.+)$", steps, re.MULTILINE)
    return Path(top[1]).resolve() if top else Path(nvcc).parents[1]


def _output_of(*command: str | Path) -> str:
    return subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False
    ).stdout


def _add_flags(variable: str, flags: str) -> None:
    if flags not in (given := os.environ.get(variable, "")):
        os.environ[variable] = f"{given} {flags}".strip()


def _dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))
