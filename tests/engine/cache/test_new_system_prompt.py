"""The system prompt is replaced under running sequences, pins and cached prefixes."""

import random

import pytest

from stoker.ipc.calls import CallRefused, Done, SetSystemPrompt
from tests.support.harness import Harness, text

OLD, QUESTION = text(42, 1), text(9, 2)


def test_a_running_sequence_keeps_the_old_pages_and_they_leave_with_it():
    harness, new = Harness(system_prompt=OLD, page_size=4, num_pages=100), text(30, 3)
    running = harness.submit(OLD + QUESTION, 40)
    harness.step(3)
    assert isinstance(harness.call(SetSystemPrompt, tokens=new), Done)
    assert (running.reason, harness.pool.num_pinned) == (None, 11 + 8)
    assert harness.ask(new + QUESTION).num_cached_tokens == len(new)
    assert (harness.pool.num_pinned, harness.engine.admission.num_preemptions) == (8, 0)
    harness.check_replies()


def test_a_pin_that_continued_the_old_one_is_found_again():
    harness = Harness(system_prompt=OLD, page_size=4, num_pages=100)
    harness.pin("rules", OLD + QUESTION)
    harness.call(SetSystemPrompt, tokens=OLD[:10] + text(30, 3))
    harness.finish()
    assert harness.ask([*OLD, *QUESTION, 1]).num_cached_tokens == len(OLD + QUESTION)
    harness.check_replies()


def test_one_that_does_not_fit_beside_the_old_is_refused():
    harness = Harness(system_prompt=OLD, page_size=4, num_pages=20)
    assert isinstance(harness.call(SetSystemPrompt, tokens=text(42, 3)), CallRefused)
    assert isinstance(harness.call(SetSystemPrompt, tokens=OLD), Done)
    assert harness.ask(OLD + QUESTION).num_cached_tokens == len(OLD)


@pytest.mark.parametrize("seed", range(12))
def test_random_replacements_change_no_reply_and_lose_no_page(seed, tmp_path):
    rng, folder = random.Random(seed), tmp_path if seed % 2 else None
    harness = Harness(system_prompt=OLD, page_size=4, num_pages=64, folder=folder, block_tokens=8)
    # They have the same tokens at the same places, after different beginnings.
    systems = [OLD, [5, *OLD[1:]], OLD[:20], OLD[:13] + text(35, 4), OLD + text(6, 5)]
    for _ in range(60):
        prompt = rng.choice(systems)[: rng.choice([22, 99])] + text(
            rng.randrange(9), rng.randrange(3)
        )
        if (choice := rng.random()) < 0.2:
            assert isinstance(harness.call(SetSystemPrompt, tokens=rng.choice(systems)), Done)
        elif choice < 0.35:
            harness.pin(rng.choice("abc"), prompt)
        else:
            harness.submit(prompt, rng.randrange(1, 20))
        harness.step(rng.randrange(3))
    harness.finish()
    harness.check_replies()
    assert len(harness.engine.cache.system_leases) == 1
