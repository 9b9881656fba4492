"""Reads the server's own figures for a level from `GET /v1/stats`, if it has that route."""

from http import HTTPStatus

from msgspec import DecodeError, Struct, json

from ...client.client import Client
from ...client.errors import RequestError
from .results import LevelTotals


class Counters(Struct):
    completed: int
    prompt_tokens_total: int
    cached_prompt_tokens_total: int
    completion_tokens_total: int
    prefill_seconds_total: float  # from arrival to first token, so it includes the queue's
    decode_seconds_total: float
    decode_tokens_total: int
    queue_seconds_total: float | None = None
    prefilled: int | None = None  # the requests that the two sums of waiting are over


class Stats(Struct):
    instance_id: str
    requests: Counters


async def poll(client: Client) -> Stats | None:
    try:
        status, body = await client.get("stats")
        return json.decode(body, type=Stats) if status == HTTPStatus.OK else None
    except (RequestError, DecodeError, UnicodeError):
        return None


def subtract(after: Stats | None, before: Stats | None) -> LevelTotals | None:
    """None unless one and the same process answered both polls, and completed something."""
    if after is None or before is None or after.instance_id != before.instance_id:
        return None
    new, old = after.requests, before.requests
    if (requests := new.completed - old.completed) <= 0:
        return None
    timed, queue_ms = (new.prefilled or 0) - (old.prefilled or 0) or requests, None
    if new.queue_seconds_total is not None and old.queue_seconds_total is not None:
        queue_ms = 1000 * (new.queue_seconds_total - old.queue_seconds_total) / timed
    decode_tokens = new.decode_tokens_total - old.decode_tokens_total
    decode_seconds = new.decode_seconds_total - old.decode_seconds_total
    return LevelTotals(
        requests=requests,
        prompt_tokens=new.prompt_tokens_total - old.prompt_tokens_total,
        cached_tokens=new.cached_prompt_tokens_total - old.cached_prompt_tokens_total,
        output_tokens=new.completion_tokens_total - old.completion_tokens_total,
        mean_ttft_ms=1000 * (new.prefill_seconds_total - old.prefill_seconds_total) / timed,
        mean_queue_ms=queue_ms,
        decode_tokens_per_second=decode_tokens / decode_seconds if decode_seconds > 0 else None,
    )
