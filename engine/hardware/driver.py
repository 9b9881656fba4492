"""Finds out why torch cannot use this machine's NVIDIA card, and what would cure it."""

import ctypes
import os
import shutil
import subprocess
from contextlib import suppress
from functools import cache
from pathlib import Path

PCI_DEVICES = Path("/sys/bus/pci/devices")
NVIDIA, DISPLAY_CLASS = "0x10de", "0x03"
FIRST_DRIVER = {12: 525, 13: 580}  # by CUDA's major version
NO_DEVICE = 100  # a status of cuInit


def has_card() -> bool:
    """Whether there is an NVIDIA card, usable or not. Under WSL only nvidia-smi sees it."""
    for device in PCI_DEVICES.glob("*"):
        with suppress(OSError):  # a sandbox may hide these files
            vendor, kind = ((device / name).read_text() for name in ("vendor", "class"))
            if vendor.startswith(NVIDIA) and kind.startswith(DISPLAY_CLASS):
                return True
    return bool(_driver_version())


def gpu_obstacle(index: int) -> str | None:
    """Why torch cannot run on this GPU, or None. Without a driver, torch is not imported."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return (
            "there is no NVIDIA driver (libcuda.so.1); install it, or start the container with "
            "`--gpus all`"
        )

    import torch

    if not torch.version.cuda:
        release = torch.__version__.partition("+")[0]
        return (
            "this build of torch has no CUDA; run "
            f"`pip install --force-reinstall torch==={release}`"
        )
    if not torch.cuda.is_available():
        return _why_unavailable(driver, torch.version.cuda)
    if index >= torch.cuda.device_count():
        return None  # the caller counts the GPUs
    major, minor = torch.cuda.get_device_capability(index)
    built = [int(name.partition("_")[2].rstrip("af")) for name in torch.cuda.get_arch_list()]
    if 10 * major + minor < (oldest := min(built, default=0)):
        return (
            f"the {torch.cuda.get_device_name(index)} has compute capability {major}.{minor}, and "
            f"this build of torch needs {oldest / 10}; install a torch built for an older CUDA"
        )
    return None


def _why_unavailable(driver: ctypes.CDLL, torch_cuda: str) -> str:
    version, needed = ctypes.c_int(), int(torch_cuda.partition(".")[0])
    driver.cuDriverGetVersion(ctypes.byref(version))
    major, minor = version.value // 1000, version.value % 1000 // 10
    if 0 < major < needed:
        first = FIRST_DRIVER[needed]
        name = f"NVIDIA driver {_driver_version()}".strip()
        return (
            f"the {name} supports CUDA {major}.{minor}, but torch is built for CUDA {torch_cuda}, "
            f"which needs driver {first} or later; on Ubuntu, run "
            f"`sudo apt install nvidia-driver-{first}` and reboot"
        )
    status, words = driver.cuInit(0), ctypes.c_char_p(b"")
    driver.cuGetErrorString(status, ctypes.byref(words))
    if status == NO_DEVICE and (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return f"CUDA_VISIBLE_DEVICES={visible!r} leaves no GPU visible; unset it"
    return (
        f"the NVIDIA driver says {(words.value or b'').decode()!r} (error {status}); see that "
        "`nvidia-smi` lists the card, and reboot if the driver was updated"
    )


@cache
def _driver_version() -> str:
    """Empty if nvidia-smi lists no card."""
    if not shutil.which("nvidia-smi"):
        return ""
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    done = subprocess.run(query, capture_output=True, text=True, check=False)
    return "" if done.returncode else done.stdout.partition("\n")[0].strip()
