"""Whether constrained replies validate, and their cost: `python -m stoker.scripts.dev.structured`.

Flags are passed to the server. It needs `jsonschema`, which the `dev` extra has.
"""

import asyncio
import json
import statistics
from typing import Any

from jsonschema import Draft202012Validator as Validator  # type: ignore[import-untyped]

from ..load.errors import LoadError
from .schemas import SCHEMAS
from .serving import SMALL_MODEL, Server, flags_to_pass_on, new_parser, run_script, serve

REPLIES_A_SCHEMA = 10
MAX_TOKENS = 128
NUM_ROUNDS = 5

Json = dict[str, Any]


async def _ask(server: Server, subject: str, is_constrained: bool, **fields: Any) -> Json:
    body: Json = {
        "messages": [{"role": "user", "content": f"Make up {subject}. Answer in JSON."}],
        "max_tokens": MAX_TOKENS,
        "temperature": 1,
        "seed": 0,
    }
    if is_constrained:
        named = {"name": "reply", "schema": SCHEMAS[subject]}
        body["response_format"] = {"type": "json_schema", "json_schema": named}
    reply: Json = await server.post("/v1/chat/completions", **body | fields)
    return reply


def _problem(subject: str, text: str) -> str | None:
    validator = Validator(SCHEMAS[subject], format_checker=Validator.FORMAT_CHECKER)
    try:
        return next((error.message for error in validator.iter_errors(json.loads(text))), None)
    except ValueError as error:
        return str(error)


async def _validate(server: Server) -> int:
    """Returns the number of invalid replies."""
    num_whole = num_invalid = 0
    for subject in SCHEMAS:
        for choice in (await _ask(server, subject, True, n=REPLIES_A_SCHEMA))["choices"]:
            if choice["finish_reason"] == "stop":
                num_whole += 1
                if problem := _problem(subject, text := choice["message"]["content"]):
                    num_invalid += 1
                    print(f"{subject}: {problem}: {text!r}")
    print(
        f"{len(SCHEMAS) * REPLIES_A_SCHEMA} replies over {len(SCHEMAS)} schemas: {num_whole} ended "
        f"with stop within {MAX_TOKENS} tokens, and {num_invalid} of those are invalid (target: 0)"
    )
    return num_invalid


async def _compare_rates(server: Server, num_at_once: int) -> None:
    shares = [100 * await _rate_over_plain(server, num_at_once) for _ in range(NUM_ROUNDS)]
    print(
        f"{num_at_once} at once: a constrained stream has {statistics.median(shares):.1f}% of the "
        f"plain rate (target: at least 90%); by round: {', '.join(f'{s:.1f}' for s in shares)}"
    )


async def _rate_over_plain(server: Server, num_at_once: int) -> float:
    """Each constrained batch is followed by a plain one whose replies have the same lengths."""
    subjects = list(SCHEMAS)
    constrained: list[Json] = []
    plain: list[Json] = []
    for start in range(0, len(subjects), num_at_once):
        batch = subjects[start : start + num_at_once]
        replies = await asyncio.gather(*(_ask(server, subject, True) for subject in batch))
        constrained += replies
        lengths = [reply["usage"]["completion_tokens"] for reply in replies]
        plain += await asyncio.gather(
            *(
                _ask(server, subject, False, max_tokens=length, ignore_eos=True)
                for subject, length in zip(batch, lengths, strict=True)
            )
        )
    return _decode_rate(constrained) / _decode_rate(plain)


def _decode_rate(replies: list[Json]) -> float:
    """Of the tokens after each reply's first."""
    timings = [reply["timings"] for reply in replies]
    seconds: float = sum(each["predicted_ms"] for each in timings) / 1000
    return int(sum(each["predicted_n"] - 1 for each in timings)) / seconds


async def main(flags: list[str]) -> None:
    # Guesses would succeed more often in one kind of text than in the other, and blur the rates.
    async with serve("--speculation", "none", *flags) as server:
        num_invalid = await _validate(server)
        for num_at_once in (1, 10):
            await _compare_rates(server, num_at_once)
    if num_invalid:
        raise LoadError(f"{num_invalid} replies do not match their schemas")


if __name__ == "__main__":
    run_script(main(flags_to_pass_on(new_parser(__doc__), SMALL_MODEL)))
