"""scripts/gpu_check, whose checks are the tests on a real GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

GPU_CHECK = Path(__file__).parents[4] / "scripts" / "gpu_check"


def gpu_check(section, report, **environment):
    command = [sys.executable, GPU_CHECK, "--only", section, "--output", report]
    status = subprocess.run(command, env=os.environ | environment, check=False).returncode
    return status, json.loads(report.read_text())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.timeout(500)
@pytest.mark.parametrize(
    "section", ["operations", "models", "families", "windows", "nccl", "fallback", "served"]
)
def test_on_a_gpu(section, tmp_path):
    status, report = gpu_check(section, tmp_path / "report.json")
    assert status == 0, report
    assert report["sections"][section]["findings"]


def test_without_a_gpu_the_check_fails_and_says_why(tmp_path):
    status, report = gpu_check("models", tmp_path / "report.json", CUDA_VISIBLE_DEVICES="")
    assert (status, report["ok"], list(report["sections"])) == (1, False, ["machine"])
    assert "no GPU" in report["sections"]["machine"]["failure"]
