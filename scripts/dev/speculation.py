"""Speculation on and off: `python -m stoker.scripts.dev.speculation [--rounds N] [SERVER FLAGS]`."""

import asyncio
import random
import statistics
import time
from typing import Any, NamedTuple

from ...cli.values import whole
from ..load.errors import LoadError
from .serving import LARGER_MODEL, Server, flags_to_pass_on, new_parser, run_script, serve

CODE = '''\
def read_orders(path):
    """Return the orders in a file, the newest first."""
    orders = []
    with open(path, encoding="utf-8") as file:
        for number, line in enumerate(file, 1):
            if not line.strip() or line.startswith("#"):
                continue
            fields = line.rstrip().split(";")
            if len(fields) != 4:
                raise ValueError(f"line {number} has {len(fields)} fields, not 4")
            day, customer, article, amount = fields
            orders.append(Order(parse_day(day), customer, article, int(amount)))
    orders.sort(key=lambda order: order.day, reverse=True)
    return orders
'''
LETTER = """\
Dear Ms Okafor, thank you for your letter of 3 March. We are sorry that the lamp arrived with a \
cracked shade, and that nobody answered when you rang our shop on Tuesday. A new lamp left our \
warehouse this morning and should reach you by Tuesday of next week. You need not send the broken \
one back. We have also refunded the cost of delivery, which will show on your statement within \
five working days. If anything else is amiss, please write to me directly, or ring on any Tuesday \
or Friday, when I am in the shop myself. With kind regards, the manager of customer service."""
QUESTIONS = [
    "Why is the sky blue?",
    "Write a short story about a lighthouse keeper.",
    "How should I prepare for a job interview?",
]
PERSON = {"properties": {"name": {"type": "string"}}, "required": ["name"], "type": "object"}
PEOPLE = {"type": "array", "items": PERSON, "minItems": 50}  # longer than any reply here

Body = dict[str, Any]


class Run(NamedTuple):
    texts: list[str]
    tokens_per_second: float
    num_drafted: int
    num_accepted: int


def chat(question: str, max_tokens: int, temperature: float = 0.0) -> Body:
    messages = [{"role": "user", "content": question}]
    return {"messages": messages, "max_tokens": max_tokens, "temperature": temperature, "seed": 1}


def noise(seed: int, num_tokens: int) -> Body:
    prompt = random.Random(seed).choices(range(1000, 30000), k=16)
    options = {"ignore_eos": True, "temperature": 1.0, "top_k": 40, "seed": seed}
    return {"prompt": prompt, "max_tokens": num_tokens} | options


# Each is a list of waves, whose requests are sent together.
WORKLOADS: dict[str, list[list[Body]]] = {
    "edit code": [[chat(f"Rename `orders` to `rows` in this code:\n\n```python\n{CODE}```", 200)]],
    "reword a letter": [
        [chat(f"Rewrite this text, replacing 'Tuesday' with 'Monday':\n\n{LETTER}", 140)]
    ],
    "chat, greedy": [[chat(question, 80)] for question in QUESTIONS],
    "chat, temperature 0.8": [[chat(question, 80, 0.8)] for question in QUESTIONS],
    "random prompt": [[noise(0, 128)]],
    "16 random prompts": [[noise(seed, 64) for seed in range(16)]],
}


async def run(server: Server, waves: list[list[Body]]) -> Run:
    replies, start = [], time.perf_counter()
    for wave in waves:
        path = "/v1/chat/completions" if "messages" in wave[0] else "/v1/completions"
        replies += await asyncio.gather(*(server.post(path, **body) for body in wave))
    seconds = time.perf_counter() - start
    choices, timings = [r["choices"][0] for r in replies], [r["timings"] for r in replies]
    return Run(
        [each["message"]["content"] if "message" in each else each["text"] for each in choices],
        sum(each["predicted_n"] for each in timings) / seconds,
        sum(each.get("draft_n", 0) for each in timings),
        sum(each.get("draft_n_accepted", 0) for each in timings),
    )


async def compare_grammar(server: Server, name: str, num_rounds: int) -> None:
    plain = WORKLOADS[name]
    held = [[body | {"json_schema": PEOPLE} for body in wave] for wave in plain]
    await run(server, [[held[0][0] | {"max_tokens": 1}]])  # compiles it
    pairs = [(await run(server, plain), await run(server, held)) for _ in range(num_rounds)]
    print(row(name, pairs), flush=True)


def row(name: str, pairs: list[tuple[Run, Run]]) -> str:
    rates = [(off.tokens_per_second, on.tokens_per_second) for off, on in pairs]
    off, on = map(statistics.median, zip(*rates, strict=True))
    return f"{name:<24}{off:>8.1f}{on:>8.1f}{statistics.median(b / a for a, b in rates):>8.2f}"


async def main(num_rounds: int, flags: list[str]) -> None:
    speculation = ["--num-tokens", "16384", *flags, "--speculation"]
    async with serve(*speculation, "none") as off, serve(*speculation, "ngram") as on:
        print(f"{'tokens/s':<24}{'off':>8}{'on':>8}{'ratio':>8}  right guesses")
        for name, waves in WORKLOADS.items():
            prompts = [[body | {"max_tokens": 1} for body in wave] for wave in waves]
            for server in (off, on):  # so that every round finds them in the cache
                await run(server, prompts)
            pairs = [(await run(off, waves), await run(on, waves)) for _ in range(num_rounds)]
            if any(plain.texts != guessed.texts for plain, guessed in pairs):
                raise LoadError(f"{name}: speculation changed the text")
            last = pairs[-1][1]
            print(f"{row(name, pairs)}  {last.num_accepted} of {last.num_drafted}", flush=True)
        print("A JSON schema off and on, without speculation")
        for name in ("random prompt", "16 random prompts"):
            await compare_grammar(off, name, num_rounds)


if __name__ == "__main__":
    parser = new_parser(__doc__)
    parser.add_argument("--rounds", type=whole(1), default=3)
    run_script(main(parser.parse_known_args()[0].rounds, flags_to_pass_on(parser, LARGER_MODEL)))
