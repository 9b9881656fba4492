"""The `cuda` extra as users get it, with no card and no CUDA toolkit but its own.

It takes 7 GB and, the first time, about an hour of a core. Both are kept in build/cuda-extra.
"""

import json
import os
import re
import subprocess
import sys
import tomllib
from importlib.metadata import version

import pytest

from tests.support.server import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]

HOME = ROOT / "build" / "cuda-extra"
PYTHON = HOME / "venv" / "bin" / "python"
LOCK = ROOT / "requirements.lock"
SOURCE = ROOT / "build" / "source" / "stoker"


@pytest.fixture(scope="module")
def installed():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    cuda_torch = f"torch==={version('torch').partition('+')[0]}"  # == would also take a CPU build
    wanted = [cuda_torch, *project["dependencies"], *project["optional-dependencies"]["cuda"]]
    subprocess.run([sys.executable, "-m", "venv", HOME / "venv"], check=True)
    subprocess.run(
        [PYTHON, "-m", "pip", "install", "-q", "--no-compile", "-c", LOCK, *wanted], check=True
    )
    SOURCE.parent.mkdir(exist_ok=True)
    if not SOURCE.exists():
        SOURCE.symlink_to(ROOT)


def run(function, *arguments, **environment):
    """One of tests/support/real_flashinfer.py, in the extra's environment. Returns its result."""
    ours = {name: value for name, value in os.environ.items() if "CUDA" not in name}
    ours |= {"FLASHINFER_WORKSPACE_BASE": str(HOME), "PYTHONPATH": f"{SOURCE.parent}:{ROOT}"}
    command = [PYTHON, "-m", "tests.support.real_flashinfer", function, json.dumps(arguments)]
    done = subprocess.run(command, env=ours | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads(done.stdout.splitlines()[-1])


def test_the_lock_pins_all_that_the_extra_installs(installed):
    def names(text):
        return {re.sub(r"[-_.]", "-", line.partition("==")[0].lower()) for line in text.split()}

    frozen = subprocess.check_output([PYTHON, "-m", "pip", "freeze"], text=True)
    assert names(frozen) - names(LOCK.read_text()) == set()


@pytest.mark.parametrize(
    ("capability", "head_dim", "kv_dtype", "windows", "cap"),
    [
        *[((9, 0), d, kv, [None, 3], 0) for kv in ("auto", "fp8") for d in (128, 64, 256)],
        ((9, 0), 256, "auto", [None, 3], 50),
        ((9, 0), 512, "auto", [None], 0),
        ((12, 0), 128, "auto", [None], 0),
    ],
    ids=str,
)
def test_the_modules_build_and_load(
    installed, tmp_path, capability, head_dim, kv_dtype, windows, cap
):
    broken = tmp_path / "bin" / "nvcc"  # as a machine's own toolkit, which must not be used
    broken.parent.mkdir()
    broken.touch(0o755)
    elsewhere = {"CUDA_HOME": str(tmp_path), "PATH": f"{broken.parent}:/usr/bin:/bin"}
    built = run("build", capability, head_dim, kv_dtype, windows, cap, **elsewhere)
    assert len(built["libraries"]) == len(windows) + 3  # the norms and two gates
    assert built["progress"] == sorted(built["progress"])
    for library in built["libraries"]:
        assert f"/{capability[0]}{capability[1]}" in library
        needed = subprocess.check_output(
            ["nm", "--dynamic", "--undefined-only", library], text=True
        )
        assert not re.findall(r" cu[A-Z]\w+", needed), "it calls the driver, which is not linked"


@pytest.mark.parametrize("num_sms", [108, 132, 170])  # an A100, an H100 and an RTX 5090
@pytest.mark.parametrize(
    "heads",
    [(32, 8, 128), (64, 8, 128), (28, 4, 128), (5, 1, 128), (14, 2, 64), (4, 1, 256), (32, 4, 512)],
    ids=str,
)
def test_the_real_planner_takes_our_layouts(installed, tmp_path, heads, num_sms):
    library, source = tmp_path / "no_card.so", ROOT / "tests" / "support" / "no_card.c"
    compiler = ["cc", "-shared", "-fPIC", f"-DNUM_SMS={num_sms}", source, "-o", library]
    subprocess.run(compiler, check=True)
    seen = run("plan", heads, num_sms, LD_PRELOAD=str(library))
    assert seen["levels"] == ["chunks", "decodes", "recent_chunks", "recent_decodes", "shared"]
    assert seen["parts_of_a_long_row"] * heads[1] >= num_sms
