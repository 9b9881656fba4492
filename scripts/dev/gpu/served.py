"""The same workloads through the whole server, streamed over HTTP."""

import asyncio
import re
import sys
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager

import aiohttp

from ....ipc.sequences import Generate
from ...client.own_server import own_server
from ..soak.cases import CHAT, COMPLETIONS
from ..soak.replies import read_reply
from ..soak.traffic import ask
from .findings import Finding, rate, within
from .scale import SETTINGS, scaled
from .shapes import QWEN3_06B, Config, model_folder
from .workloads import BATCH, ONE_STREAM, Workload

NUM_GRAMMARS = scaled(20, 2)
CHAT_TOKENS = scaled(64, 4)


def chat() -> Iterator[Finding]:
    yield from asyncio.run(_chat())


def check() -> Iterator[Finding]:
    for name, workload in (("one stream", ONE_STREAM), ("batch", BATCH)):
        yield from asyncio.run(_measure_served(name, workload))


async def _chat() -> list[Finding]:
    """A bias makes the random weights write only the letter a, whose token is its byte."""
    body = {
        "messages": [{"role": "user", "content": "Hello"}],
        "max_tokens": CHAT_TOKENS,
        "logit_bias": {ord("a"): 100},
    }
    config = QWEN3_06B | {"num_hidden_layers": 4}
    async with _serving(config) as (url, start_up), aiohttp.ClientSession(url) as session:
        text = (await ask(session, CHAT, body | {"stream": True})).texts["text 0"]
    return [start_up, {"name": "streamed reply", "ok": text == "a" * CHAT_TOKENS, "text": text}]


async def _measure_served(name: str, workload: Workload) -> list[Finding]:
    async with _serving(workload.config) as (url, start_up):
        rates = [await measure(url, workload.requests(run)) for run in range(2)]
        return [
            start_up | {"name": f"{name}, start-up"},
            rate(f"{name}, served", rates, workload.targets),
            within(f"{name}, replies outside their grammar", await ungrammatical(url), 0),
        ]


@asynccontextmanager
async def _serving(config: Config) -> AsyncIterator[tuple[str, Finding]]:
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in SETTINGS.items()]
    with model_folder(config) as folder:
        async with serving(["--model", folder, "--dummy-weight", *flags]) as started:
            yield started


@asynccontextmanager
async def serving(flags: list[str]) -> AsyncIterator[tuple[str, Finding]]:
    """Yields the URL, and the summary's facts. The back end is the server's own choice."""
    log, start = list[str](), time.perf_counter()

    def note(line: str) -> None:
        log.append(line)
        print(line, file=sys.stderr)

    async with own_server(flags, note) as url:
        facts = dict(re.findall(r"(?m)^  (\S.*?)  +(.*)", "\n".join(log)))
        ok = facts["back end"].startswith("cuda") and "WARNING" not in facts
        seconds = round(time.perf_counter() - start, 1)
        yield url, {"name": "start-up", "ok": ok, "seconds": seconds, **facts}


async def ungrammatical(url: str) -> int:
    """Each request has a pattern of its own, and random weights would never keep to it."""

    async def breaks(index: int) -> bool:
        pattern = f"{index}:[a-f]{{{5 + index}}}"
        body = {"prompt": [7] * (1 + index), "max_tokens": 64, "guided_regex": pattern}
        async with session.post(COMPLETIONS, json=body) as response:
            return not re.fullmatch(pattern, (await response.json())["choices"][0]["text"])

    async with aiohttp.ClientSession(url, raise_for_status=True) as session:
        return sum(await asyncio.gather(*map(breaks, range(NUM_GRAMMARS))))


async def measure(url: str, requests: list[Generate]) -> float:
    """Output tokens a second."""
    seconds, streams = await stream_all(url, requests)
    counts = [read_reply(COMPLETIONS, *each, is_stream=True).completion_tokens for each in streams]
    if counts != (asked := [request.max_tokens for request in requests]):
        raise RuntimeError(f"{sum(counts)} tokens came of {sum(asked)}")
    return sum(counts) / seconds


async def stream_all(url: str, requests: list[Generate]) -> tuple[float, list[tuple[int, bytes]]]:
    """The seconds for all at once, and each one's status and stream, unparsed to spare the CPU."""
    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as session:
        start = time.perf_counter()
        streams = await asyncio.gather(*(_complete(session, request) for request in requests))
        return time.perf_counter() - start, streams


async def _complete(session: aiohttp.ClientSession, request: Generate) -> tuple[int, bytes]:
    body = {
        "prompt": request.prompt,
        "max_tokens": request.max_tokens,
        "temperature": request.sampling.temperature,
        "seed": request.sampling.seed,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    async with session.post(COMPLETIONS, json=body) as response:
        return response.status, await response.read()
