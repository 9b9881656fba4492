import random

import pytest

from tests.engine.scheduler.harness import Harness
from tests.support.fake_model import GPU, POISON, SLOW_CPU, VOCAB_SIZE, Device

CRAWLING = Device(step=0.3, token=0.05, context=1e-4)


def submit_random(harness, rng):
    context = harness.runner.info.context_length
    prompt = []
    if harness.requests and rng.random() < 0.8:  # an earlier conversation, or a start of one
        earlier = rng.randrange(max(0, len(harness.requests) - 6), len(harness.requests))
        prompt = harness.requests[earlier].prompt + harness.replies[earlier].tokens * rng.randrange(
            2
        )
        prompt = prompt[: rng.choice([len(prompt), rng.randint(1, len(prompt))])]
    if not prompt or rng.random() < 0.6:
        prompt += rng.choices(range(3), k=rng.randint(1, rng.choice([4, context // 2])))
    if rng.random() < 0.03:
        prompt.append(POISON)
    prompt = prompt[: context - 1]
    harness.submit(
        prompt,
        max_tokens=min(rng.choice([0, 1, 2, 10, 30, 60]), context - len(prompt)),
        seed=rng.randrange(2),
        temperature=rng.choice([0.0, 1.0]),
        stop_token_ids=frozenset(rng.sample(range(VOCAB_SIZE), rng.choice([0, 0, 3]))),
        min_tokens=rng.choice([0, 5]),
        logprobs=rng.choice([None, 0]),
        prompt_logprobs=0 if rng.random() < 0.15 else None,
    )


def run_random_traffic(seed):
    rng = random.Random(seed)
    page_size = rng.choice([1, 2, 4, 16, 32])
    harness = Harness(
        device=rng.choice([GPU, SLOW_CPU, CRAWLING]),
        page_size=page_size,
        num_pages=max(3, rng.choice([24, 64, 200]) // page_size),
        num_slots=rng.choice([1, 3, 8, 8]),
        max_prefill_length=rng.choice([3, 16, 50, 512]),
    )
    while len(harness.requests) < 30:
        for _ in range(rng.choice([0, 1, 1, 4])):
            submit_random(harness, rng)
        if rng.random() < 0.2:
            harness.abort(len(harness.requests) - rng.randint(1, 6))
        harness.step(rng.choice([1, 1, 2, 10]))
    harness.finish()
    harness.check_replies()


@pytest.mark.parametrize("seed", range(150))
def test_every_reply_equals_its_solo_run_and_no_page_is_lost(seed):
    run_random_traffic(seed)


@pytest.mark.slow
def test_many_more_seeds():
    for seed in range(150, 1300):
        run_random_traffic(seed)
