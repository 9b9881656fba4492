"""The choice of the back end, and what start-up says when it cannot be had."""

import sys
from dataclasses import replace

import pytest
import torch

from stoker.engine import load
from stoker.engine.backends.cuda import readiness
from stoker.engine.backends.reference import backend as reference
from stoker.ipc.errors import StartupError
from stoker.ipc.settings import Placement

pytestmark = pytest.mark.usefixtures("gpu")

SMALL = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 1}


@pytest.fixture(autouse=True)
def _few_programs(gpu, monkeypatch):
    monkeypatch.setattr("stoker.engine.backends.cuda.kernels.rotary.MANY_ROWS", 2)


def obstacle(blueprint):
    return readiness.obstacle(blueprint, torch.float16)


def test_a_sound_installation_passes_and_reports_its_builds(blueprint):
    reports = []
    model = replace(blueprint(config=SMALL), report=lambda *report: reports.append(report))
    assert obstacle(model) is None
    assert reports == [("building FlashInfer modules", done, 4) for done in range(5)]


def test_windows_and_fp8_get_their_modules_built_and_checked(blueprint):
    config = SMALL | {"num_hidden_layers": 2, "sliding_window_pattern": 2}
    reports = []
    model = blueprint("gemma3_text", config, kv_cache_dtype="fp8")
    assert obstacle(replace(model, report=lambda *report: reports.append(report))) is None
    assert reports[-1][1:] == (5, 5)


@pytest.mark.parametrize("merge", [lambda *_: None, lambda v, *_: v.fill_(torch.nan)])
def test_wrong_attention_is_an_obstacle(blueprint, monkeypatch, merge):
    monkeypatch.setattr("flashinfer.merge_state_in_place", merge)
    assert "differs from the reference" in obstacle(blueprint(config=SMALL))


def test_a_missing_flashinfer_is_an_obstacle(blueprint, monkeypatch):
    monkeypatch.setitem(sys.modules, "flashinfer", None)
    assert "`cuda` extra" in obstacle(blueprint())


def test_a_failed_build_is_told_by_its_first_error(blueprint, monkeypatch):
    def build():
        raise RuntimeError("Ninja build failed.\n[1/2] nvcc\nnorm.cu: fatal error: no header\nstop")

    monkeypatch.setattr("flashinfer.norm.get_norm_module", build)
    assert obstacle(blueprint()).endswith("RuntimeError: norm.cu: fatal error: no header")


@pytest.mark.parametrize(
    ("config", "words"), [({"head_dim": 96}, "is 96"), ({"intermediate_size": 100}, "width, 100")]
)
def test_a_shape_that_flashinfer_would_get_wrong_is_an_obstacle(blueprint, config, words):
    assert words in obstacle(blueprint(config=config))


def test_an_old_card_is_an_obstacle(blueprint, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    assert "this GPU has 7.5" in obstacle(blueprint())


@pytest.fixture
def choose(blueprint, monkeypatch):
    """Which back end `load_runner` picks on a GPU."""
    monkeypatch.setattr(load, "choose_device", lambda *_: "cuda")
    monkeypatch.setattr("stoker.engine.backends.cuda.backend.load", lambda _: "cuda")
    monkeypatch.setattr(reference, "load", lambda _: "reference")

    def choose(backend, reason):
        monkeypatch.setattr(readiness, "obstacle", lambda _: reason)
        return load.load_runner(blueprint(backend=backend).settings, Placement(), print)

    return choose


@pytest.mark.parametrize("backend", ["auto", "cuda", "reference"])
def test_a_gpu_gets_the_cuda_back_end_unless_told_otherwise(choose, backend, caplog):
    assert choose(backend, None) == backend.replace("auto", "cuda")
    assert not caplog.text


def test_auto_falls_back_loudly(choose, caplog):
    assert choose("auto", "no nvcc") == "reference"
    assert [record.levelname for record in caplog.records] == ["WARNING"]
    assert "no nvcc" in caplog.text


def test_asking_for_cuda_stops_with_the_reason(choose):
    with pytest.raises(StartupError, match="no nvcc"):
        choose("cuda", "no nvcc")


def test_an_obstacle_on_another_rank_counts(choose, monkeypatch):
    monkeypatch.setattr(load.Blueprint, "least_of_ranks", lambda *_: 0)
    with pytest.raises(StartupError, match="another rank"):
        choose("cuda", None)


def test_speculation_is_refused(blueprint):
    from stoker.engine.backends.cuda import backend

    with pytest.raises(StartupError, match="--speculation ngram"):
        backend.load(blueprint(config=SMALL, speculation="ngram"))


def test_running_out_of_memory_names_the_flags_to_lower(blueprint, monkeypatch):
    from stoker.engine.backends.cuda import backend

    def launch(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(backend.CudaRunner, "launch", launch)
    with pytest.raises(StartupError, match="lower --max-prefill-length"):
        backend.load(blueprint(config=SMALL, cuda_graph_max_bs=0))


@pytest.mark.parametrize(
    ("limit", "sizes"),
    [(0, []), (1, [1]), (5, [1, 2, 4, 5]), (100, [1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 100])],
)
def test_graphs_reach_exactly_to_the_limit(limit, sizes):
    from stoker.engine.backends.cuda.backend import graph_sizes

    assert graph_sizes(limit) == sizes
