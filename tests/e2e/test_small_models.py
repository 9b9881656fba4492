"""The real processes on tiny models: a small KV pool, dummy weights, and refusals to start."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.checkpoints import write_checkpoint
from tests.support.server import ROOT, Server, frames
from tests.support.tiny_tokenizer import write_tokenizer

POOL_TOKENS = 512


@pytest.fixture(scope="module")
def small_pool(tmp_path_factory):
    folder = write_tokenizer(write_checkpoint(tmp_path_factory.mktemp("model")))
    with Server("-m", folder, "--device", "cpu", "--num-tokens", POOL_TOKENS) as server:
        yield server.wait_ready()


def test_a_prompt_that_fits_the_model_but_not_the_pool_is_refused(small_pool):
    status, reply = small_pool.request("/v1/completions", {"prompt": [300] * (POOL_TOKENS + 1)})
    assert (status, reply["error"]["code"]) == (400, "context_length_exceeded")
    assert small_pool.complete("The", ignore_eos=True)["usage"]["completion_tokens"] == 16


def test_twelve_generations_in_a_pool_for_three_equal_their_solo_runs(small_pool):
    def generate(seed):
        fields = {"max_tokens": 150, "ignore_eos": True, "seed": seed, "logprobs": 0}
        return small_pool.complete([280 + seed] * 10, **fields)["choices"]

    solo = [generate(seed) for seed in range(12)]
    with ThreadPoolExecutor(12) as pool:
        assert list(pool.map(generate, range(12))) == solo


def test_clients_that_leave_give_the_whole_pool_back(small_pool):
    body = {"prompt": [301] * 200, "n": 4, "max_tokens": 300, "ignore_eos": True, "stream": True}
    with small_pool.connect("/v1/completions", body) as connection:
        next(frames(connection.getresponse()))
    (model,) = small_pool.request("/v1/models")[1]["data"]
    reply = small_pool.complete([302] * (model["max_model_len"] - 5), ignore_eos=True)
    assert reply["usage"]["total_tokens"] == model["max_model_len"]


def test_a_prompt_that_does_not_fit_beside_the_system_prompt_is_refused(tmp_path):
    (tmp_path / "system.txt").write_text(" moon" * 300)
    flags = [
        "--device",
        "cpu",
        "--num-tokens",
        512,
        "--system-prompt-file",
        tmp_path / "system.txt",
    ]
    with Server("-m", write_tokenizer(write_checkpoint(tmp_path)), *flags) as server:
        server.wait_ready().complete([300] * 192, max_tokens=1)
        status, reply = server.request("/v1/completions", {"prompt": [300] * 193, "stream": True})
        assert (status, reply["error"]["n_ctx"]) == (400, 192)
        chat = {"messages": [{"role": "user", "content": " cat" * 100}], "max_tokens": 1}
        assert server.request("/v1/chat/completions", chat)[0] == 200
        assert server.request("/v1/chat/completions", chat | {"cache_prompt": False})[0] == 400


def test_a_pin_refuses_a_breakpoint_rather_than_ignore_it(small_pool):
    part = {"type": "text", "text": "The", "prompt_cache_breakpoint": {"mode": "explicit"}}
    body = {"name": "a", "messages": [{"role": "system", "content": [part]}]}
    status, reply = small_pool.request("/v1/prompts", body)
    assert (status, reply["error"]["param"]) == (400, "prompt_cache_breakpoint")


def test_launch_py_serves_dummy_weights_from_a_config_alone(tmp_path):
    (write_checkpoint(tmp_path) / "model.safetensors").unlink()
    command = [sys.executable, ROOT / "launch.py"]
    with Server("-m", tmp_path, "--dummy-weight", command=command) as server:
        hello = [{"role": "user", "content": "hi"}]
        reply = server.wait_ready().chat(hello, max_tokens=2, logit_bias={"514": 100})
    assert reply["choices"][0]["message"]["content"] == "<514><514>"


@pytest.mark.parametrize(
    ("architecture", "flags", "cause"),
    [("mamba", [], "mamba"), ("llama", ["--num-tokens", 2**31 - 1], "--num-tokens")],
)
def test_a_model_that_cannot_run_is_one_line(tmp_path, architecture, flags, cause):
    with Server("-m", write_tokenizer(write_checkpoint(tmp_path, architecture)), *flags) as server:
        assert server.process.wait(120) == 1
        assert "Traceback" not in server.log
        last_line = server.log.splitlines()[-1]
    assert last_line.startswith("stoker: error: ")
    assert cause in last_line
