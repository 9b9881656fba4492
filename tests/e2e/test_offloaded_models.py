"""Quantised weights in host memory, beside ranks, replicas and drafts, on real servers."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.checkpoints import write_checkpoint
from tests.support.quantized import write_as
from tests.support.server import Server, wait_until
from tests.support.tiny_tokenizer import write_tokenizer

pytestmark = pytest.mark.slow

OFFLOAD = ["--moe-strategy", "offload", "--moe-cache-size", 3, "-ngl", 1, "--speculation", "ngram"]
PROMPTS = [[5 + n, 6, 7, 8] * 8 for n in range(4)]
# Replies of two tokens repeat themselves, so that some drafts are right and some wrong.
FIELDS = {"max_tokens": 40, "seed": 1, "logprobs": 0, "logit_bias": {"300": 100, "301": 100}}


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    packed, _ = write_as(write_checkpoint(folder / "source", "qwen3_moe"), folder, "gptq-act-order")
    model = ["-m", write_tokenizer(packed), "--num-tokens", 1024]
    return [*model, "--backend", "reference", "--device", "cpu", "--threads", 1]


@pytest.fixture(scope="module")
def resident(flags):
    with Server(*flags, "--speculation", "none") as server:
        return [answer(server.wait_ready(), prompt) for prompt in PROMPTS]


def answer(server, prompt):
    (choice,) = server.complete(prompt, **FIELDS)["choices"]
    return choice["text"], choice["logprobs"]["token_logprobs"]


@pytest.mark.parametrize(("flag", "num_replicas"), [("--tp-size", 1), ("--dp-size", 2)])
def test_replies_are_those_of_one_device_that_holds_all(flags, resident, flag, num_replicas):
    with Server(*flags, *OFFLOAD, flag, 2) as server, ThreadPoolExecutor() as clients:
        server.wait_ready()
        alone = [answer(server, prompt) for prompt in PROMPTS]
        together = list(clients.map(lambda prompt: answer(server, prompt), PROMPTS))
        for (text, logprobs), expected in zip(alone + together, 2 * resident, strict=True):
            assert (text, logprobs) == (expected[0], pytest.approx(expected[1], abs=1e-3))
        wait_until(lambda: server.request("/v1/stats")[1]["expert_cache"]["misses_total"])
        stats = server.request("/v1/stats")[1]
    assert 0 < stats["speculation"]["draft_n_accepted"] < stats["speculation"]["draft_n"]
    cache = stats["expert_cache"]
    assert (cache["host_experts"], cache["size"]) == (12 * num_replicas, 3 * num_replicas)
