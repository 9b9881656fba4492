"""The `timings` of a reply, in llama.cpp's form, which the OpenAI routes give too."""

from msgspec import Struct

from ...client.generation import Event, Generation
from ...http.wire import milliseconds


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
    draft_n: int | None = None  # both are left out if nothing was drafted
    draft_n_accepted: int | None = None


def make_timings(generation: Generation, event: Event | None = None) -> Timings:
    """Those of the event's choice as of that event, or without one of the whole request.

    The tokens of the first step took none of `predicted_ms`, so its rates leave them out.
    """
    sequences = [generation.sequences[event.choice]] if event else generation.sequences
    prompts = [each for each in sequences if each.counts_prompt] or sequences
    cache_n = sum(each.num_cached_tokens for each in prompts)
    prompt_n = sum(len(each.prompt) for each in prompts) - cache_n
    predicted_n = event.num_choice_tokens if event else generation.num_completion_tokens

    queued_at = generation.queued_at
    starts = [each.started_at for each in sequences if each.started_at is not None]
    started_at = min(starts, default=queued_at)
    firsts = [each.first_at for each in sequences if each.first_at is not None]
    first_at = min(firsts, default=started_at)
    prefilled_at = max(each.first_at or started_at for each in prompts)
    last_at = max(first_at, event.time if event else max(each.last_at for each in sequences))
    num_decoded = max(0, predicted_n - firsts.count(first_at))
    num_drafted = sum(each.num_drafted for each in sequences)
    return Timings(
        cache_n,
        prompt_n,
        *_speed(prompt_n, prefilled_at - started_at),
        predicted_n,
        *_speed(num_decoded, last_at - first_at),
        milliseconds(started_at - queued_at),
        num_drafted or None,
        sum(each.num_accepted for each in sequences) if num_drafted else None,
    )


def _speed(num_tokens: int, seconds: float) -> tuple[float, float, float]:
    """Milliseconds in all, milliseconds a token, and tokens a second."""
    if not num_tokens or seconds <= 0:
        return milliseconds(seconds), 0.0, 0.0
    return milliseconds(seconds), milliseconds(seconds / num_tokens), round(num_tokens / seconds, 3)
