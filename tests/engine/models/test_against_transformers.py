import random
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from stoker.engine.backends.cpu._native import instruction_sets
from tests.support.checkpoints import write_checkpoint
from tests.support.engine import load, score

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
VARIANTS = {
    "llama": {},
    "tied": {"tie_word_embeddings": True},
    "biases": {"attention_bias": True},
    "fp16": {"torch_dtype": "float16"},
    "fp32": {"torch_dtype": "float32"},
    "no-groups": {"num_key_value_heads": 6},
    "odd-head-size": {"head_dim": 20},
    "several-slabs": {"hidden_size": 552, "intermediate_size": 1100},
    "linear-rope": {"rope_scaling": {"type": "linear", "factor": 4.0}},
    "llama3-rope": {"rope_scaling": LLAMA3},
    "proportional-rope": {
        "rope_scaling": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "factor": 2.0}
    },
    "new-spelling": {"rope_parameters": LLAMA3 | {"rope_theta": 5e5}},
    "qwen3": {"architecture": "qwen3", "head_dim": 128},
}


def transformers_score(folder, tokens, dtype):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    ids = torch.tensor(tokens)
    with torch.inference_mode():
        logprobs = model(ids[None]).logits[0, :-1].float().log_softmax(-1)
    return logprobs.gather(1, ids[1:, None])[:, 0].numpy()


def rms(errors):
    return np.sqrt(np.mean(np.square(errors)))


@pytest.mark.parametrize("variant", VARIANTS)
def test_random_models_match(tmp_path, variant):
    write_checkpoint(tmp_path, **{"hidden_size": 168} | VARIANTS[variant])
    tokens = random.Random(0).choices(range(515), k=600)
    expected = transformers_score(tmp_path, tokens, torch.float32)
    assert np.abs(score(load(tmp_path, "reference"), tokens) - expected).max() < 1e-3
    # Where products are in bf16, such weights are rounded as well as the activations: √2 the error.
    limit = 0.04 if "torch_dtype" in VARIANTS[variant] else 0.03
    assert rms(score(load(tmp_path, "cpu"), tokens) - expected) < limit


@pytest.mark.parametrize(
    "length", [300, pytest.param(4000, marks=[pytest.mark.slow, pytest.mark.timeout(3600)])]
)
def test_smollm_is_closer_to_float32_than_transformers_bf16_is(smol_folder, monkeypatch, length):
    text = (Path(np.__file__).parent / "lib/_npyio_impl.py").read_text()  # English, and some code
    tokens = AutoTokenizer.from_pretrained(smol_folder).encode(text[:40_000])[:length]
    assert len(tokens) == length
    exact = transformers_score(smol_folder, tokens, torch.float32)
    theirs = np.abs(transformers_score(smol_folder, tokens, torch.bfloat16) - exact)
    print(f"transformers bf16: mean {theirs.mean():.4f}, max {theirs.max():.4f}")
    sets = instruction_sets()
    fast = sets[: sets.index("portable")]
    for name in fast if fast and length == 300 else [*fast, "portable"]:  # which takes long
        monkeypatch.setenv("STOKER_CPU_KERNELS", name)
        ours = np.abs(score(load(smol_folder), tokens) - exact)
        print(f"{name}: mean {ours.mean():.4f}, max {ours.max():.4f}")
        assert ours.mean() <= theirs.mean()
        assert ours.max() <= theirs.max()
        if length > 300:
            ours = np.abs(score(load(smol_folder, kv_cache_dtype="int8"), tokens) - exact)
            print(f"{name}, KV in int8: mean {ours.mean():.4f}, max {ours.max():.4f}")
            assert ours.mean() < 0.04
