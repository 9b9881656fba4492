"""The warnings that say when a level's figures are not what they seem."""

from collections.abc import Iterator

from ...client.exchange import Exchange
from ..workloads.filler import Filler
from ..workloads.scenarios import Scenario
from .results import Level

MAX_USUAL_LAG_MS = 10.0  # at the 99th percentile
MAX_LAG_MS = 100.0
MAX_TOKENS_PER_CHUNK = 1.2
CHANCE_TOKENS = 4  # that made-up prompts may have in common at their start


def measurement_caveats(level: Level, completed: list[Exchange]) -> Iterator[str]:
    """Where the measurement itself was at fault."""
    lag = level.client_lag_ms
    if lag and (lag.p99 > MAX_USUAL_LAG_MS or lag.max > MAX_LAG_MS):
        yield (
            f"this client ran late, by {lag.p99:.0f} ms at p99 and {lag.max:.0f} ms at most, and "
            "the latencies include that; give it a free core"
        )
    if level.unfinished:
        yield (
            f"{level.unfinished} unfinished at the interruption and left out, so throughput reads "
            "low, and so may the latencies"
        )
    if level.tokens_are_estimated:
        yield "the server reported no usage, so token counts are estimates from words and chunks"
    chunks = sum(len(each.chunk_times) for each in completed)
    if chunks and (ratio := level.client.output_tokens / chunks) > MAX_TOKENS_PER_CHUNK:
        yield f"{ratio:.1f} tokens came for each chunk of text; gaps are between those chunks"
    if level.server and level.server.requests != level.completed:
        yield (
            f"the server counted {level.server.requests} completed requests to this client's "
            f"{level.completed}, so its figures cover other traffic"
        )


def workload_caveats(
    level: Level, scenario: Scenario, filler: Filler, ignores_eos: bool
) -> Iterator[str]:
    """Where the server worked on something other than the scenario."""
    if (template := filler.template_tokens) >= scenario.prompt_tokens.lowest:
        yield f"prompts are longer than asked, since the template alone has {template:.0f} tokens"
    is_short = level.client.output_tokens < level.completed * scenario.output_tokens.lowest
    if is_short and ignores_eos and not level.tokens_are_estimated:
        yield "replies were shorter than asked: the server lacks ignore_eos, or the context is full"
    # Nothing in this run came before the first request, so only the template can be cached.
    cached = level.requests[0].cached_tokens or 0
    if scenario.tool_calls:  # any agent may be served first, and tools add to the template's text
        cached = min(each.cached_tokens or 0 for each in level.requests)
        template += scenario.prefix_tokens / 2
    if cached > template + CHANCE_TOKENS:
        yield (
            f"the first request already had {cached} tokens in the cache; if this --seed has run "
            "before, take another or restart the server"
        )
