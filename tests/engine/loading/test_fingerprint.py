"""With dummy weights, so that only the config and the settings can tell two models apart."""

import json

import pytest

from stoker.engine.loading.fingerprint import make_kv_identity
from stoker.ipc.settings import EngineSettings
from tests.support.checkpoints import DEFAULTS, FAMILIES
from tests.support.fake_model import engine_info

YARN = {"rope_type": "yarn", "factor": 4.0}
FACTORS = {"rope_type": "factors", "factors": [1.0] * 31 + [8.0]}


@pytest.fixture
def fingerprint(tmp_path):
    def of(family, fields=(), **settings):
        config = DEFAULTS | {"model_type": family} | FAMILIES.get(family, {}) | dict(fields)
        (tmp_path / "config.json").write_text(json.dumps(config))
        engine = EngineSettings(model_path=str(tmp_path), dummy_weight=True, **settings)
        return make_kv_identity(engine, engine_info()).fingerprint

    return of


def test_whatever_changes_the_kv_changes_the_fingerprint(fingerprint):
    yarns = [
        {"factor": 2.0},
        {"beta_fast": 16},
        {"beta_slow": 2},
        {"truncate": False},
        {"attention_factor": 1},
        {"original_max_position_embeddings": 64},
    ]
    ropes = [YARN, FACTORS, FACTORS | {"factors": [2.0] * 32}, *(YARN | each for each in yarns)]
    changes = {
        "llama": [{"rope_scaling": rope} for rope in ropes],
        "mistral": [{"sliding_window": 76}, {"sliding_window": None}],
        "qwen2": [{"use_sliding_window": True, "max_window_layers": first} for first in (0, 1)],
        "qwen3": [{"use_sliding_window": True, "max_window_layers": 0}],
        "qwen3_moe": [
            {"num_experts_per_tok": 3},
            {"norm_topk_prob": False},
            {"mlp_only_layers": [0]},
        ],
        "gemma3_text": [
            {"sliding_window_pattern": 3},
            {"query_pre_attn_scalar": 64},
            {"rope_local_base_freq": 2e4},
        ],
    }
    found = [fingerprint(name, each) for name, some in changes.items() for each in [{}, *some]]
    found += [fingerprint("llama", kv_cache_dtype=dtype) for dtype in ("int8", "fp8")]
    found += [fingerprint("llama", quantization="int8")]
    assert len(set(map(str, found))) == len(found)


def test_each_part_is_spelled_as_in_stored_files(fingerprint):
    sizes = "mlp=296 heads=6 kv_heads=3 head_dim=64 bias=0 eps=1e-05"
    assert fingerprint("gemma3_text", quantization="int8", kv_cache_dtype="int8") == {
        "architecture": f"gemma3_text layers=2 hidden=168 {sizes} "
        "score_divisor=96 window=75 sliding=10",
        "weights": "random",
        "quantization": "int8 kv=int8",
        "rope": "default theta=1000000; local default theta=10000",
    }
    assert fingerprint("qwen3_moe", {"rope_scaling": YARN}) == {
        "architecture": f"qwen3_moe layers=2 hidden=160 {sizes} "
        "experts=6 top_k=2 expert_mlp=104 normalize=1 routed=11",
        "weights": "random",
        "quantization": "none",
        "rope": "yarn theta=10000 factor=4 fast=32 slow=1 truncate=1 original=2048 "
        "magnitude=1.13862944",
    }
    rope = fingerprint("llama", {"rope_scaling": FACTORS})["rope"]
    assert rope == "factors theta=10000 factor=1 crc=ac2452b6"
    qwen3 = fingerprint("qwen3", {"sliding_window": 4096, "max_window_layers": 0})
    assert qwen3["architecture"] == f"qwen3 layers=2 hidden=160 {sizes}"
