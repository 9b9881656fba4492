"""The body of `/metrics`. What vLLM also has goes by vLLM's name, for the sake of dashboards."""

from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import get_args

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from ...ipc.sequences import EngineInfo, FinishReason
from .counts import HISTOGRAMS, ReplicaCounts
from .tracker import Tracker

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
LABELS = ["model_name", "engine"]

Read = Callable[[ReplicaCounts], float]

GAUGES: dict[str, tuple[str, Read]] = {
    "vllm:num_requests_running": ("Sequences being computed.", lambda r: r.status.num_running),
    "vllm:num_requests_waiting": ("Sequences in the queue.", lambda r: r.status.num_waiting),
    "vllm:kv_cache_usage_perc": (
        "The share of the KV pool that is running or pinned, from 0 to 1.",
        lambda r: r.status.used_tokens / r.status.total_tokens,
    ),
    "stoker_snapshots": ("Snapshots in the KV pool.", lambda r: r.status.num_snapshots),
    "stoker_snapshot_tokens": ("Their part of the KV pool.", lambda r: r.status.snapshot_tokens),
    "stoker_host_used_bytes": ("The size of the host tier.", lambda r: r.status.host_bytes),
    "stoker_host_limit_bytes": ("The host tier's limit.", lambda r: r.status.max_host_bytes),
    "stoker_disk_used_bytes": ("The size of the disk tier.", lambda r: r.status.disk_bytes),
    "stoker_disk_limit_bytes": ("The disk tier's limit.", lambda r: r.status.max_disk_bytes),
}
COUNTERS: dict[str, tuple[str, Read]] = {
    "vllm:prompt_tokens": ("Prompt tokens, cached or not.", lambda r: r.prompt_tokens),
    "vllm:generation_tokens": ("Output tokens.", lambda r: r.completion_tokens),
    "vllm:prefix_cache_queries": ("Prompt tokens, cached or not.", lambda r: r.prompt_tokens),
    "vllm:prefix_cache_hits": ("Cached prompt tokens.", lambda r: r.cached_prompt_tokens),
    "vllm:num_preemptions": ("Sequences put back to wait.", lambda r: r.preemptions),
    "vllm:spec_decode_num_drafts": ("Runs of guessed tokens.", lambda r: r.drafts),
    "vllm:spec_decode_num_draft_tokens": ("Guessed tokens.", lambda r: r.drafted_tokens),
    "vllm:spec_decode_num_accepted_tokens": ("Right guesses.", lambda r: r.accepted_tokens),
    "stoker_recomputed_tokens": (
        "Tokens that matched the cache, but lay past its last snapshot.",
        lambda r: r.recomputed_tokens,
    ),
    "stoker_host_restored_tokens": (
        "Tokens copied back from host memory.",
        lambda r: r.host_restored_tokens,
    ),
    "stoker_disk_restored_tokens": ("Tokens read back from disk.", lambda r: r.restored_tokens),
    "stoker_expert_cache_hits": ("Experts that a decode step found.", lambda r: r.experts.hits),
    "stoker_expert_cache_misses": ("Experts that it fetched.", lambda r: r.experts.misses),
    "stoker_streamed_experts": ("Experts fetched for prompts.", lambda r: r.experts.streamed),
    "stoker_expert_moved_bytes": ("Of all fetched experts.", lambda r: r.experts.moved_bytes),
    "stoker_replayed_sequences": ("Sequences carried on after a restart.", lambda r: r.replays),
}


class Metrics(Collector):
    def __init__(self, tracker: Tracker, engine: EngineInfo, model_name: str) -> None:
        self._tracker = tracker
        self._engine = engine
        self._model_name = model_name
        self._labelled = [([model_name, str(i)], each) for i, each in enumerate(tracker.replicas)]

    def render(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        for kind, table in ((GaugeMetricFamily, GAUGES), (CounterMetricFamily, COUNTERS)):
            for name, (meaning, read) in table.items():
                family = kind(name, meaning, labels=LABELS)
                for labels, replica in self._labelled:
                    family.add_metric(labels, read(replica))
                yield family
        yield from self._with_further_labels()
        yield from self._of_whole_server()
        for name, meaning in HISTOGRAMS.items():
            yield self._histogram(name, meaning)

    def _with_further_labels(self) -> Iterator[Metric]:
        pool = GaugeMetricFamily("stoker_kv_tokens", "The KV pool.", labels=[*LABELS, "use"])
        names = [*LABELS, "block_size", "num_gpu_blocks", "cache_dtype", "enable_prefix_caching"]
        config = GaugeMetricFamily("vllm:cache_config_info", "The KV pool's shape.", labels=names)
        names = [*LABELS, "finished_reason"]
        finished = CounterMetricFamily("vllm:request_success", "Choices that ended.", labels=names)
        size, dtype = self._engine.page_size, self._engine.narrow_kv_dtype or self._engine.kv_dtype
        for labels, replica in self._labelled:
            for use, count in replica.pool.items():
                pool.add_metric([*labels, use], count)
            values = size, replica.status.total_tokens // size, dtype, True
            config.add_metric([*labels, *map(str, values)], 1)
            for reason in get_args(FinishReason):
                finished.add_metric([*labels, reason], replica.finish_reasons[reason])
        yield from (pool, config, finished)

    def _of_whole_server(self) -> Iterator[Metric]:
        meaning = "Workers that were replaced."
        restarts = CounterMetricFamily("stoker_worker_restarts", meaning, labels=LABELS[:1])
        restarts.add_metric([self._model_name], self._tracker.num_restarts)
        meaning = "Sequences that wait for a recovery, in no replica's queue."
        held = GaugeMetricFamily("stoker_held_sequences", meaning, labels=LABELS[:1])
        held.add_metric([self._model_name], self._tracker.num_held)
        yield from (restarts, held)

    def _histogram(self, name: str, meaning: str) -> Metric:
        family = HistogramMetricFamily(f"vllm:{name}", meaning, labels=LABELS)
        for labels, replica in self._labelled:
            histogram = replica.histograms[name]
            bounds = [*map(str, histogram.bounds), "+Inf"]
            buckets = list(zip(bounds, accumulate(histogram.counts), strict=True))
            family.add_metric(labels, buckets, histogram.sum)
        return family
