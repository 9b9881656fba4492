"""Each family under the real scheduler, on the fake GPU."""

import pytest
import torch

from stoker.engine.backends.reference import backend as reference
from stoker.engine.step import StepPlan
from stoker.ipc.sampling import Sampling
from stoker.ipc.sequences import Generate
from stoker.ipc.settings import Placement
from stoker.scripts.dev.gpu.compare import errors_against, generate
from stoker.scripts.dev.gpu.round_trip import Home, round_trip_errors
from tests.support.gemma_checkpoints import A4B, E2B, LARGE

LIMIT = 0.03  # on a logprob, in float16
# The interpreter's time goes by the number of heads, layers and experts.
SMALL = {"num_attention_heads": 2, "num_key_value_heads": 1, "hidden_size": 64}
HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
}
ONE_LAYER, WINDOW = {"num_hidden_layers": 1}, {"sliding_window": 21}
NARROW = {"moe_intermediate_size": 24}
QUICK = {
    "qwen3_5_text": HYBRID,
    "gemma4_text": E2B | WINDOW,
    # With every expert taken, there is no near tie at which rounding chooses another.
    "gpt_oss": WINDOW | {"intermediate_size": 32, "num_local_experts": 3, "num_experts_per_tok": 3},
}
OTHERS = [
    ("qwen3_5_moe_text", HYBRID | NARROW),
    ("qwen3_next", HYBRID | NARROW | {"linear_num_key_heads": 2, "linear_num_value_heads": 6}),
    ("gemma4_text", A4B | WINDOW | NARROW | {"head_dim": 256, "global_head_dim": 512}),
    ("qwen4_exp_text", HYBRID | NARROW | {"indexer_budget": 44}),
    ("gemma2", WINDOW),
    ("ministral3", ONE_LAYER),
    ("glm4_moe", NARROW),
    ("phi3", ONE_LAYER | WINDOW | {"hidden_size": 192, "head_dim": 96}),
    ("smollm3", {"num_hidden_layers": 4}),
    ("mixtral", ONE_LAYER),
]


@pytest.mark.parametrize(
    ("family", "config"),
    [*QUICK.items(), *(pytest.param(*each, marks=pytest.mark.slow) for each in OTHERS)],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_family_matches_the_reference(load, rank_setup, gpu, family, config):
    model = rank_setup(family, SMALL | config, max_running_requests=2, max_prefill_length=40)
    prefix, sampling = list(range(3, 49)), Sampling(logprobs=2)
    requests = [
        Generate(id=i, prompt=[*prefix, 60 + i], max_tokens=3, sampling=sampling) for i in range(3)
    ]
    runner, oracle, before = load(model), reference.load(model), gpu.replays
    replies = generate(runner, requests)
    assert gpu.replays > before
    assert errors_against(oracle, requests, replies).max() < LIMIT
    error, changed = round_trip_errors(runner, oracle, torch.float16, num_pages=2)
    assert (error < 5e-3, changed) == (True, 0), error


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("qwen3_5_text", HYBRID | {"linear_num_key_heads": 3, "linear_num_value_heads": 6}),
        ("gemma4_text", LARGE | WINDOW | {"num_attention_heads": 6, "num_key_value_heads": 3}),
    ],
    ids=["state", "windows"],
)
def test_the_smaller_of_two_ranks_matches_the_references(
    load, rank_setup, monkeypatch, family, config
):
    """It is alone in its group. It needs fewer pages for a snapshot than it is given."""
    monkeypatch.setattr("torch.distributed.get_world_size", lambda: 1)
    monkeypatch.setattr("torch.distributed.all_gather", lambda parts, mine: parts[0].copy_(mine))
    monkeypatch.setattr("torch.distributed.all_reduce", lambda *_: None)
    rank = rank_setup(family, SMALL | config, Placement(tp_size=2), max_running_requests=2)
    requests = [Generate(id=0, prompt=[3, 400] * 12, max_tokens=3, sampling=Sampling(logprobs=2))]
    runner, oracle = load(rank), reference.load(rank)
    assert errors_against(oracle, requests, generate(runner, requests)).max() < LIMIT
    error, changed = round_trip_errors(runner, oracle, torch.float16, num_pages=2)
    assert (error < 5e-3, changed) == (True, 0), error


def test_pages_behind_a_window_may_hold_anything(load, rank_setup):
    config = SMALL | WINDOW | {"num_hidden_layers": 3, "sliding_window_pattern": 3}
    runner = load(rank_setup("gemma3_text", config, max_running_requests=1, max_prefill_length=64))
    home, _ = Home.two(runner.info, num_pages=3)
    assert len(home.tables) == 3
    tokens = list(range(56))

    def go_on():
        plans = home.computing(tokens, 52), StepPlan(decode_slots=[0], decode_positions=[56])
        plans[0].admissions[0].sampling = Sampling(temperature=0, logprobs=3)
        return [runner.launch(plan).result().logprobs[0].top_logprobs for plan in plans]

    runner.launch(home.computing(tokens, 0)).result()
    expected, behind = go_on(), home.saving.window_saves[:2]
    size = len(runner.launch(StepPlan(window_saves=behind)).result().saved_windows)
    runner.launch(StepPlan(window_loads=behind, loaded_windows=b"\xff" * size)).result()
    assert go_on() == expected
