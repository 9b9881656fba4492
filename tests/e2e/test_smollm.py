"""The real processes and a real model, through the real SDK."""

import math
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import pydantic
import pytest
from transformers import AutoTokenizer

from tests.support.server import Server

# The SDK marks text completions as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
STORY = "Once upon a time, in a village by the sea,"


@pytest.fixture(scope="module")
def client(smol_folder):
    with Server("-m", MODEL, "--device", "cpu", "--num-tokens", 16384) as server:
        url = f"http://127.0.0.1:{server.wait_ready().port}/v1"
        yield openai.OpenAI(base_url=url, api_key="none", max_retries=0)
        assert "Traceback" not in server.log


def complete(client, prompt=STORY, **fields):
    return client.completions.create(model=MODEL, prompt=prompt, **{"max_tokens": 12} | fields)


def text(client, prompt=STORY, **fields):
    return complete(client, prompt, **fields).choices[0].text


def test_a_chat_is_the_same_buffered_streamed_and_through_the_helper(client, smol_folder):
    request = {"model": MODEL, "messages": QUESTION, "temperature": 0, "max_tokens": 60}
    reply = client.chat.completions.create(**request)
    (choice,) = reply.choices
    assert "Paris" in choice.message.content
    assert choice.finish_reason == "stop"
    prompt = AutoTokenizer.from_pretrained(smol_folder).apply_chat_template(
        QUESTION, add_generation_prompt=True, return_dict=False
    )
    assert reply.usage.prompt_tokens == len(prompt)

    chunks = client.chat.completions.create(**request, stream=True)
    assert "".join(c.choices[0].delta.content or "" for c in chunks) == choice.message.content

    extras = {"n": 2, "logprobs": True, "stream_options": {"include_usage": True}}
    with client.chat.completions.stream(**request, **extras) as stream:
        final = stream.get_final_completion()
    assert [
        (c.message.role, c.message.content, len(c.logprobs.content)) for c in final.choices
    ] == [("assistant", choice.message.content, reply.usage.completion_tokens)] * 2
    assert final.usage.prompt_tokens_details.cached_tokens == len(prompt) - 1


def test_the_model_is_listed(client):
    assert [model.id for model in client.models.list()] == [client.models.retrieve(MODEL).id]


def test_greedy_text_is_the_same_cold_warm_and_in_a_crowd(client):
    prompt = "Lighthouses were built because"
    cold, warm = (complete(client, prompt, temperature=0) for _ in range(2))
    assert cold.usage.prompt_tokens == warm.usage.prompt_tokens
    assert cold.usage.prompt_tokens_details.cached_tokens == 0
    assert warm.usage.prompt_tokens_details.cached_tokens == warm.usage.prompt_tokens - 1
    with ThreadPoolExecutor(8) as pool:
        crowd = list(pool.map(lambda _: text(client, prompt, temperature=0), range(8)))
    assert {warm.choices[0].text, *crowd} == {cold.choices[0].text}


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 1e-6},
        {"temperature": 1e-40},
        {"top_p": 1e-6},
        {"top_p": 0},
        {"extra_body": {"top_k": 1}},
        {"extra_body": {"min_p": 1}},
    ],
    ids=str,
)
def test_extreme_sampling_is_greedy(client, fields):
    assert text(client, max_tokens=5, **fields) == text(client, max_tokens=5, temperature=0)


def test_a_seeded_request_is_unmoved_by_unseeded_ones(client):
    solo = text(client, seed=7)
    with ThreadPoolExecutor(6) as pool:
        crowd = list(pool.map(lambda seed: text(client, seed=seed), [None, None, 7, None, None]))
    assert crowd[2] == solo
    assert len(set(crowd)) > 2


def test_seeded_choices_differ_from_each_other_and_repeat(client):
    first, second = (complete(client, n=4, seed=3).choices for _ in range(2))
    assert [choice.index for choice in first] == [0, 1, 2, 3]
    assert len({choice.text for choice in first}) == 4
    assert first == second


def test_logprobs_are_finite_under_top_k_1(client):
    logprobs = complete(client, logprobs=5, extra_body={"top_k": 1}).choices[0].logprobs
    for chosen, top in zip(logprobs.token_logprobs, logprobs.top_logprobs, strict=True):
        assert len(top) == 5
        assert chosen == max(top.values())
        assert all(math.isfinite(value) and -50 < value <= 0 for value in top.values())


def test_echoed_logprobs_are_equal_when_the_prompt_is_cached(client):
    prompt = "Résumé: 3 🦊 jumped."
    fields = {"echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0}
    first, second = (complete(client, prompt, **fields) for _ in range(2))
    assert first.choices == second.choices
    assert first.choices[0].text.startswith(prompt)
    scores = first.choices[0].logprobs.token_logprobs
    assert len(scores) == first.usage.prompt_tokens + 1
    assert [score is None for score in scores] == [True] + [False] * first.usage.prompt_tokens


def test_bias_forces_the_end_and_min_tokens_delays_it(client):
    fields = {"logit_bias": {"2": 100}, "temperature": 0}
    assert complete(client, **fields).usage.completion_tokens == 1
    assert complete(client, **fields, extra_body={"min_tokens": 3}).usage.completion_tokens == 4


@pytest.mark.parametrize("prompt", ["", [""], [], [[]], [49152], [-3], "a " * 9000], ids=range(7))
def test_the_sdk_sees_a_bad_prompt_as_a_bad_request(client, prompt):
    with pytest.raises(openai.BadRequestError) as raised:
        complete(client, prompt, stream=True)
    assert raised.value.param == "prompt"


class Place(pydantic.BaseModel):
    city: Literal["Paris", "Rome"]
    stars: int = pydantic.Field(ge=1, le=5)


def test_the_sdks_helpers_get_the_objects_that_they_ask_for(client):
    request = {"model": MODEL, "messages": QUESTION, "max_tokens": 80, "seed": 0}
    reply = client.chat.completions.parse(**request, response_format=Place, n=2)
    assert [type(choice.message.parsed) for choice in reply.choices] == [Place, Place]
    tools = {"tools": [openai.pydantic_function_tool(Place)], "tool_choice": "required"}
    with client.chat.completions.stream(**request, **tools, parallel_tool_calls=False) as stream:
        (choice,) = stream.get_final_completion().choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, type(call.function.parsed_arguments)) == ("tool_calls", Place)


@pytest.mark.parametrize(
    "fields",
    [
        {"regex": "(yes|no)!"},
        {"structured_outputs": {"choice": ["yes!", "no!"]}},
        {"grammar": 'root ::= ("yes" | "no") "!"'},
    ],
)
def test_a_prompt_of_ids_is_continued_in_the_format(client, fields):
    (choice,) = complete(client, [504, 2644], extra_body=fields).choices
    assert (choice.text, choice.finish_reason) in [("yes!", "stop"), ("no!", "stop")]
    native = {"prompt": "Well?"} | fields
    url = str(client.base_url).replace("/v1/", "/completion")
    assert client.post(url, body=native, cast_to=object)["content"] in ("yes!", "no!")
