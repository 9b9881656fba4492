"""How a CPU server behaves, other than its speed: `python -m stoker.scripts.dev.footprint [FLAGS]`."""

import asyncio
import random
import statistics

import psutil

from ..load.client import Client, Target, connect
from ..load.errors import LoadError
from ..load.exchange import Exchange, Request, message, now
from .serving import LARGER_MODEL, flags_to_pass_on, new_parser, run_script, serve

NUM_STARTS = 3
NUM_STREAMS = 4
LONG_PROMPT_WORDS = 3000
IDLE_SECONDS = 10
# One plain token over and over: a token that shows no text would make two gaps read as one.
FIELDS = {"logit_bias": {"1000": 100}}
WORDS = ["red", "blue", "cat", "dog", "sun", "moon", "tree", "river", "stone", "bird"]


async def main(flags: list[str]) -> None:
    for run in range(NUM_STARTS):
        start = now()
        async with (
            serve(*flags) as server,
            connect(Target(url=f"{server.url}/v1", fields=FIELDS)) as client,
        ):
            first = await _ask(client, 5, 1)
            print(f"from the command to the first token: {first.first_token - start:.1f} s")
            if run == NUM_STARTS - 1:
                _show_memory("memory after that")
                await _measure_gaps(client)
                _show_memory("memory after that")
                await _measure_idle()


async def _ask(client: Client, num_words: int, max_tokens: int) -> Exchange:
    text = " ".join(random.choices(WORDS, k=num_words))
    exchange, _ = await client.send(Request([message("user", text)], max_tokens))
    if exchange.cause:
        raise LoadError(f"a request failed: {exchange.cause}: {exchange.detail}")
    return exchange


async def _measure_gaps(client: Client) -> None:
    async def keep_streaming() -> list[float]:
        gaps = []
        while not long.done():
            gaps += (await _ask(client, 5, 64)).gaps
        return gaps

    async def interrupt() -> Exchange:
        await asyncio.sleep(2)
        return await _ask(client, 5, 1)

    long = asyncio.create_task(_ask(client, LONG_PROMPT_WORDS, 1))
    short = asyncio.create_task(interrupt())
    streams = await asyncio.gather(*(keep_streaming() for _ in range(NUM_STREAMS)))
    gaps = [1e3 * gap for stream in streams for gap in stream]
    percentiles = statistics.quantiles(gaps, n=100)
    print(
        f"a prompt of {long.result().prompt_tokens} tokens beside {NUM_STREAMS} streams: "
        f"{long.result().ttft:.1f} s\n"
        f"their gaps: median {percentiles[49]:.0f} ms, 99th percentile {percentiles[98]:.0f}, "
        f"longest {max(gaps):.0f}\n"
        f"first token of a short prompt meanwhile: {(await short).ttft:.2f} s"
    )


async def _measure_idle() -> None:
    def used() -> float:
        return sum(sum(process.cpu_times()[:2]) for process in _server_processes())

    await asyncio.sleep(1)
    before = used()
    await asyncio.sleep(IDLE_SECONDS)
    print(f"CPU time in {IDLE_SECONDS} idle seconds: {used() - before:.2f} s")


def _show_memory(label: str) -> None:
    total = sum(process.memory_full_info().pss for process in _server_processes())
    print(f"{label}, all processes (PSS): {total / 1e6:.0f} MB")


def _server_processes() -> list[psutil.Process]:
    return psutil.Process().children(recursive=True)


if __name__ == "__main__":
    run_script(main(flags_to_pass_on(new_parser(__doc__), LARGER_MODEL)))
