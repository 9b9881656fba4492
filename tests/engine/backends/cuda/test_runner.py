"""The whole back end under the real scheduler, on the fake GPU."""

import random
from contextlib import contextmanager

import pytest
import torch
from safetensors.torch import load_file, save_file

from stoker.engine.backends.reference import backend as reference
from stoker.engine.step import NO_TOKEN, Admission, Chunk, PageUpdate, StepPlan
from stoker.ipc.sampling import Sampling
from stoker.ipc.sequences import Generate
from stoker.ipc.settings import Placement
from stoker.scripts.dev.gpu.compare import errors_against, errors_between, generate
from stoker.scripts.dev.gpu.masks import draws_changed_by_masks
from stoker.scripts.dev.gpu.overlap import RecordingRunner
from stoker.scripts.dev.gpu.round_trip import round_trip_errors

LIMIT = 0.03  # on a logprob, in float16
ONE_KV_HEAD = {"num_attention_heads": 3, "num_key_value_heads": 1}


@pytest.fixture(scope="module")
def qwen(rank_setup):
    return rank_setup("qwen3", {"tie_word_embeddings": True})


@pytest.fixture(scope="module")
def runner(load, qwen):
    return load(qwen)


def traffic():
    """Two shared prefixes, one of which ends within a page, and a loner; more than the slots."""
    rng = random.Random(0)
    first, second = (rng.choices(range(515), k=length) for length in (37, 16))
    prefixes = [first, second, [], first, second, first, first]
    return [
        Generate(
            id=index,
            prompt=prefix + rng.choices(range(515), k=rng.randint(3, 12)),
            max_tokens=(12, 8, 4, 8, 7, 9, 4)[index],
            sampling=Sampling(seed=index, logprobs=3, prompt_logprobs=3 if index == 2 else None),
        )
        for index, prefix in enumerate(prefixes)
    ]


@contextmanager
def kinds_of_steps():
    """Collects (graph size or False, cascade, padded) of the steps that are launched."""
    from stoker.engine.backends.cuda.attention.paged import PagedAttention

    kinds, plan = set(), PagedAttention.plan

    def spy(self, layout, *, for_graph):
        padded = layout.batch.num_decodes > len(layout.order)
        kinds.add((for_graph and layout.batch.num_decodes, layout.shared is not None, padded))
        return plan(self, layout, for_graph=for_graph)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(PagedAttention, "plan", spy)
        yield kinds


@pytest.fixture(scope="module")
def recorded(runner):
    recorder = RecordingRunner(runner)
    with kinds_of_steps() as kinds:
        return recorder, generate(recorder, traffic()), kinds


def test_the_traffic_takes_every_path(recorded):
    recorder, _, kinds = recorded
    assert any(plan.page_copies for plan in recorder.plans)
    assert any(plan.chunks and plan.decode_slots for plan in recorder.plans)
    # (graph size, cascade, padded). Six rows fill the fake GPU, so their plan is frozen.
    assert kinds >= {(False, True, False), (6, True, True), (4, True, True), (1, False, False)}


def test_logprobs_match_the_reference(recorded, qwen):
    assert errors_against(reference.load(qwen), traffic(), recorded[1]).max() < LIMIT


def test_the_same_seeds_draw_the_references_tokens(recorded, qwen):
    expected = generate(reference.load(qwen), traffic())
    assert [reply.tokens for reply in recorded[1]] == [reply.tokens for reply in expected]


@pytest.mark.slow  # the tests above already run with overlap
def test_overlap_changes_no_step(recorded):
    assert recorded[0].steps_that_differ_alone() == 0


def test_masks_draw_what_biases_would(runner):
    assert draws_changed_by_masks(runner) == 0


def test_saved_pages_are_the_references_and_carry_on_elsewhere(runner, qwen, monkeypatch):
    monkeypatch.setattr("stoker.engine.backends.cuda.pages.PAGES_AT_ONCE", 2)
    error, changed = round_trip_errors(runner, reference.load(qwen), torch.float16, num_pages=3)
    assert error < 3e-3
    assert changed == 0


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("gemma3_text", {"sliding_window": 21, "head_dim": 256}),  # one layer has no window
        ("mistral", {"sliding_window": 21, "num_hidden_layers": 1}),
        ("qwen3_moe", {"num_hidden_layers": 1, "hidden_size": 64, "moe_intermediate_size": 24}),
    ],
)
def test_a_family_matches_the_reference(load, rank_setup, monkeypatch, family, config):
    card = torch.cuda.get_device_properties()
    monkeypatch.setattr("tests.support.fake_kernels.NUM_SMS", 1)
    monkeypatch.setattr(card, "multi_processor_count", 1)  # three rows fill it, and are frozen
    model = rank_setup(family, ONE_KV_HEAD | config, max_running_requests=3)
    prefix, sampling = list(range(46)), Sampling(logprobs=2)
    requests = [
        Generate(id=i, prompt=[*prefix, i], max_tokens=4 + i, sampling=sampling) for i in range(3)
    ]
    runner = load(model)
    with kinds_of_steps() as kinds:
        replies = generate(runner, requests)
    assert errors_against(reference.load(model), requests, replies).max() < LIMIT
    assert {(3, family != "mistral", False), (1, False, False)} <= kinds  # windows get no cascade


def test_a_long_sequence_among_short_ones_is_read_in_a_launch_of_its_own(load, rank_setup):
    model = rank_setup("llama", ONE_KV_HEAD | {"num_hidden_layers": 1}, max_running_requests=3)
    requests = [
        Generate(id=i, prompt=[i] * length, max_tokens=4, sampling=Sampling(logprobs=2))
        for i, length in enumerate((90, 2, 3))
    ]
    runner = load(model)
    with kinds_of_steps() as kinds:
        replies = generate(runner, requests)
    assert errors_against(reference.load(model), requests, replies).max() < LIMIT
    assert (3, True, False) in kinds


def test_fp8_halves_the_pool_and_its_pages_travel_unchanged(load, rank_setup):
    config = ONE_KV_HEAD | {"num_hidden_layers": 1}
    model = rank_setup("llama", config, kv_cache_dtype="fp8", max_running_requests=1)
    runner, oracle = load(model, rehearse=True), reference.load(model)
    assert runner.info.memory.pool_bytes == runner.info.num_pages * 16 * runner.info.kv_values
    error, changed = round_trip_errors(runner, oracle, torch.float16, num_pages=2)
    assert (0.01 < error < 0.04, changed) == (True, 0)
    requests = [Generate(id=0, prompt=[3] * 20, max_tokens=3, sampling=Sampling(logprobs=2))]
    assert errors_against(oracle, requests, generate(runner, requests)).max() < 0.3

    beyond = torch.full((16 * runner.info.kv_values,), -1000, dtype=torch.float16)
    runner.launch(StepPlan(page_loads=[3], loaded=beyond.numpy().tobytes(), page_copies=[(3, 5)]))
    saved = runner.launch(StepPlan(page_saves=[5])).result().saved
    assert saved == beyond.fill_(-448).numpy().tobytes()


def test_a_copy_sees_its_own_plans_load(runner):
    size = len(runner.launch(StepPlan(page_saves=[0])).result().saved)
    loaded = random.Random(0).randbytes(size)
    moved = runner.launch(StepPlan(page_loads=[3], loaded=loaded, page_copies=[(3, 5)]))
    read = runner.launch(StepPlan(page_saves=[5]))
    assert (moved.result().tokens, read.result().saved) == ([], loaded)


@pytest.mark.parametrize("limit", [pytest.param(0, marks=pytest.mark.slow), 1])
def test_batches_beyond_the_graph_limit_run_without_one(load, rank_setup, gpu, limit):
    config = ONE_KV_HEAD | {"attention_bias": True, "num_hidden_layers": 1}
    llama = rank_setup("llama", config, cuda_graph_max_bs=limit, max_running_requests=2)
    runner, sampling = load(llama), Sampling(logprobs=2)
    requests = [
        Generate(id=i, prompt=[i] * 60, max_tokens=3 + 2 * i, sampling=sampling) for i in (0, 1)
    ]
    recorder, before = RecordingRunner(runner), gpu.replays
    replies = generate(recorder, requests)
    fitting = [
        plan for plan in recorder.plans if not plan.chunks and len(plan.decode_slots) <= limit
    ]
    assert gpu.replays - before == len(fitting) >= limit
    assert errors_between(replies, generate(reference.load(llama), requests)).max() < LIMIT


def test_a_sequence_whose_logits_are_not_finite_harms_no_other(load, rank_setup):
    llama = rank_setup("llama", ONE_KV_HEAD | {"num_hidden_layers": 1}, max_running_requests=2)
    path = f"{llama.settings.model_path}/model.safetensors"
    weights = {name: weight.clone() for name, weight in load_file(path).items()}
    weights["model.embed_tokens.weight"][7] = torch.nan
    save_file(weights, path)
    prefill = StepPlan(
        admissions=[Admission(slot, Sampling(logprobs=1), [7 + slot], 1) for slot in (0, 1)],
        page_updates=[PageUpdate(slot, 0, [slot]) for slot in (0, 1)],
        chunks=[Chunk(slot, 0, [7 + slot], True) for slot in (0, 1)],
    )
    decode = StepPlan(decode_slots=[0, 1], decode_positions=[1, 1])
    tokens, expected = (
        [step.result().tokens for step in (runner.launch(prefill), runner.launch(decode))]
        for runner in (load(llama, rehearse=True), reference.load(llama))
    )
    assert tokens == expected
    assert [step.count(NO_TOKEN) for step in tokens] == [1, 1]


def test_a_rank_computes_its_shard_with_collectives_in_its_graphs(load, rank_setup, monkeypatch):
    """The second rank is played by a copy of the first."""

    def all_gather(parts, mine):
        for part in parts:
            part.copy_(mine)

    monkeypatch.setattr("torch.distributed.get_world_size", lambda: 2)
    monkeypatch.setattr("torch.distributed.all_gather", all_gather)
    monkeypatch.setattr("torch.distributed.all_reduce", lambda *_: None)
    placement = Placement(tp_size=2)
    rank = rank_setup("llama", {"num_hidden_layers": 1}, placement, max_running_requests=1)
    requests = [Generate(id=0, prompt=[3, 400, 5], max_tokens=4, sampling=Sampling(logprobs=2))]
    replies = generate(load(rank, rehearse=True), requests)
    assert errors_against(reference.load(rank), requests, replies).max() < LIMIT
