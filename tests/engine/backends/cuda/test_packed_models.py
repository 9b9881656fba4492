"""Quantised models under the real scheduler on the fake GPU, against the reference."""

import pytest

from stoker.engine.backends.cuda.sizes import needs
from stoker.engine.backends.reference import backend as reference
from stoker.engine.loading.rank_setup import RankSetup
from stoker.ipc.sampling import Sampling
from stoker.ipc.sequences import Generate
from stoker.ipc.settings import EngineSettings, Placement
from stoker.scripts.dev.gpu.compare import errors_against, generate
from tests.support.checkpoints import write_checkpoint
from tests.support.gguf_files import convert
from tests.support.quantized import write_as

LIMIT = 0.03  # on a logprob, in float16
SMALL = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": 1}
SMALL |= {"hidden_size": 64, "intermediate_size": 96, "moe_intermediate_size": 32}
HYBRID = {
    "num_hidden_layers": 2,
    "full_attention_interval": 2,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
}
REQUESTS = [  # steps of many rows, of a few and of one
    Generate(id=i, prompt=list(range(3 + i, end)), max_tokens=2 + i, sampling=Sampling(logprobs=2))
    for i, end in enumerate((30, 9))
]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def setup_of(path, **placement):
    sizes = {"num_tokens": 256, "max_running_requests": 2, "max_prefill_length": 27}
    settings = EngineSettings(model_path=str(path), **sizes)
    return RankSetup.read(settings, Placement(**placement), "cpu", lambda *_: None)


def gguf_file(folder, family, kind, **config):
    return convert(write_checkpoint(folder, family, **SMALL | config), folder / "m.gguf", kind=kind)


def worst_error(runner, oracle):
    return errors_against(oracle, REQUESTS, generate(runner, REQUESTS)).max()


@pytest.mark.parametrize(
    ("family", "config", "name"),
    [
        slow("qwen2", {}, "gptq-act-order"),
        ("llama", {}, "awq"),
        slow("phi3", {}, "fp8-blocks"),
        slow("gemma3_text", {}, "w8a8"),
        slow("qwen3_moe", {}, "nvfp4-modelopt"),
        slow("mixtral", {}, "gptq-act-order"),
        slow("qwen3_5_moe_text", HYBRID, "w4a16"),
    ],
)
def test_safetensors_match_their_decoded_twin(load, gpu, tmp_path, caplog, family, config, name):
    packed, decoded = write_as(write_checkpoint(tmp_path, family, **SMALL | config), tmp_path, name)
    runner, before = load(setup_of(packed)), gpu.replays
    assert worst_error(runner, reference.load(setup_of(decoded))) < LIMIT
    assert gpu.replays > before
    assert "dequantising" not in caplog.text


@pytest.mark.parametrize(
    ("family", "config", "kind"),
    [
        ("qwen3_moe", {"tie_word_embeddings": True}, "Q4_0"),
        slow("llama", {"tie_word_embeddings": False}, "Q5_0"),
        slow("gpt_oss", {"num_hidden_layers": 2, "intermediate_size": 32}, "MXFP4"),
        slow("gemma4_text", {"num_hidden_layers": 2}, "Q8_0"),
        slow("qwen3_5_text", HYBRID, "Q8_0"),
    ],
)
def test_a_gguf_matches_its_decoded_weights(load, tmp_path, caplog, family, config, kind):
    setup = setup_of(gguf_file(tmp_path, family, kind, **config))
    runner = load(setup, rehearse=family == "llama")
    assert not runner.info.slowdown
    assert "dequantising" not in caplog.text
    assert worst_error(runner, reference.load(setup)) < LIMIT


@pytest.mark.parametrize("name", [slow("Q4_0"), slow("gptq-act-order"), slow("fp8-blocks")])
def test_the_second_of_two_ranks_matches_the_references(load, tmp_path, monkeypatch, name):
    """Each stands alone, as half a model. Its channels start within a block."""
    monkeypatch.setattr("stoker.engine.distributed.collectives.smallest", lambda value: value)
    monkeypatch.setattr("stoker.engine.distributed.collectives.all_reduce", lambda x: x)
    monkeypatch.setattr(
        "stoker.engine.distributed.collectives.all_gather", lambda x, size: x.repeat(1, 3)[:, :size]
    )
    config = {"moe_intermediate_size": 96, "head_dim": 48, "vocab_size": 32}
    if name == "Q4_0":
        path = gguf_file(tmp_path, "qwen3_moe", name, **config)
    else:
        path, _ = write_as(
            write_checkpoint(tmp_path, "qwen3_moe", **SMALL | config), tmp_path, name
        )
    setup = setup_of(path, rank=1, tp_size=2)
    assert worst_error(load(setup), reference.load(setup)) < LIMIT


def test_a_kind_without_kernels_is_dequantised_with_a_warning(load, tmp_path, caplog):
    setup = setup_of(gguf_file(tmp_path, "llama", "Q4_1"))
    runner = load(setup)
    assert "dequantising the Q4_1 weights" in caplog.text
    assert worst_error(runner, reference.load(setup)) < LIMIT


def test_the_weights_take_what_the_plan_says_and_no_more_than_their_file(gpu, tmp_path):
    import torch

    from stoker.engine.backends.cuda.layers import CudaLayers
    from stoker.engine.loading.weights import load_weights

    sizes = {"hidden_size": 512, "moe_intermediate_size": 256}
    setup = setup_of(path := gguf_file(tmp_path, "qwen3_moe", "Q4_0", **sizes))
    with torch.profiler.profile(profile_memory=True) as profile:
        model, plan = load_weights(setup, CudaLayers(setup.device, torch.float16, 1), needs)
    held = sum(event.self_cpu_memory_usage for event in profile.events())
    assert held == pytest.approx(plan.weight_bytes, rel=0.02)
    assert held <= path.stat().st_size
    del model
