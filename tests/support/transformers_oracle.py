"""Holds a runner's logprobs to those of transformers, on tiny checkpoints."""

from functools import cache

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from stoker.ipc.sampling import Sampling
from tests.support.checkpoints import write_checkpoint
from tests.support.engine import generate
from tests.support.server import Server
from tests.support.tiny_tokenizer import write_tokenizer


def fixture_of(models):
    """It gives a model's folder, and transformers' reading of it. A name begins with its family."""

    @pytest.fixture(scope="module")
    def made(tmp_path_factory):
        @cache
        def make(name):
            folder = write_checkpoint(tmp_path_factory.mktemp("m"), name.split()[0], **models[name])
            return folder, AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

        return make

    return made


def reply_of(runner, prompt):
    """The tokens of the prompt and a reply, and the logprobs of all but the first."""
    (reply,) = generate(runner, [(prompt, 4, Sampling(seed=1, logprobs=0, prompt_logprobs=0))])
    return prompt + reply.tokens, [each.logprob for each in reply.prompt_logprobs + reply.logprobs]


def score_on_two_ranks(folder, prompt, *flags):
    """By a real server."""
    flags += "--device", "cpu", "--tp-size", 2, "--num-tokens", 1024, "--threads", 1
    with Server("-m", write_tokenizer(folder), *flags) as server:
        server.wait_ready()
        (choice,) = server.complete(prompt, max_tokens=0, logprobs=0, echo=True)["choices"]
    return choice["logprobs"]["token_logprobs"][1:]


def errors(model, tokens, logprobs):
    ids = torch.tensor(tokens)
    with torch.inference_mode():
        expected = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])
    return np.abs(expected[:, 0].numpy() - logprobs)


def assert_within_bf16(error, model):
    if any(getattr(model.config, name, None) for name in ("num_experts", "num_local_experts")):
        error = np.sort(error)[: -len(error) // 20]  # rounding gives a few tokens another expert
    assert np.sqrt(np.mean(error**2)) < 0.03


def assert_matches(runner, model, backend, prompt):
    error = errors(model, *reply_of(runner, prompt))
    if backend == "reference":
        assert error.max() < 1e-3
    else:
        assert_within_bf16(error, model)
        assert np.median(error[-4:]) < 0.1, "the reply"
