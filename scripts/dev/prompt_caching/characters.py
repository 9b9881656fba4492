"""Many characters with prompts of their own, beside one user who floods the pool."""

import asyncio
import itertools
from argparse import Namespace
from collections.abc import Callable, Iterable

from ..serving import Server, serve
from .harness import Setup, show

CHARACTERS_AT_ONCE = 20
FLOODERS = 2  # requests that the one user keeps open


def add_flags(add: Callable[..., object]) -> None:
    add("--characters", type=int, default=100, help="each is a user")
    add("--character-tokens", type=int, default=500, help="of each one's prompt")
    add("--pool-ratio", type=float, default=1.25, help="the pool over the characters' prompts")
    add("--flood-ratio", type=float, default=1.0, help="the flood over the pool")


async def run(setup: Setup, flags: Namespace) -> None:
    size = flags.character_tokens
    prompts = [setup.fresh_tokens(size) for _ in range(flags.characters)]
    pool = int(flags.pool_ratio * size * flags.characters)
    turns = asyncio.Semaphore(CHARACTERS_AT_ONCE)
    num_flooded = 0

    async def speak(server: Server, number: int) -> int:
        prompt = prompts[number] + setup.fresh_tokens(flags.question_tokens)
        async with turns:
            return min(await _complete(server, prompt, f"character {number}"), size)

    async def visit_all(server: Server) -> list[int]:
        """How many tokens of its own prompt each character finds cached."""
        return await asyncio.gather(*(speak(server, number) for number in range(len(prompts))))

    async def flood(server: Server, requests: Iterable[int]) -> None:
        async def send() -> None:
            nonlocal num_flooded
            for _ in requests:
                await _complete(server, setup.fresh_tokens(size), "flooder")
                num_flooded += size

        await asyncio.gather(*(send() for _ in range(FLOODERS)))

    print(f"{len(prompts)} characters of {size} tokens and a flood, with no disk tier", flush=True)
    async with serve(*setup.server_flags, "--num-tokens", pool) as server:
        show("KV pool", server.logged(r"KV pool +(\d+ tokens)")[1][1])
        show("cached at the first visit", f"{sum(await visit_all(server))} tokens")
        await flood(server, iter(range(int(flags.flood_ratio * pool / size))))
        show("flooded with", f"{num_flooded} fresh tokens")
        second_visit = asyncio.ensure_future(visit_all(server))
        await flood(
            server, itertools.takewhile(lambda _: not second_visit.done(), itertools.count())
        )
        kept = await second_visit
    share = sum(kept) / (size * len(prompts))
    show("cached at the second visit, as it goes on", f"{sum(kept)} tokens, {share:.1%}")
    show("the character that kept least", f"{min(kept)} of {size} tokens")


async def _complete(server: Server, prompt: list[int], user: str) -> int:
    reply = await server.post("/v1/completions", prompt=prompt, max_tokens=1, user=user)
    num_cached_tokens: int = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
    return num_cached_tokens
