"""The tracker as it observes the client, with steps that we play on a clock of the test's."""

import random
from itertools import count
from unittest.mock import Mock

import pytest

from stoker.frontend.api.common.timings import make_timings
from stoker.frontend.client.generation import Generation
from stoker.frontend.client.routing import Router
from stoker.frontend.client.schedulers import Schedulers
from stoker.frontend.errors import ApiError
from stoker.frontend.stats.metrics import Metrics
from stoker.frontend.stats.request_log import RequestLog
from stoker.frontend.stats.summary import summarize
from stoker.frontend.stats.tracker import Tracker
from stoker.ipc.lifecycle import ModelDefaults
from stoker.ipc.memory import ExpertCounts
from stoker.ipc.sampling import Sampling
from stoker.ipc.sequences import EngineInfo, Generate, ReplicaStatus, Started
from stoker.ipc.text import FinishedText, PrefilledText, StepText
from tests.support.crashing import REQUEST, in_loop

ENGINE = EngineInfo(
    backend="none",
    vocab_size=9,
    context_length=160,
    num_pages=10,
    page_size=16,
    num_slots=4,
    max_prefill_length=64,
    device_bytes=1000,
)


class Client:
    def __init__(self):
        self.tracker = Tracker(2)
        self.schedulers = Schedulers([Mock(), Mock()], [self.tracker])
        self.schedulers.on_ready(ENGINE, 1.0)

    def admit(self, ids, n=1, replica=0):
        """Prompts of 100 tokens that arrive at 10 s, and are queued at 11 s."""
        messages = [
            Generate(id=id, prompt=[replica] * 100, max_tokens=60, sampling=Sampling(choice=i % n))
            for i, id in enumerate(ids)
        ]
        generation = Generation(REQUEST, messages, 10.0, 11.0)
        self.schedulers.submit(generation)
        return generation

    def on_step(self, step, now):
        step.tokens, step.texts = [1] * len(step.ids), ["a"] * len(step.ids)
        self.schedulers.on_step(step, now)


@pytest.fixture
def client(monkeypatch):
    monkeypatch.setattr(Router, "route", lambda _, prompt, *rest: prompt[0])
    return Client()


def prompt_done(ids, status=None):
    started, prefilled = (
        [Started(id, 13.0, 40) for id in ids],
        [PrefilledText(id, 40) for id in ids],
    )
    return StepText(started=started, prefilled=prefilled, ids=ids, status=status)


def stats(client, now=100.0):
    return summarize(client.tracker, ENGINE, ModelDefaults(), "model", now)


def nonzero(client):
    return {name: value for name, value in stats(client)["requests"].items() if value}


@in_loop
async def test_a_request_is_split_into_queue_prefill_and_decode(client):
    generation = client.admit([0])
    client.on_step(prompt_done([0]), 17.0)
    client.on_step(StepText(ids=[0]), 17.5)
    assert nonzero(client)["active"] == 1
    client.on_step(StepText(ids=[0], finished=[FinishedText(0, "stop", stop_string="x")]), 19.0)
    client.on_step(StepText(ids=[0]), 20.0)  # the scheduler has yet to hear of the stop
    assert nonzero(client) == {
        "completed": 1,
        "prefilled": 1,
        "queue_seconds_total": 2,
        "prefill_seconds_total": 7,
        "decode_seconds_total": 2,
        "decode_tokens_total": 2,
        "prompt_tokens_total": 100,
        "cached_prompt_tokens_total": 40,
        "completion_tokens_total": 3,
        "p95_ms": 9000,
        "ttft_mean_ms": 7000,
    }
    timings = make_timings(generation)
    assert (timings.cache_n, timings.prompt_n, timings.predicted_n) == (40, 60, 3)
    assert (timings.queue_ms, timings.prompt_ms, timings.predicted_ms) == (2000, 4000, 2000)
    assert (timings.prompt_per_second, timings.predicted_per_second) == (15, 1)


@in_loop
async def test_choices_share_their_requests_clock_and_their_prompts_count(client):
    generation = client.admit([0, 1, 2, 3], n=2)
    client.on_step(prompt_done([0, 1]), 14.0)
    started = [Started(2, 13.5, 0), Started(3, 13.5, 99)]
    prefilled = [PrefilledText(2, 0), PrefilledText(3, 99)]
    client.on_step(StepText(started=started, prefilled=prefilled, ids=[0, 1, 2, 3]), 16.0)
    client.on_step(StepText(finished=[FinishedText(id, "length") for id in range(4)]), 16.0)
    totals = nonzero(client)
    assert (totals["completed"], totals["prefill_seconds_total"]) == (1, 4)
    assert (totals["decode_tokens_total"], totals["decode_seconds_total"]) == (4, 2)
    assert (totals["prompt_tokens_total"], totals["cached_prompt_tokens_total"]) == (200, 40)
    whole, last = (
        make_timings(generation),
        make_timings(generation, (await generation.collect())[3]),
    )
    assert (whole.prompt_n, whole.prompt_ms, whole.predicted_per_second) == (160, 3000, 2)
    assert (last.cache_n, last.prompt_n, last.queue_ms, last.predicted_n) == (99, 1, 2500, 1)


@in_loop
async def test_a_request_for_no_tokens_is_timed_to_its_end(client):
    generation = client.admit([0])
    started, prefilled = [Started(0, 13.0, 0)], [PrefilledText(0, 0)]
    client.on_step(
        StepText(started=started, prefilled=prefilled, finished=[FinishedText(0, "length")]), 15.0
    )
    assert (client.tracker.totals.completed, client.tracker.totals.prefill_seconds_total) == (1, 5)
    timings = make_timings(generation)
    assert (timings.prompt_ms, timings.predicted_n, timings.predicted_per_second) == (2000, 0, 0)


@in_loop
async def test_a_request_that_ends_before_its_output_adds_no_time(client):
    failing, leaving, cut_off = client.admit([0, 1]), client.admit([2]), client.admit([3])
    client.on_step(
        StepText(started=[Started(0, 12.0, 0)], finished=[FinishedText(0, "error")]), 13.0
    )
    cut_off.fail(ApiError(503, "shutting down"))
    for generation in (failing, leaving, cut_off):
        client.schedulers.release(generation)
    client.on_step(prompt_done([1, 2, 3]), 14.0)
    assert nonzero(client) == {"failed": 2, "aborted": 1}
    assert client.tracker.replicas[0].finish_reasons == {"error": 1, "abort": 3}


@in_loop
async def test_any_mix_of_requests_adds_up_and_leaves_nothing_behind(client):
    rng, ids, heard = random.Random(0), count(), {}  # a generation: the times of its tokens
    for now in range(20, 2000):
        if now < 1500 and rng.random() < 0.2:
            its_ids = [next(ids) for _ in range(rng.randint(1, 3))]
            heard[client.admit(its_ids, replica=rng.randrange(2))] = []
        if rng.random() < 0.05 and heard:
            client.schedulers.release(rng.choice(list(heard)[-3:]))
        live = [(s, g) for g in heard if not g.outcome for s in g.sequences if not s.finished_by]
        step = [(s, g) for s, g in live if s.replica == now % 2 and rng.random() < 0.8]
        for _, generation in step:
            heard[generation].append(now)
        finished = [FinishedText(each.id, "stop") for each, _ in step if rng.random() < 0.2]
        client.on_step(StepText(ids=[each.id for each, _ in step], finished=finished), now)
    totals, times = client.tracker.totals, [each for each in heard.values() if each]
    assert totals.active == 0
    assert not any(client.schedulers.loads)
    assert 0 < totals.aborted == len(heard) - totals.completed
    assert totals.prefill_seconds_total == sum(each[0] - 10 for each in times)
    assert totals.decode_seconds_total == sum(each[-1] - each[0] for each in times)
    assert totals.decode_tokens_total == sum(len(each) - each.count(each[0]) for each in times)
    gaps = sum(
        sum(r.histograms["inter_token_latency_seconds"].counts) for r in client.tracker.replicas
    )
    assert gaps == sum(max(0, len(s.output) - 1) for each in heard for s in each.sequences)


@in_loop
async def test_replicas_are_summed_and_rates_fall_to_zero_with_no_step(client):
    busy = ReplicaStatus(
        replica=1, running_tokens=32, pinned_tokens=16, cached_tokens=112, num_prefilled_tokens=60
    )
    client.admit([0], replica=1)
    client.on_step(prompt_done([0], status=busy), 14.0)
    client.on_step(StepText(ids=[0]), 15.0)
    early, late = stats(client, 16.0), stats(client, 20.0)
    assert (early["kv"]["used_pages"], early["kv"]["total_pages"]) == (3, 20)
    assert (early["vram_bytes"], early["uptime_s"]) == (2000, 15)
    assert early["throughput"] == {"prefill_tps": 12, "decode_tps": 0.2, "prefill_tokens_total": 60}
    assert late["throughput"] == {"prefill_tps": 0, "decode_tps": 0, "prefill_tokens_total": 60}
    assert [r.histograms["iteration_tokens_total"].sum for r in client.tracker.replicas] == [0, 61]


def test_a_cursor_reads_each_entry_of_the_ring_once():
    history = RequestLog()
    for number in range(600):
        history.add("a", number)
    assert history.read("a", 0, 2) == ([88, 89], 90)
    assert history.read("a", 598, 100) == ([598, 599], 600)
    assert history.read("a", 600, 100) == ([], 600)
    assert history.read("a", 10**30, 1) == ([88], 89)
    assert history.read("b", 0, 100) == ([], 0)


@in_loop
async def test_tokens_that_come_in_one_step_share_its_time(client):
    generation = client.admit([0])
    client.on_step(prompt_done([0]), 17.0)
    assert make_timings(generation).draft_n is None
    client.on_step(StepText(drafted=[(0, 2)], ids=[0]), 17.25)
    assert make_timings(generation).draft_n_accepted == 0
    client.on_step(
        StepText(drafted=[(0, 5)], ids=[0] * 4, finished=[FinishedText(0, "length")]), 18.25
    )

    timings = make_timings(generation)
    assert (timings.predicted_n, timings.predicted_per_token_ms) == (6, 250)
    assert (timings.draft_n, timings.draft_n_accepted) == (7, 3)
    assert stats(client)["speculation"] == {"enabled": False, "draft_n": 7, "draft_n_accepted": 3}
    assert nonzero(client)["decode_tokens_total"] == 5
    histograms = client.tracker.replicas[0].histograms
    assert max(histograms["inter_token_latency_seconds"].counts) == 5
    assert histograms["iteration_tokens_total"].sum == 3 + 6


def test_snapshots_go_with_their_scheduler_but_the_recomputed_tokens_stay(client):
    def report(replica, started_at, count):
        counts = {"snapshot_tokens": 32 * count, "num_recomputed_tokens": 10 * count}
        status = ReplicaStatus(
            replica=replica, started_at=started_at, cached_tokens=160, num_snapshots=count, **counts
        )
        client.on_step(StepText(status=status), 20.0)

    def figures():
        snapshots = stats(client)["snapshots"]
        return snapshots["count"], snapshots["tokens"], snapshots["recomputed_tokens_total"]

    report(0, 1.0, 1), report(0, 1.0, 3), report(1, 1.0, 2)
    assert figures() == (5, 160, 50)
    client.tracker.on_down(0)
    assert figures() == (2, 64, 50)
    report(0, 2.0, 1)
    assert figures() == (3, 96, 60)
    page = Metrics(client.tracker, ENGINE, "m").render().decode()
    for name, value in ("snapshots", 1), ("snapshot_tokens", 32), ("recomputed_tokens_total", 40):
        assert f'stoker_{name}{{engine="0",model_name="m"}} {value}.0' in page


def test_the_expert_caches_counts_add_up_over_replicas_and_restarts(client):
    for replica, started_at, n in (0, 1.0, 1), (0, 1.0, 3), (1, 1.0, 2), (0, 2.0, 1):
        experts = ExpertCounts(hits=4 * n, misses=3 * n, streamed=2 * n, moved_bytes=500 * n)
        status = ReplicaStatus(
            replica=replica, started_at=started_at, cached_tokens=160, experts=experts
        )
        client.on_step(StepText(status=status), 20.0)
    totals = {"hits_total": 24, "misses_total": 18, "streamed_total": 12, "moved_bytes_total": 3000}
    assert stats(client)["expert_cache"] == {"host_experts": 0, "size": 0} | totals
    page = Metrics(client.tracker, ENGINE, "m").render().decode()
    for name, value in ("cache_hits", 16), ("cache_misses", 12), ("moved_bytes", 2000):
        assert f'stoker_expert_{name}_total{{engine="0",model_name="m"}} {value}.0' in page
