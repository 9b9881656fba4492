"""Same request, same bits, whatever snapshot or window it resumed from."""

import pytest

from tests.support.checkpoints import write_checkpoint
from tests.support.engine import load
from tests.support.gemma_checkpoints import LARGE
from tests.support.harness import Harness, text

SYSTEM = text(150, 1)
PROMPTS = [
    SYSTEM + text(60, 2),
    SYSTEM + text(60, 2)[:45] + text(30, 3),
    SYSTEM[:107] + text(50, 4),  # these recompute into pages that the others read
    SYSTEM[:75] + text(9, 5) * 4,
    SYSTEM + text(60, 2),
]
SLOW = ["qwen3_next", "qwen4_exp_text", "gemma2", "gemma4_text", "gpt_oss"]
FAMILIES = ["qwen3_5_text", "gemma3_text", *(pytest.param(n, marks=pytest.mark.slow) for n in SLOW)]


@pytest.fixture(scope="module", params=FAMILIES)
def folder(request, tmp_path_factory):
    fields = LARGE if request.param == "gemma4_text" else {}
    return write_checkpoint(tmp_path_factory.mktemp("model"), request.param, **fields)


def submit(harness, prompt, **cache):
    return harness.submit(prompt, 70, logprobs=2, temperature=0.0, cache=cache)


@pytest.fixture(scope="module")
def expected(folder):
    harness = Harness(load(folder, speculation="none"))
    assert harness.runner.info.needs_snapshots
    for prompt in PROMPTS:
        submit(harness, prompt, read=False, max_stored_tokens=0)
        harness.finish()
    return harness.replies


@pytest.mark.parametrize("speculation", ["none", "ngram"])
@pytest.mark.parametrize("max_prefill_length", [23, 512])
def test_a_reply_is_the_same_in_a_cold_crowd_and_from_the_cache(
    folder, expected, speculation, max_prefill_length
):
    harness = Harness(load(folder, speculation=speculation, max_prefill_length=max_prefill_length))
    for _ in range(2):
        replies = [submit(harness, prompt) for prompt in PROMPTS]
        harness.finish()
        assert replies == expected
    assert all(reply.num_cached_tokens > 90 for reply in replies)


def test_a_reply_is_the_same_while_others_recompute_the_pages_that_it_reads(folder, expected):
    harness, replies = Harness(load(folder, max_prefill_length=23)), []
    for prompt in PROMPTS:
        replies.append(submit(harness, prompt))
        harness.step_until(lambda: replies[-1].tokens)
    harness.finish()
    assert replies == expected
    assert harness.engine.status().num_recomputed_tokens or harness.runner.info.window


def test_a_reply_is_the_same_when_it_is_preempted(folder, expected):
    harness = Harness(load(folder, max_running_requests=2, speculation="none"))
    replies = [submit(harness, prompt) for prompt in PROMPTS]
    for tenant in "ABC":
        harness.step(25)
        harness.submit(text(9, 6), tenant=tenant)
    harness.finish()
    assert replies == expected
    assert harness.engine.admission.num_preemptions


def test_a_next_turn_is_the_same_from_the_end_of_the_reply(folder):
    harness = Harness(load(folder, speculation="ngram"))
    first = submit(harness, PROMPTS[3])
    harness.finish()
    history = PROMPTS[3] + first.tokens
    cached, cold = (submit(harness, history + text(9, 7), read=read) for read in (True, False))
    harness.finish()
    assert cached == cold
    assert cached.num_cached_tokens >= len(history) - 1
