"""Drafts on the fake GPU change how many steps a reply takes, and nothing else."""

import random
from unittest import mock

import numpy as np
import pytest
import torch

from stoker.engine.step import Admission, Chunk, Masks, PageUpdate, StepPlan, mask_bytes
from stoker.ipc.sampling import Sampling
from stoker.ipc.settings import Placement
from stoker.scripts.dev.gpu.compare import errors_between, generate
from stoker.scripts.dev.gpu.overlap import RecordingRunner

from .test_families import E2B, HYBRID, LIMIT, NARROW, ONE_LAYER, SMALL, WINDOW

STATE = HYBRID | {"num_hidden_layers": 2, "layer_types": HYBRID["layer_types"][:2]}
WINDOWS = WINDOW | {"num_hidden_layers": 3, "sliding_window_pattern": 3}
OFFLOAD = {"moe_strategy": "offload", "moe_cache_size": 3, "n_gpu_layers": 1}
FEW = {5: 14, 6: 13, 7: 12.5}
OPTIONS = [
    Sampling(temperature=0, logit_bias=FEW, frequency_penalty=0.7, logprobs=2),
    Sampling(seed=1, logit_bias=FEW, min_tokens=3, stop_token_ids=frozenset([5]), top_p=0.9),
    Sampling(seed=2, top_k=20, repetition_penalty=1.3, presence_penalty=1, logprobs=2),
]
LENGTHS = [3, 44, 30]  # a graph puts the longest first, and the drafts cross pages
# For each step and sequence: how many of its draft's tokens are right, and how many then are not.
STEPS = [
    [(3, 0), (1, 2), (0, 0)],
    [(0, 2), (4, 1), (2, 0)],
    [None, None, (2, 0)],
    [(0, 0), (0, 0), (0, 0)],
]
NUM_TOKENS = 9


def model(rank_setup, family, config, placement=None, **settings):
    settings = {"max_running_requests": 3, "max_prefill_length": 80} | settings
    return rank_setup(family, SMALL | config, placement, speculation="ngram", **settings)


class Driver:
    """Runs the sequences by hand. With `masked`, the last may draw other tokens at each place."""

    def __init__(self, runner, masked):
        self._runner, self._masked = runner, masked
        self.tokens, self.logprobs = [[] for _ in OPTIONS], [[] for _ in OPTIONS]
        prompts = [random.Random(0).choices(range(8, 500), k=length) for length in LENGTHS]
        tables = range(1 + runner.info.num_window_tables)
        plan = StepPlan(
            admissions=[Admission(n, OPTIONS[n], prompts[n], LENGTHS[n]) for n in range(3)],
            page_updates=[
                PageUpdate(n, 0, [12 * table + 4 * n + page for page in range(4)], table)
                for n in range(3)
                for table in tables
            ],
            chunks=[Chunk(n, 0, prompts[n], True) for n in range(3)],
        )
        self._run(plan, [0, 1, 2])

    def decode(self, drafts):
        """`drafts` are by slot, and name all that decode."""
        slots = list(drafts)
        plan = StepPlan(
            decode_slots=slots,
            decode_positions=[LENGTHS[slot] + len(self.tokens[slot]) - 1 for slot in slots],
            drafts={index: drafts[slot] for index, slot in enumerate(slots) if drafts[slot]},
        )
        return self._run(plan, slots)

    def _run(self, plan, slots):
        plan.awaits_masks = self._masked
        step = self._runner.launch(plan)
        if self._masked:
            step.set_masks(self._masks(plan, slots))
        result = step.result()
        owners = slots + [slots[index] for index in result.accepted]
        for index, (slot, token) in enumerate(zip(owners, result.tokens, strict=True)):
            self.tokens[slot].append(token)
            if index in result.logprobs:
                own = result.logprobs[index]
                self.logprobs[slot].append([own.logprob, *own.top_logprobs])
        return result

    def _masks(self, plan, slots):
        end, count = plan.num_decode_rows, len(plan.drafts.get(len(slots) - 1, ()))
        flags = np.zeros((1 + count, 8 * mask_bytes(self._runner.info.vocab_size)), bool)
        for depth, row in enumerate(flags):
            row[random.Random(len(self.tokens[2]) + depth).sample(range(500), 6)] = True
        bits = np.packbits(flags, bitorder="little").tobytes()
        return Masks([len(slots) - 1, *range(end - count, end)], bits)


def check_by_hand(runner, masked=False):
    plain = Driver(runner, masked)
    for _ in range(NUM_TOKENS - 1):
        plain.decode({0: [], 1: [], 2: []})
    driver = Driver(runner, masked)
    for step in STEPS:
        drafts, rights = {}, []
        for slot, (right, wrong) in ((slot, each) for slot, each in enumerate(step) if each):
            drafts[slot] = plain.tokens[slot][len(driver.tokens[slot]) :][: right + wrong]
            if wrong:
                drafts[slot][right] ^= 1
            rights.append(right)
        result = driver.decode(drafts)
        assert [result.accepted.count(index) for index in range(len(drafts))] == rights
    for slot, tokens in enumerate(driver.tokens):
        assert len(tokens) >= 7
        assert tokens == plain.tokens[slot][: len(tokens)] + tokens[NUM_TOKENS:]
        count = min(len(tokens), NUM_TOKENS)
        ours, expected = driver.logprobs[slot][:count], plain.logprobs[slot][:count]
        np.testing.assert_allclose(ours, expected, atol=LIMIT)


@pytest.fixture(scope="module")
def llama(load, rank_setup):
    return load(model(rank_setup, "llama", ONE_LAYER))


def test_drafts_draw_what_single_steps_do_under_masks(llama, gpu):
    before = gpu.replays
    check_by_hand(llama, masked=True)
    assert gpu.replays - before == NUM_TOKENS - 1 + len(STEPS)


@pytest.mark.parametrize(
    ("family", "config", "settings"),
    [
        ("qwen3_5_text", STATE, {}),
        *(
            pytest.param(*each, marks=pytest.mark.slow)
            for each in [
                ("gemma3_text", WINDOWS, {}),
                ("qwen3_5_text", STATE, {"cuda_graph_max_bs": 0}),
                ("qwen4_exp_text", STATE | NARROW | {"indexer_budget": 44}, {}),
                ("gemma4_text", E2B | WINDOW, {}),
                ("gpt_oss", WINDOW | {"intermediate_size": 32, "num_experts_per_tok": 2}, {}),
                ("qwen3_moe", {"moe_intermediate_size": 32}, OFFLOAD),
                ("mistral", WINDOW | ONE_LAYER, {"cuda_graph_max_bs": 0}),
            ]
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_rejected_tokens_leave_no_trace(load, rank_setup, family, config, settings):
    check_by_hand(load(model(rank_setup, family, config, **settings)))


def test_the_scheduler_drafts_within_the_graphs_and_shares_a_prefix(llama, gpu, monkeypatch):
    from stoker.engine.backends.cuda.attention.paged import PagedAttention
    from stoker.scripts.dev.gpu.drafts import traffic, without_drafts

    spy = mock.create_autospec(PagedAttention.plan, side_effect=PagedAttention.plan)
    monkeypatch.setattr(PagedAttention, "plan", spy)
    requests, recorder = traffic(3, 35, 12, llama.info.vocab_size), RecordingRunner(llama)
    replies = generate(recorder, requests)
    steps = [(call.args[1], call.kwargs["for_graph"]) for call in spy.call_args_list]
    assert all(for_graph for layout, for_graph in steps if layout.has_drafts)
    assert any(layout.shared for layout, _ in steps if layout.has_drafts)
    drafted = sum(len(draft) for plan in recorder.plans for draft in plan.drafts.values())
    assert 12 < sum(len(result.accepted) for result in recorder.results) < drafted
    with without_drafts(llama):
        plain = generate(llama, requests)
    assert [reply.tokens for reply in replies] == [reply.tokens for reply in plain]
    assert errors_between(replies, plain).max() < LIMIT


@pytest.mark.slow
def test_a_rank_checks_drafts_with_collectives_in_its_graphs(load, rank_setup, monkeypatch):
    """The second rank is played by a copy of the first."""

    def all_gather(parts, mine):
        for part in parts:
            part.copy_(mine)

    monkeypatch.setattr("torch.distributed.get_world_size", lambda: 2)
    monkeypatch.setattr("torch.distributed.all_gather", all_gather)
    monkeypatch.setattr("torch.distributed.all_reduce", lambda *_: None)
    heads = {"linear_num_key_heads": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    rank = model(rank_setup, "qwen3_5_text", STATE | heads, Placement(tp_size=2))
    runner = load(rank, rehearse=True)
    assert not runner.info.slowdown
    check_by_hand(runner)


@pytest.mark.slow
def test_a_single_slot_has_room_for_a_draft_and_its_commit_is_checked(load, rank_setup):
    from stoker.engine.backends.cuda.graphs import Graphs

    error = Graphs.error
    runner = load(model(rank_setup, "qwen3_5_text", STATE, max_running_requests=1))
    assert (runner.info.max_draft_rows, runner.info.max_draft_sequences) == (12, 1)
    assert error(runner.graphs) == 0
    for graph in runner.graphs._graphs.values():
        graph.writes.commits[:] = [lambda: None] * len(graph.writes.commits)
    assert error(runner.graphs) > 0.1


@pytest.mark.parametrize("kernel", [pytest.param(None, marks=pytest.mark.slow), "_accept"])
def test_the_start_up_check_covers_drafts(load, rank_setup, monkeypatch, kernel):
    from stoker.engine.backends.cuda.startup.readiness import obstacle

    if kernel:
        monkeypatch.setattr(
            f"stoker.engine.backends.cuda.kernels.sampling.{kernel}", mock.MagicMock()
        )
    found = obstacle(model(rank_setup, "qwen3_5_text", STATE), torch.float16)
    assert found == (kernel and "its check of drafts differs from the reference by 100%")
