"""What is said of a card that is not used, on machines that are played by stand-ins."""

import ctypes
import os
from types import SimpleNamespace

import pytest
import torch

from stoker.engine.hardware import driver
from stoker.engine.hardware.device import choose_device, use_expandable_segments
from stoker.ipc.errors import StartupError
from stoker.ipc.settings import EngineSettings, Placement


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def make(driver_cuda=13000, status=0, torch_cuda="13.0", capability=(9, 0), vendor="0x10de"):
        def library(name):
            if not driver_cuda:
                raise OSError(name)
            return SimpleNamespace(
                cuDriverGetVersion=lambda out: setattr(out._obj, "value", driver_cuda),
                cuInit=lambda _: status,
                cuGetErrorString=lambda _, out: setattr(out._obj, "value", b"mismatch"),
            )

        card = tmp_path / "0000:01:00.0"
        card.mkdir()
        (card / "vendor").write_text(f"{vendor}\n")
        (card / "class").write_text("0x030200\n")
        monkeypatch.setattr(driver, "PCI_DEVICES", tmp_path)
        monkeypatch.setattr(driver, "_driver_version", lambda: "550.54.15" * bool(driver_cuda))
        monkeypatch.setattr(ctypes, "CDLL", library)
        monkeypatch.setattr(torch.version, "cuda", torch_cuda)
        for name, value in {
            "is_available": driver_cuda >= 13000 and not status,
            "device_count": 1,
            "get_device_capability": capability,
            "get_device_name": "Tesla V100",
            "get_arch_list": ["sm_75", "sm_90a", "compute_120"],
            "set_device": None,
        }.items():
            monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)

    return make


def choose(**settings):
    return choose_device(EngineSettings(model_path="", **settings), Placement())


def test_a_sound_card_is_used(machine):
    machine()
    assert choose() == ("cuda", "")


def test_a_machine_without_a_card_hears_nothing_of_one(machine):
    machine(driver_cuda=0, vendor="0x8086")
    assert choose() == choose(device="cpu") == ("cpu", "")


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ({"driver_cuda": 12040}, r"550\.54\.15 supports CUDA 12\.4.* install nvidia-driver-580"),
        ({"driver_cuda": 0}, "no NVIDIA driver.*--gpus all"),
        ({"torch_cuda": None}, "torch has no CUDA; run `pip install"),
        ({"status": 100}, "CUDA_VISIBLE_DEVICES='' leaves no GPU"),
        ({"status": 803}, r"'mismatch' \(error 803\)"),
        ({"capability": (7, 0)}, r"V100 has compute capability 7\.0.* needs 7\.5"),
    ],
)
def test_an_unusable_card_is_named_with_its_cure(machine, monkeypatch, fault, words):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    machine(**fault)
    with pytest.raises(StartupError, match=words) as refusal:
        choose(device="cuda")
    reason = str(refusal.value).removeprefix("cuda was asked for, but ")
    assert choose() == ("cpu", f"the GPU is not used: {reason}")


def test_a_device_that_cannot_be_read_does_not_stop_the_start(machine, tmp_path):
    machine(driver_cuda=0, vendor="0x8086")
    (tmp_path / "0000:02:00.0").mkdir()
    assert choose() == ("cpu", "")


def test_a_card_that_a_flag_leaves_idle_is_named(machine):
    machine()
    assert "-ngl 0" in choose(device="cpu").slowdown


@pytest.mark.parametrize(
    ("given", "result"),
    [
        ({}, {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}),
        ({"PYTORCH_ALLOC_CONF": "a:1"}, {"PYTORCH_ALLOC_CONF": "a:1,expandable_segments:True"}),
        ({"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:False"}, {}),
    ],
)
def test_segments_are_expandable_unless_the_operator_says_otherwise(monkeypatch, given, result):
    monkeypatch.setattr(os, "environ", dict(given))
    use_expandable_segments()
    assert os.environ == given | result
