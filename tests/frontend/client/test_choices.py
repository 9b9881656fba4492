"""The choices of a prompt share it, and its echo, in every process."""

import gc
import weakref

import pytest

from stoker.frontend.errors import ApiError
from stoker.ipc.text import PrefilledText, StepText
from tests.support.crashing import System, in_loop
from tests.support.harness import text


def waiting(replica):
    return [each for each in replica.engine._processor.sequences.values() if not each.last_lease]


@in_loop
async def test_a_prompt_is_sent_and_kept_once_also_after_a_restart():
    calm, system = System(num_slots=2), System(num_slots=2)
    prompts = [text(50, 1), text(50, 2)]
    expected = await calm.finish([calm.submit(each, 9, n=40) for each in prompts])
    requests = [system.submit(each, 9, n=40, user=str(each)) for each in prompts]
    (replica,) = system.replicas
    assert [len(message.choices()) for message in replica.inbox] == [40, 40]
    for _ in range(2):
        for _ in range(30):
            system.turn()
            assert len({id(each.tokens) for each in waiting(replica) if not each.has_output}) <= 2
        assert len(waiting(replica)) > 10
        system.kill()
        system.revive()
    for reply, calm_reply in zip(await system.finish(requests), expected, strict=True):
        assert [each.text for each in reply] == [each.text for each in calm_reply]


@in_loop
async def test_an_echoed_prompt_is_scored_once_for_all_its_choices():
    system, options = System(), {"echo": True, "logprobs": 0, "prompt_logprobs": 0}
    requests = [system.submit(text(50, 1), 3, n=n, **options) for n in (5, 1)]
    reply, (alone,) = await system.finish(requests)
    assert (reply[0].text, reply[0].logprobs) == (alone.text, alone.logprobs)
    for choice in reply:
        assert [entry.token for entry in choice.logprobs[:50]] == text(50, 1)
        assert choice.logprobs[49] is reply[0].logprobs[49]
        assert choice.logprobs[50].offset == alone.logprobs[50].offset
    assert sum(len(c.targets) for p in system.replicas[0].runner.plans for c in p.chunks) == 2 * 49


@in_loop
async def test_a_choice_that_overtakes_the_first_waits_for_the_echo():
    system = System()
    generation = system.submit([5], 3, n=2, echo=True)
    for id, echo in (1, ""), (0, "The"):
        step = StepText(prefilled=[PrefilledText(id, 0, echo)], ids=[id], tokens=[9], texts=["!"])
        system.schedulers.on_step(step, 1.0)
    events = [(each.choice, each.text) for each in await anext(generation) if each.text]
    assert events == [(0, "The"), (1, "The"), (1, "!"), (0, "!")]


@in_loop
async def test_choices_spread_over_replicas_that_each_get_the_prompt_once():
    system = System(2, num_slots=4)
    generation = system.submit(text(50, 1), 3, n=8)
    assert [[len(m.choices()) for m in each.inbox] for each in system.replicas] == [[4], [4]]
    (reply,) = await system.finish([generation])
    assert [each.num_choice_tokens for each in reply] == [3] * 8


@in_loop
async def test_a_failed_generation_is_freed_without_a_garbage_collection():
    system = System()
    generation = system.submit([5], 3)
    system.schedulers.fail_all(ApiError(503, "closed"))
    gc.disable()
    try:
        with pytest.raises(ApiError, match="closed"):
            await generation.collect()
        left = weakref.ref(generation)
        del generation
        assert left() is None
    finally:
        gc.enable()
