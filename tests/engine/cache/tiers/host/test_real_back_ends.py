import pytest

from stoker.engine.loading.fingerprint import make_kv_identity
from stoker.ipc.settings import EngineSettings
from tests.engine.cache.tiers.host.test_tier import flush_pool
from tests.support.checkpoints import write_checkpoint
from tests.support.engine import load
from tests.support.harness import Harness, text

PROMPT = text(300, 0)


@pytest.mark.parametrize(
    ("backend", "settings"),
    [
        ("cpu", {}),
        pytest.param("cpu", {"kv_cache_dtype": "int8"}, marks=pytest.mark.slow),
        pytest.param("reference", {}, marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("family", ["llama", "qwen3_5_text", "gemma3_text"])
def test_no_bit_changes_in_host_memory_or_on_the_way_from_there_to_disk(
    tmp_path, family, backend, settings
):
    model = write_checkpoint(tmp_path / "model", family)
    runner = load(model, backend, num_tokens=1024, cache_ram=16, speculation="none", **settings)
    identity = make_kv_identity(EngineSettings(model_path=str(model)), runner.info)

    def start():
        return Harness(runner, folder=tmp_path / "kv", identity=identity, block_tokens=256)

    def ask(harness):
        reply = harness.ask(PROMPT, 5, temperature=0.0, logprobs=3)
        flush_pool(harness)
        harness.ask(text(400, 1), cache={"max_stored_tokens": 0})  # which overwrites the pages
        return reply

    harness = start()
    cold = harness.ask(PROMPT, 5, temperature=0.0, logprobs=3)
    from_pool, from_host, from_disk = ask(harness), ask(harness), ask(start())
    assert from_pool == from_host == from_disk
    assert from_pool == cold or backend == "reference"
    assert from_host.num_cached_tokens == from_disk.num_cached_tokens == 299
    status = harness.engine.status()
    assert (status.num_host_restored_tokens, status.num_restored_tokens) == (299, 0)
