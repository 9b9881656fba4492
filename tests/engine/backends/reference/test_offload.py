"""Where weights are kept changes no bit of a reply."""

import logging

import pytest

from stoker.engine.engine import run_to_completion
from stoker.engine.step import StepPlan
from stoker.ipc.sampling import Sampling
from stoker.ipc.sequences import Generate
from tests.support.checkpoints import write_checkpoint
from tests.support.engine import generate, load

SAMPLING = Sampling(temperature=1, seed=5, logprobs=3, prompt_logprobs=1)
REQUESTS = [(list(range(3 + n, 9 + n)), 6, SAMPLING) for n in (0, 20, 40)]
EXPERTS = {"num_hidden_layers": 3, "num_experts": 8, "num_experts_per_tok": 3}
EXPERT_BYTES = 3 * 64 * 32 * 4
OFFLOAD = {"moe_strategy": "offload"}


def run(folder, **settings):
    """Steps are cut by their tokens alone, so that every run has the same batches."""
    return load(
        folder, "reference", speculation="none", max_prefill_length=6, threads=1, **settings
    )


def replies(runner, requests=REQUESTS):
    """A new thread's first product may be split over other threads, and so rounded otherwise."""
    generate(runner, [([5, 6], 1, SAMPLING)])
    return generate(runner, requests)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    sizes = {"hidden_size": 64, "moe_intermediate_size": 32}
    return write_checkpoint(tmp_path_factory.mktemp("moe"), "qwen3_moe", **EXPERTS | sizes)


@pytest.fixture(scope="module")
def resident(folder):
    return replies(run(folder))


@pytest.mark.parametrize(
    "settings",
    [
        *(OFFLOAD | {"moe_cache_size": size} for size in (0, 1, 2, 7, 15, 9999, None)),
        {"n_cpu_moe": 2},
        {"n_gpu_layers": 1},
        {"n_gpu_layers": 2, "n_cpu_moe": 2, "moe_cache_size": 4},
    ],
    ids=str,
)
def test_replies_are_those_of_resident_weights(folder, resident, settings):
    assert replies(run(folder, **settings)) == resident


@pytest.mark.parametrize("family", ["llama", "gpt_oss", "qwen4_exp_text", "gemma4_text"])
def test_other_families_give_the_same_replies_from_host_memory(tmp_path, family):
    folder = write_checkpoint(tmp_path, family)
    runner = run(folder, n_gpu_layers=1, moe_cache_size=1, **OFFLOAD)
    assert runner.info.memory.num_host_layers
    assert replies(runner, REQUESTS[:1]) == replies(run(folder), REQUESTS[:1])


def counts_after(runner, prompt, max_tokens):
    request = Generate(id=0, prompt=prompt, max_tokens=max_tokens, sampling=Sampling(temperature=0))
    for _ in run_to_completion(runner, [request]):
        pass
    return runner.launch(StepPlan()).result().experts


def test_every_chosen_expert_is_a_hit_or_a_miss_and_only_fetched_ones_move(folder):
    small, whole = (
        counts_after(run(folder, moe_cache_size=size, **OFFLOAD), [5], 21) for size in (2, 24)
    )
    for counts in small, whole:
        assert (counts.streamed, counts.hits + counts.misses) == (3 * 3, 20 * 3 * 3)
        assert counts.moved_bytes == (counts.misses + counts.streamed) * EXPERT_BYTES
    assert small.hits == 0
    assert whole.misses <= 24


def test_a_prompt_does_not_flush_the_cache(folder):
    runner = run(folder, moe_cache_size=9, **OFFLOAD)  # as many as one token takes
    counts_after(runner, [5], 2)
    before = counts_after(runner, list(range(3, 60)), 1)
    assert before.streamed > 30
    again = counts_after(runner, [5], 2) - before
    assert (again.hits, again.misses) == (9, 0)


def test_only_the_first_layers_experts_are_on_the_host(folder):
    memory = run(folder, n_cpu_moe=2).info.memory
    assert (memory.num_host_experts, memory.expert_cache_size) == (16, 0)
    assert counts_after(run(folder, n_cpu_moe=2), [5], 2).misses == 2 * 3


def test_the_cpu_back_end_says_that_it_places_nothing_and_which_kernels_run(folder, caplog):
    with caplog.at_level(logging.INFO, "stoker"):
        runner = load(folder, "cpu", n_gpu_layers=1, quant_backend=("moe.nvfp4=b12x",), **OFFLOAD)
    assert not runner.info.memory.offload
    assert "change nothing: the model runs on the CPU" in caplog.text
    assert "moe.nvfp4 runs on the native kernels, since the cpu back end has no b12x" in caplog.text
