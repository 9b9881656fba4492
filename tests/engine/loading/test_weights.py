"""What is checked before a weight is loaded."""

import json

import pytest

from stoker.engine.backends.reference.backend import needs
from stoker.engine.hardware import host
from stoker.engine.loading import weights
from stoker.engine.loading.rank_setup import RankSetup
from stoker.ipc.errors import StartupError
from stoker.ipc.settings import EngineSettings, Placement
from stoker.scripts.dev.gpu.shapes import QWEN3_30B_A3B

GB = 10**9


def test_replicas_that_start_together_do_not_each_count_on_the_whole_host(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps(QWEN3_30B_A3B))
    settings = EngineSettings(model_path=str(tmp_path), dummy_weight=True, moe_strategy="offload")
    monkeypatch.setattr(RankSetup, "free_memory", lambda _: 24 * GB)
    monkeypatch.setattr(host, "free_memory", lambda: 90 * GB)
    monkeypatch.setattr(host, "total_memory", lambda: 96 * GB)
    monkeypatch.setattr(weights, "build_model", lambda *_: None)

    def load(count):
        placement = Placement(dp_size=count, local_count=count)
        setup = RankSetup.read(settings, placement, "cuda", lambda *_: None)
        return weights.load_weights(setup, None, needs)[1]

    assert load(1).on_host.num_bytes > 50 * GB
    with pytest.raises(StartupError, match=r"58\.0 GB of host memory for each rank, but 48\.0 GB"):
        load(2)
