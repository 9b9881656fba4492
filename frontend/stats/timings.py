"""llama.cpp's `timings`, for one choice or for all those of a request."""

from msgspec import Struct

from .record import Timeline


class Timings(Struct, omit_defaults=True):
    cache_n: int
    prompt_n: int  # computed: the prompt is `cache_n + prompt_n` long
    prompt_ms: float
    prompt_per_token_ms: float
    prompt_per_second: float
    predicted_n: int
    predicted_ms: float
    predicted_per_token_ms: float
    predicted_per_second: float
    queue_ms: float
    draft_n: int | None = None  # both are left out if nothing was guessed
    draft_n_accepted: int | None = None


def make_timings(timelines: list[Timeline]) -> Timings:
    """The tokens of the first reply took none of `predicted_ms`, so its rates leave them out."""
    prompts = [each for each in timelines if each.counts_prompt] or timelines
    cache_n = sum(each.num_cached_tokens for each in prompts)
    prompt_n = sum(each.num_prompt_tokens for each in prompts) - cache_n
    predicted_n = sum(each.num_tokens for each in timelines)

    queued_at = timelines[0].record.queued_at
    launches = [each.launched_at for each in timelines if each.launched_at is not None]
    launched_at = min(launches, default=queued_at)
    firsts = [each.first_at for each in timelines if each.first_at is not None]
    first_at = min(firsts, default=launched_at)
    prefilled_at = max(each.first_at or launched_at for each in prompts)
    last_at = max(first_at, *(each.last_at for each in timelines))
    num_decoded = max(0, predicted_n - firsts.count(first_at))
    num_drafted = sum(each.num_drafted for each in timelines)
    return Timings(
        cache_n,
        prompt_n,
        *_speed(prompt_n, prefilled_at - launched_at),
        predicted_n,
        *_speed(num_decoded, last_at - first_at),
        milliseconds(launched_at - queued_at),
        num_drafted or None,
        sum(each.num_accepted for each in timelines) if num_drafted else None,
    )


def milliseconds(seconds: float) -> float:
    return round(1000 * seconds, 3)


def _speed(num_tokens: int, seconds: float) -> tuple[float, float, float]:
    """Milliseconds in all, milliseconds a token, and tokens a second."""
    if not num_tokens or seconds <= 0:
        return milliseconds(seconds), 0.0, 0.0
    return milliseconds(seconds), milliseconds(seconds / num_tokens), round(num_tokens / seconds, 3)
