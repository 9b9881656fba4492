"""What pings cost, and whether they are on time: `python -m stoker.scripts.dev.pings [FLAGS]`."""

import asyncio
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import psutil

from ..load.exchange import now
from .serving import LARGER_MODEL, flags_to_pass_on, new_parser, run_script, serve

NUM_STREAMS = 1000
OPENED_AT_ONCE = 50
SECONDS = 20
LONG_PROMPT_TOKENS = 6000
NUM_LONG_PROMPTS = 200  # more than any machine computes in the time


@dataclass
class Listener:
    heard_at: float = 0.0
    longest_gap: float = 0.0
    num_pings: int = 0
    num_chunks: int = 0
    opened: asyncio.Event = field(default_factory=asyncio.Event)

    async def listen(self, session: aiohttp.ClientSession, fields: dict[str, Any]) -> None:
        body = fields | {"max_tokens": 1, "stream": True, "sse_ping_interval": 1}
        async with session.post("/v1/completions", json=body) as response:
            if not response.ok:
                raise RuntimeError(f"a request failed: {await response.text()}")
            self.heard_at = now()
            self.opened.set()
            async for data in response.content.iter_any():
                self.note_gap()
                self.num_pings += data.count(b":\n\n")
                self.num_chunks += data.count(b"data: ")
        raise RuntimeError("a stream ended early, so the queue did not hold")

    def note_gap(self) -> None:
        previous, self.heard_at = self.heard_at, now()
        self.longest_gap = max(self.longest_gap, self.heard_at - previous)


async def main(flags: list[str]) -> None:
    async with serve(*flags, "--max-running-requests", 1) as server, asyncio.TaskGroup() as group:
        tasks = []

        async def open_stream(**fields: Any) -> Listener:
            listener = Listener()
            tasks.append(group.create_task(listener.listen(server.session, fields)))
            await listener.opened.wait()
            return listener

        prompts = [[100] * LONG_PROMPT_TOKENS] * NUM_LONG_PROMPTS
        prefilling = await open_stream(prompt=prompts, cache_prompt=False, priority=-1)
        waiting: list[Listener] = []
        for _ in range(NUM_STREAMS // OPENED_AT_ONCE):
            batch = [open_stream(prompt="Hello") for _ in range(OPENED_AT_ONCE)]
            waiting += await asyncio.gather(*batch)
            await asyncio.sleep(OPENED_AT_ONCE / NUM_STREAMS)  # pings all over the second
        await _measure(prefilling, waiting)
        for task in tasks:
            task.cancel()


async def _measure(prefilling: Listener, waiting: list[Listener]) -> None:
    (frontend,) = psutil.Process().children()

    def read() -> tuple[float, float, int]:
        return now(), sum(frontend.cpu_times()[:2]), sum(each.num_pings for each in waiting)

    before = read()
    await asyncio.sleep(SECONDS)
    seconds, used, num_pings = (new - old for new, old in zip(read(), before, strict=True))
    for listener in (prefilling, *waiting):
        listener.note_gap()
    print(
        f"{len(waiting)} waiting streams at interval 1 got {num_pings} pings in {seconds:.0f} s\n"
        f"the frontend's CPU: {100 * used / seconds:.1f}% of a core (target: under 5%)\n"
        f"longest gap while waiting: {max(each.longest_gap for each in waiting):.2f} s, "
        f"while prefilling: {prefilling.longest_gap:.2f} s (target: at most 1.5 s)\n"
        f"prompts of {LONG_PROMPT_TOKENS} tokens finished meanwhile: {prefilling.num_chunks}"
    )


if __name__ == "__main__":
    run_script(main(flags_to_pass_on(new_parser(__doc__), LARGER_MODEL)))
