"""The figures as rows of text, the same for the terminal and the HTML report."""

from collections.abc import Iterator

from msgspec.structs import astuple

from ...client.terminal import Table
from .results import Level, LevelTotals, Limits, Measure, Results, Spread

TITLES: dict[Measure, str] = {
    "ttft": "Time to first token",
    "gap": "Gap between tokens",
    "tpot": "Time per output token",
    "latency": "Whole latency",
}


def figure(value: float | None) -> str:
    """Three digits, or all of those before the point."""
    if value is None:
        return "-"
    decimals = 0 if isinstance(value, int) or value >= 100 else 1 if value >= 10 else 2
    return f"{value:,.{decimals}f}"


def describe_run(results: Results) -> list[tuple[str, str]]:
    return [
        ("Server", f"{results.url} ({results.endpoint})"),
        ("Model", results.model),
        ("Workload", results.workload),
        ("Seed", str(results.seed)),
    ]


def describe_level(level: Level, limits: Limits) -> list[tuple[str, str]]:
    rates, client = level.throughput, level.client
    requests = f"{level.completed} completed and {level.failed} failed in {level.seconds:.2f} s"
    if not level.completed:
        return [("Requests", requests)]
    prompt = f"{figure(client.prompt_tokens / level.completed)} prompt"
    if client.cached_tokens is not None:
        prompt += f" ({figure(client.cached_tokens / level.completed)} cached)"
    stated = ", ".join(f"{measure} <= {limit:g} ms" for measure, limit in limits.items())
    speeds = (
        f"{figure(rates.requests)} req/s, {figure(rates.output_tokens)} output tokens/s, "
        f"{figure(rates.prompt_tokens)} prompt tokens/s"
    )
    share = f"{level.good} of {level.completed + level.failed}"
    reused = [] if level.cached_share is None else [f"{level.cached_share:.1%} of prompt tokens"]
    return [
        ("Requests", requests),
        ("Mean tokens", f"{prompt}, {figure(client.output_tokens / level.completed)} output"),
        *(("Reused", text) for text in reused),
        ("Throughput", speeds),
        ("Goodput", f"{figure(rates.good_requests)} req/s: {share} had {stated}"),
    ]


def level_tables(level: Level) -> Iterator[Table]:
    latencies = [
        [TITLES[measure], *map(figure, astuple(spread))]
        for measure, spread in level.milliseconds.items()
        if spread
    ]
    if latencies:
        yield Table(["Milliseconds", *Spread.__struct_fields__], latencies)
    if level.server:
        client, server = _totals_column(level.client), _totals_column(level.server)
        rows = [[name, figure(client[name]), figure(server[name])] for name in client]
        yield Table(["As seen by", "client", "server"], rows)


def level_notes(level: Level) -> list[str]:
    failures = [f"Failed: {each.count} x {each.cause}: {each.example}" for each in level.failures]
    return failures + [f"Warning: {each}" for each in level.warnings]


def sweep_table(levels: list[Level]) -> Table:
    def row(level: Level) -> list[str]:
        rates, ttft, tpot = level.throughput, level.milliseconds["ttft"], level.milliseconds["tpot"]
        values: list[float | None] = [rates.requests, rates.good_requests, rates.output_tokens]
        for spread in (ttft, tpot):
            values += [spread.p50, spread.p99] if spread else [None, None]
        return [str(level.load), *map(figure, values), str(level.failed)]

    latencies = [f"{name} ms\n{rank}" for name in ("TTFT", "TPOT") for rank in ("p50", "p99")]
    head = ["Load", "req/s", "good\nreq/s", "output\ntok/s", *latencies, "failed"]
    return Table(head, [row(level) for level in levels])


def _totals_column(totals: LevelTotals) -> dict[str, float | None]:
    return {
        "Completed requests": totals.requests,
        "Prompt tokens": totals.prompt_tokens,
        "  of them cached": totals.cached_tokens,
        "Output tokens": totals.output_tokens,
        "Mean time to first token, ms": totals.mean_ttft_ms,
        "  of it in the queue": totals.mean_queue_ms,
        "Decode tokens/s of one stream": totals.decode_tokens_per_second,
    }
