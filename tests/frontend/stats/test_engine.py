"""What the stats and the metrics say of a loaded engine."""

import pytest

from stoker.frontend.stats.metrics import Metrics
from stoker.frontend.stats.summary import summarize
from stoker.frontend.stats.tracker import Tracker
from stoker.ipc.lifecycle import ModelDefaults
from tests.support.checkpoints import write_checkpoint
from tests.support.engine import load


@pytest.mark.parametrize(
    ("family", "flag", "is_moe", "dtype"),
    [("llama", "auto", False, "bfloat16"), ("qwen3_moe", "int8", True, "int8")],
)
def test_they_tell_of_experts_and_of_the_pools_type(tmp_path, family, flag, is_moe, dtype):
    info = load(write_checkpoint(tmp_path, family), kv_cache_dtype=flag).info
    tracker = Tracker(1)
    tracker.on_ready(info, 0.0)
    assert summarize(tracker, info, ModelDefaults(), "model", 1.0)["model"]["moe"] is is_moe
    assert f'cache_dtype="{dtype}"' in Metrics(tracker, info, "model").render().decode()
