"""Turns the exchanges of one level into its figures."""

from collections import Counter
from collections.abc import Iterable
from statistics import fmean, quantiles
from typing import get_args

from ...client.exchange import Exchange
from ..traffic import Traffic
from .caveats import measurement_caveats
from .results import (
    Failure,
    Level,
    LevelTotals,
    Limits,
    Load,
    Measure,
    RequestResult,
    Spread,
    Throughput,
)


def spread(seconds: Iterable[float]) -> Spread | None:
    """In milliseconds. Percentiles are interpolated between ranks, as numpy's are."""
    values = sorted(1000 * each for each in seconds)
    if not values:
        return None
    cuts = quantiles(values, n=100, method="inclusive") if len(values) > 1 else values * 99
    p50, p90, p95, p99 = (cuts[percent - 1] for percent in (50, 90, 95, 99))
    return Spread(fmean(values), p50, p90, p95, p99, values[-1])


def samples(exchange: Exchange, measure: Measure) -> list[float]:
    if measure == "gap":
        return exchange.gaps
    if measure == "tpot":
        return [] if exchange.tpot is None else [exchange.tpot]
    return [exchange.ttft if measure == "ttft" else exchange.latency]


def is_good(exchange: Exchange, limits: Limits) -> bool:
    return all(
        1000 * max(samples(exchange, measure), default=0.0) <= limit
        for measure, limit in limits.items()
    )


def summarize(traffic: Traffic, load: Load, limits: Limits, server: LevelTotals | None) -> Level:
    exchanges = traffic.exchanges
    completed = [each for each in exchanges if not each.cause]
    seconds = traffic.ended - traffic.started
    good = sum(is_good(each, limits) for each in completed)
    client = _totals(completed)
    cached = client.cached_tokens
    examples = {each.cause: each.detail for each in reversed(exchanges)}
    causes = Counter(each.cause for each in exchanges if each.cause)
    level = Level(
        load=load,
        seconds=seconds,
        completed=len(completed),
        good=good,
        failed=causes.total(),
        unfinished=traffic.num_sent - len(exchanges),
        throughput=Throughput(
            requests=len(completed) / seconds,
            good_requests=good / seconds,
            prompt_tokens=client.prompt_tokens / seconds,
            output_tokens=client.output_tokens / seconds,
        ),
        milliseconds={
            measure: spread(value for each in completed for value in samples(each, measure))
            for measure in get_args(Measure)
        },
        cached_share=None if cached is None else cached / max(client.prompt_tokens, 1),
        tokens_are_estimated=not all(each.has_usage for each in completed),
        client=client,
        server=server,
        client_lag_ms=spread(traffic.lags),
        failures=[Failure(cause, count, examples[cause]) for cause, count in causes.most_common()],
        warnings=[],
        requests=[
            _record(each, traffic.started) for each in sorted(exchanges, key=lambda each: each.due)
        ],
    )
    level.warnings.extend(measurement_caveats(level, completed))
    return level


def _totals(completed: list[Exchange]) -> LevelTotals:
    cached = [each.cached_tokens for each in completed if each.cached_tokens is not None]
    decode_tokens = sum(each.decode_tokens for each in completed)
    decode_seconds = sum(each.decode_seconds for each in completed)
    return LevelTotals(
        requests=len(completed),
        prompt_tokens=sum(each.prompt_tokens for each in completed),
        cached_tokens=sum(cached) if cached else None,
        output_tokens=sum(each.output_tokens for each in completed),
        mean_ttft_ms=1000 * fmean(each.ttft for each in completed) if completed else None,
        mean_queue_ms=None,
        decode_tokens_per_second=decode_tokens / decode_seconds if decode_seconds else None,
    )


def _record(exchange: Exchange, started: float) -> RequestResult:
    is_whole = not exchange.cause
    return RequestResult(
        due_seconds=exchange.due - started,
        ttft_ms=1000 * exchange.ttft if is_whole else None,
        tpot_ms=1000 * exchange.tpot if is_whole and exchange.tpot is not None else None,
        latency_ms=1000 * exchange.latency,
        prompt_tokens=exchange.prompt_tokens if is_whole else None,
        cached_tokens=exchange.cached_tokens if is_whole else None,
        output_tokens=exchange.output_tokens if is_whole else None,
        failure=exchange.cause,
    )
