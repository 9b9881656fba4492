"""What the pool evicts comes back from host memory, on real servers."""

import pytest

from tests.e2e.test_prompt_caching import fresh
from tests.e2e.test_stored_snapshots import ask
from tests.support.checkpoints import write_checkpoint
from tests.support.server import Server
from tests.support.tiny_tokenizer import write_tokenizer

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text", "gemma3_text"])
def test_two_ranks_keep_their_own_pages_and_pass_them_to_the_disk(family, tmp_path):
    model = write_tokenizer(write_checkpoint(tmp_path / "model", family))
    flags = ["-m", model, "--device", "cpu", "--num-tokens", 512, "--tp-size", 2]
    flags += ["--cache-dir", tmp_path / "kv"]
    prompts = [fresh(seed, 280) for seed in range(6)]
    with Server(*flags, "-cram", 64) as server:
        assert "of host memory" in server.wait_ready().log
        expected = [(279, ask(server, prompt)[1]) for prompt in prompts]
        assert [ask(server, prompt) for prompt in prompts] == expected
        stats = server.request("/v1/stats")[1]
        assert 0 < stats["host"]["used_bytes"] < stats["host"]["limit_bytes"] <= 64 << 20
        assert stats["host"]["restored_tokens_total"] >= 4 * 279
        assert stats["disk"]["restored_tokens_total"] == 0
    with Server(*flags) as server:
        assert [ask(server.wait_ready(), prompt) for prompt in prompts] == expected
