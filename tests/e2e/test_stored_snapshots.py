"""A hybrid and a windowed model's prompts outlive their processes, on real servers."""

import pytest

from tests.e2e.test_prompt_caching import EXACT, cached, export, fresh, put
from tests.support.checkpoints import write_checkpoint
from tests.support.gemma_checkpoints import LARGE
from tests.support.server import Server
from tests.support.tiny_tokenizer import write_tokenizer

pytestmark = pytest.mark.slow

LARGE_STATE = {  # larger than the KV of its whole context
    "num_hidden_layers": 8,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "max_position_embeddings": 320,
}
FAMILIES = {"qwen3_5_text": LARGE_STATE, "gemma4_text": LARGE | {"num_key_value_heads": 2}}
PIN, CHAT = fresh(0, 300), fresh(1, 280)


@pytest.fixture(params=FAMILIES)
def flags(request, tmp_path):
    model = write_checkpoint(tmp_path / "model", request.param, **FAMILIES[request.param])
    return ["-m", write_tokenizer(model), "--device", "cpu", "--num-tokens", 8192]


def ask(server, prompt, **fields):
    reply = server.complete(prompt, **EXACT | fields)
    return cached(reply), reply["choices"][0]["logprobs"]["token_logprobs"]


def test_nothing_is_computed_twice_and_no_bit_changes(flags, tmp_path):
    kept = ["--cache-dir", tmp_path / "kv"]
    slots = ["--slot-save-path", tmp_path]
    prompts = [*PIN, 7], PIN, CHAT
    with Server(*flags, *kept, *slots) as server:
        cold = [ask(server.wait_ready(), each, cache_prompt=False)[1] for each in prompts]
        expected = list(zip([300, 299, 279], cold, strict=True))
        server.post("/v1/prompts", {"name": "rules", "prompt": PIN})
        server.replace("scheduler")
        assert [ask(server, each) for each in prompts[:2]] == expected[:2]
        data = export(server, "rules")
        ask(server, CHAT, id_slot=0)
        server.post("/slots/0?action=save", {"filename": "chat"})
    with Server(*flags, *kept) as server:
        assert [ask(server.wait_ready(), each) for each in prompts] == expected
    with Server(*flags, *slots) as server:
        assert put(server.wait_ready(), "rules", data)[0] == 200
        server.post("/slots/0?action=restore", {"filename": "chat"})
        assert [ask(server, each) for each in prompts] == expected


def test_a_pin_moves_between_one_rank_and_two(flags):
    prompt = [*PIN, 7, 8]
    with Server(*flags) as one, Server(*flags, "--tp-size", 2) as two:
        one.wait_ready().post("/v1/prompts", {"name": "rules", "prompt": PIN})
        count, logprobs = ask(one, prompt, max_tokens=1)
        assert put(two.wait_ready(), "rules", export(one, "rules"))[0] == 200
        assert ask(two, prompt, max_tokens=1) == (300, pytest.approx(logprobs, abs=0.05))
        # All that is read of the file has been through both ranks' pools, and not been computed.
        assert put(one, "back", export(two, "rules"), "?cache_salt=other")[0] == 200
        assert ask(one, prompt, max_tokens=1, cache_salt="other") == (count, logprobs)
