import subprocess
import sys

import numpy as np
import pytest

from stoker.engine.backends.cpu import selection
from stoker.engine.backends.cpu._native import instruction_sets
from stoker.ipc.errors import StartupError
from tests.support.checkpoints import write_checkpoint


def test_the_fastest_set_is_chosen():
    assert selection.choose_instruction_set() == instruction_sets()[0]


def test_every_set_passes_the_check(instruction_set):
    assert selection.choose_instruction_set() == instruction_set


@pytest.mark.parametrize("wrong", [1.5, np.nan])
def test_a_set_that_computes_wrongly_is_passed_over_with_a_warning(monkeypatch, caplog, wrong):
    answers = {"amx": wrong, "avx512": 1.001, "portable": 1.0}
    monkeypatch.setattr(selection, "instruction_sets", lambda: list(answers))
    monkeypatch.setattr(selection, "trial_logits", lambda name: np.array([answers[name]]))
    assert selection.choose_instruction_set() == "avx512"
    assert "the amx kernels differ" in caplog.text

    monkeypatch.setenv(selection.OVERRIDE, "amx")
    with pytest.raises(StartupError, match="the amx kernels differ"):
        selection.choose_instruction_set()


def test_an_unknown_set_is_refused(monkeypatch):
    monkeypatch.setenv(selection.OVERRIDE, "mmx")
    with pytest.raises(StartupError, match=r"'mmx', but this CPU runs .*portable"):
        selection.choose_instruction_set()


def test_the_back_end_needs_no_torch_and_lets_go_of_the_checkpoint(tmp_path):
    write_checkpoint(tmp_path, "qwen3", attention_bias=True)
    program = f"""
import sys, psutil
from stoker.engine.backends.load import load_runner
from stoker.ipc.settings import EngineSettings, Placement
settings = EngineSettings(model_path={str(tmp_path)!r}, device="cpu")
runner = load_runner(settings, Placement(), lambda *_: None)
assert "torch" not in sys.modules
assert not any(m.path.endswith(".safetensors") for m in psutil.Process().memory_maps())
"""
    subprocess.run([sys.executable, "-P", "-c", program], check=True)
