"""What generation_config.json asks for is followed, refused or named as left out."""

import itertools
import json

import numpy as np
import pytest
import torch
import transformers

from stoker.engine.sampling.state import SamplingState
from stoker.engine.step import Admission
from stoker.frontend.api.openai.completions import parse_completion
from stoker.frontend.client.validation import LoadedModel, make_sequences
from stoker.frontend.http.tenants import Tenant
from stoker.ipc.errors import StartupError
from stoker.ipc.lifecycle import ModelDefaults, TextInfo
from stoker.ipc.prompts import Tokenized
from stoker.ipc.sequences import EngineInfo
from stoker.workers.tokenizer_files.documents import Documents
from stoker.workers.tokenizer_files.generation_config import GenerationConfig

VOCAB_SIZE, PROMPT = 16, [5, 6, 7]


@pytest.fixture
def read(tmp_path):
    def write_and_read(generation=None, config=None):
        for name, fields in ("generation_config.json", generation), ("config.json", config):
            if fields is not None:
                (tmp_path / name).write_text(json.dumps(fields))
        return GenerationConfig(Documents(tmp_path))

    return write_and_read


def sequence_for(defaults, **fields):
    sizes = dict.fromkeys(["context_length", "num_pages", "max_prefill_length"], 99)
    engine = EngineInfo(backend="cpu", vocab_size=VOCAB_SIZE, page_size=1, num_slots=1, **sizes)
    request = parse_completion({"prompt": "a"} | fields, Tenant())
    model = LoadedModel(engine, defaults, TextInfo(), [])
    return make_sequences(request, Tokenized(0, [PROMPT]), model, itertools.count())[0]


@pytest.mark.parametrize(
    ("generation", "config", "ends"),
    [
        (None, {"eos_token_id": 7}, {2, 7}),
        (None, {"eos_token_id": None, "text_config": {"eos_token_id": [7, 8]}}, {2, 7, 8}),
        ({}, {"text_config": {"eos_token_id": 7}}, {2, 7}),
        ({"eos_token_id": [3, 4]}, {"eos_token_id": 7}, {2, 3, 4}),
        ({"eos_token_id": -1}, None, {2}),
        (None, {"eos_token_id": -1, "time_step_limit": float("inf")}, {2}),
    ],
)
def test_end_tokens_come_from_generation_config_then_config(read, generation, config, ends):
    assert read(generation, config).defaults(2).end_tokens == ends


def test_null_says_nothing_and_not_sampling_is_greedy(read):
    generation = read({"top_p": 0.9, "top_k": None, "do_sample": False})
    assert generation.defaults(None) == ModelDefaults(top_p=0.9, temperature=0.0)


def test_penalties_and_stop_strings_are_defaults_for_a_request(read):
    fields = {"presence_penalty": 1.5, "frequency_penalty": 0.5, "stop_strings": "User:"}
    defaults = read(fields).defaults(None)
    plain, own = sequence_for(defaults), sequence_for(defaults, presence_penalty=0, stop="x")
    assert (plain.sampling.presence_penalty, plain.sampling.frequency_penalty) == (1.5, 0.5)
    assert (own.sampling.presence_penalty, own.sampling.frequency_penalty) == (0, 0.5)
    assert (plain.text.stop, own.text.stop) == (("User:",), ("x", "User:"))
    assert sequence_for(defaults, ignore_eos=True).text.stop == ()


@pytest.mark.parametrize(
    "fields",
    [
        {"suppress_tokens": [3, 9, 99]},
        {"bad_words_ids": [[2], [4]]},
        {"sequence_bias": [[[3], 1.5], [[4], -2.0]], "suppress_tokens": [4]},
        {"repetition_penalty": 1.3, "suppress_tokens": [5]},
    ],
)
def test_tokens_are_banned_and_favoured_as_in_transformers(read, fields):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=VOCAB_SIZE, num_hidden_layers=1, **sizes)
    outputs = {"output_scores": True, "output_logits": True, "return_dict_in_generate": True}
    oracle = transformers.LlamaForCausalLM(config).generate(
        torch.tensor([PROMPT]), max_new_tokens=1, **fields, **outputs
    )
    sampling = sequence_for(read(fields).defaults(config.eos_token_id)).sampling
    logits = oracle.logits[0][0].numpy().copy()
    admission = Admission(slot=0, tokens=PROMPT, num_prompt_tokens=len(PROMPT), sampling=sampling)
    SamplingState(admission).adjust(logits)
    np.testing.assert_allclose(logits, oracle.scores[0][0].numpy(), rtol=1e-6)


@pytest.mark.parametrize(
    "fields",
    [
        {"top_p": 7},
        {"top_k": 2**70},
        {"stop_strings": [""]},
        {"no_repeat_ngram_size": 3},
        {"begin_suppress_tokens": [4]},
        {"bad_words_ids": [[4, 5]]},
    ],
)
def test_a_field_that_cannot_be_followed_is_refused_by_name(read, fields):
    with pytest.raises(StartupError, match=rf"^.*generation_config\.json.*{min(fields)}.*$"):
        read(fields).defaults(None)


def test_a_format_that_allows_only_banned_tokens_can_still_be_followed(read):
    defaults = read({"suppress_tokens": [3]}).defaults(None)
    assert -np.inf < sequence_for(defaults, grammar='root ::= "a"').sampling.logit_bias[3] < -1e6


def test_a_hint_is_named_unless_it_asks_for_nothing(read):
    generation = read({"num_beams": 4, "typical_p": 1.0, "no_repeat_ngram_size": 0})
    assert (generation.left_out(), generation.defaults(None)) == (["num_beams"], ModelDefaults())
