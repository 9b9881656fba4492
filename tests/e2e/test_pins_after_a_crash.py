"""A real scheduler is killed, and its successor finds the pins in the cache folder."""

import pytest

from tests.support.checkpoints import write_checkpoint
from tests.support.server import Server, wait_until
from tests.support.tiny_tokenizer import write_tokenizer


@pytest.mark.slow
def test_pins_of_this_run_and_of_the_last_are_read_back_from_disk(tmp_path):
    (tmp_path / "model").mkdir()
    model = write_tokenizer(write_checkpoint(tmp_path / "model"))
    flags = ["-m", model, "--device", "cpu", "--num-tokens", 4096, "--cache-dir", tmp_path / "kv"]
    with Server(*flags) as server:
        server.wait_ready().post("/v1/prompts", {"name": "earlier", "prompt": [300] * 40})
    with Server(*flags) as server:
        server.wait_ready().post("/v1/prompts", {"name": "later", "prompt": [301] * 40})
        server.post("/v1/prompts", {"name": "dropped", "prompt": [302] * 40})
        server.request("/v1/prompts/dropped", method="DELETE")
        server.replace("scheduler")

        def pins():
            listed = server.request("/v1/prompts")[1]["data"]
            return {pin["name"]: (pin["tier"], pin["on_disk"]) for pin in listed}

        wait_until(lambda: pins() == dict.fromkeys(["earlier", "later"], ("memory", True)), 60)
        for token in (300, 301):
            usage = server.complete([token] * 50, max_tokens=1)["usage"]
            assert usage["prompt_tokens_details"]["cached_tokens"] == 40

        (tmp_path / "kv").rename(tmp_path / "away")
        (tmp_path / "kv").touch()  # so that not even root can make the folder again
        server.replace("scheduler")
        wait_until(lambda: pins() == {"later": ("memory", False)}, 60)
        assert server.request("/v1/prompts/later", method="DELETE")[0] == 500
        server.process.terminate()
        server.wait_for_log("not all of the cache was saved")
