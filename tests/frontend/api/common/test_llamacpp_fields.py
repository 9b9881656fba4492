import itertools

import pytest

from stoker.frontend.api.openai.completions import parse_completion
from stoker.frontend.client.validation import LoadedModel, make_sequences
from stoker.frontend.errors import ApiError
from stoker.frontend.http.tenants import Tenant
from stoker.ipc.lifecycle import ModelDefaults, TextInfo
from stoker.ipc.prompts import Tokenized
from stoker.ipc.sequences import EngineInfo
from tests.support.tiny_tokenizer import tokens_of

GOOD = {"prompt": "The", "messages": [{"role": "user", "content": "hi"}]}
(CAT,), (SAT,) = map(tokens_of, (" cat", " sat"))


@pytest.fixture(params=["/completion", "/v1/completions", "/v1/chat/completions"])
def path(request):
    return request.param


@pytest.fixture
def sent(scripted, path):
    def send(**fields):
        scripted.post(path, GOOD | fields)
        return scripted.received()[-1]

    return send


def test_limits_have_llama_cpps_precedence(sent):
    assert sent(n_predict=3, max_completion_tokens=4, max_tokens=5, n_keep=-1).max_tokens == 3
    assert sent(max_completion_tokens=4, max_tokens=5).max_tokens == 4
    for fields in ({"max_tokens": -1}, {"n_predict": -1, "max_tokens": 5}):
        sequence = sent(**fields)
        assert sequence.max_tokens == 512 - len(sequence.prompt)


def test_native_spellings_reach_the_sampler(sent):
    sampling = sent(repeat_penalty=1.5, repetition_penalty=2, n_probs=3).sampling
    assert (sampling.repetition_penalty, sampling.logprobs) == (1.5, 3)
    assert sent(n_cmpl=2).sampling.choice == 1
    assert sent(seed=-1).sampling.seed != sent(seed=-1).sampling.seed
    assert sent(slot_id=3).user == sent(id_slot=3).user != sent().user


def test_every_form_of_logit_bias(sent):
    pairs = [[5, False], [6, -1000], ["cat sat", 1.5]]
    assert sent(logit_bias=pairs).sampling.logit_bias == {5: -100, 6: -100, CAT: 1.5, SAT: 1.5}
    assert sent(logit_bias={"5": 2, "cat": False}).sampling.logit_bias == {5: 2, CAT: -100}


@pytest.mark.parametrize("samplers", [["min_p", "top-k"], "mk"])
def test_a_sampler_that_is_not_listed_is_off(sent, samplers):
    fields = {"top_k": 7, "top_p": 0.5, "min_p": 0.25, "temperature": 2, "repeat_penalty": 3}
    s = sent(samplers=samplers, dry_multiplier=0.8, **fields).sampling
    assert (s.top_k, s.top_p, s.min_p, s.temperature, s.repetition_penalty) == (7, 1, 0.25, 1, 1)


def test_a_misspelt_sampler_is_refused_rather_than_turned_off(scripted, path):
    status, reply = scripted.request(path, GOOD | {"samplers": ["top_k", "temprature"]})
    assert (status, "'temprature'" in reply["error"]["message"]) == (400, True)


def test_biases_are_bounded_over_all_choices(scripted):
    body = {"prompt": ["The"] * 16, "n": 128, "logit_bias": dict.fromkeys(map(str, range(129)), 1)}
    status, reply = scripted.request("/v1/completions", body)
    assert (status, reply["error"]["param"]) == (400, "logit_bias")


def test_tokens_cached_counts_only_what_is_stored(scripted):
    for fields, count in [({"cache_prompt": False}, 0), ({"cache_prefix_tokens": 1}, 1)]:
        assert (
            scripted.post("/completion", {"prompt": "The cat"} | fields)["tokens_cached"] == count
        )


def test_samplers_that_we_lack_pass_only_when_off(scripted, path):
    off = {"dry_multiplier": 0, "xtc_probability": 0, "mirostat": 0, "dynatemp_range": 0}
    off |= {"typical_p": 1, "tfs_z": 1, "top_n_sigma": 0, "adaptive_target": -0.01, "n_indent": 0}
    order = [
        "penalties",
        "dry",
        "top_n_sigma",
        "top_k",
        "typ_p",
        "top_p",
        "min_p",
        "xtc",
        "temperature",
    ]
    usual = GOOD | off | {"samplers": order, "dry_base": 1.75, "logit_bias": [], "grammar": ""}
    scripted.post(path, usual | {"repeat_last_n": 64, "repeat_penalty": 1.1})
    for name in off:
        status, reply = scripted.request(path, usual | {name: 0.5})
        assert status == 400
        assert f"'{name}' is not supported" in reply["error"]["message"]


def sampling_on(backend, **fields):
    sizes = dict.fromkeys(["vocab_size", "context_length", "num_pages", "max_prefill_length"], 999)
    windows = {"has_penalty_windows": backend == "cpu"}
    engine = EngineInfo(backend=backend, page_size=1, num_slots=1, **sizes, **windows)
    request = parse_completion({"prompt": "a", "max_tokens": 11} | fields, Tenant())
    model = LoadedModel(engine, ModelDefaults(), TextInfo(), [])
    (sequence,) = make_sequences(request, Tokenized(0, [[5] * 90]), model, itertools.count())
    return sequence.sampling


def test_the_window_is_usual_only_with_llama_cpps_spelling():
    assert sampling_on("cpu", repeat_penalty=2).penalty_window == 64
    assert sampling_on("cpu", repetition_penalty=2).penalty_window == 0
    assert sampling_on("cpu", presence_penalty=1, repeat_last_n=8).penalty_window == 8
    assert sampling_on("cpu", repeat_penalty=2, repeat_last_n=10**30).penalty_window == 100
    assert sampling_on("cpu", repeat_penalty=2, repeat_last_n=0).repetition_penalty == 1


def test_a_gpu_refuses_only_a_window_that_would_matter():
    for fields in ({}, {"repeat_last_n": -1}, {"repeat_last_n": 100}):
        assert sampling_on("cuda (H100)", repeat_penalty=2, **fields).repetition_penalty == 2
    assert sampling_on("cuda (H100)", repeat_last_n=8).penalty_window == 0
    with pytest.raises(ApiError, match="repeat_last_n"):
        sampling_on("cuda (H100)", repeat_penalty=2, repeat_last_n=99)
