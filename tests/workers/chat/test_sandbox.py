"""What a template, a model's folder and a user's text cannot do."""

import json
import queue
import re
from pathlib import Path

import pytest
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from stoker.ipc.prompts import Chat, PreparePrompt, PromptRefused, Tokenized, TooLong
from stoker.workers.chat import sandbox
from stoker.workers.chat.template import ChatTemplate
from stoker.workers.prompts.job_queue import JobQueue
from stoker.workers.prompts.prompt_encoder import PromptEncoder
from stoker.workers.tokens.encoder import Encoder
from stoker.workers.tokens.sentencepiece_tokenizer import SentencePieceTokenizer
from stoker.workers.tokens.table import AddedFlags, Spacing, TokenTable
from tests.support.tiny_tokenizer import END, TOKENIZER, TURN

ENDLESS = [
    "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
    "{% set s = 'a' * 99999 %}{% for a in s %}{% for b in s if b == 1 %}{% endfor %}{% endfor %}",
    "{% macro f(n) %}{% if n %}{% set _ = f(n - 1) ~ f(n - 1) %}{% endif %}{% endmacro %}{{f(60)}}",
]


def prompts_for(source):
    """The source runs only for a request that asks for it."""
    template = ChatTemplate(f"{{% if asked %}}{source}{{% endif %}}a", {})
    return PromptEncoder(Encoder(TOKENIZER.to_str()), template)


def question(id=0, contents=("hi",), is_prefix=False, **variables):
    messages = [{"role": "user", "content": content} for content in contents]
    chat = Chat(messages=messages, variables=json.dumps(variables).encode(), is_prefix=is_prefix)
    return PreparePrompt(id, chat, 512)


@pytest.mark.parametrize("source", ENDLESS)
def test_an_endless_template_is_overtaken_and_then_refused(source, monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_SECONDS", 0.1)
    answers = queue.SimpleQueue()
    jobs = JobQueue(prompts_for(source).answer, answers.put)
    for job in (question(1, asked=True), question(2)):
        jobs.add(job, 0, None)
        jobs.do_quick_job()
    assert answers.get(timeout=60).id == 2
    refusal = PromptRefused(1, "the chat template takes over 0.1 s on this conversation")
    assert answers.get(timeout=60) == refusal


def test_a_slow_template_is_served_in_the_end():
    source = "{% for a in range(30000) %}{% set _ = 'a'.upper() %}{% endfor %}b"
    prompts, answers = prompts_for(source), queue.SimpleQueue()
    jobs = JobQueue(prompts.answer, answers.put)
    jobs.add(question(asked=True), 0, None)
    jobs.do_quick_job()
    (tokens,) = answers.get(timeout=60).prompts
    assert TOKENIZER.decode(tokens) == "ba"


def test_only_rendering_counts_against_a_template(monkeypatch):
    now = [0]

    def work(seconds):
        now[0] += seconds
        return ""

    def render(seconds):
        return template.render([], {"work": work, "seconds": seconds}, True)

    monkeypatch.setattr(sandbox.time, "thread_time", lambda: now[0])
    template = ChatTemplate("{{ work(seconds) }}{% for _ in range(99) %}{% endfor %}a", {})
    with sandbox.time_limit(1):
        assert render(0.4) == "a"
        work(60)  # as encoding a long history does, before its breakpoint is looked for
        assert render(0.4) == "a"
        with pytest.raises(sandbox.OutOfTime):
            render(0.4)
    assert render(4) == render(4) == "a"


def test_a_template_that_never_ends_does_not_stop_the_start(monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_SECONDS", 0.02)
    prompts = PromptEncoder(Encoder(TOKENIZER.to_str()), ChatTemplate(ENDLESS[0], {}))
    assert isinstance(prompts.answer(PreparePrompt(0, ["The"], 512)), Tokenized)


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("{{ 'a' * 10 ** 12 }}", "too large"),
        ("{{ 10 ** 12 * [1] }}", "too large"),
        ("{{ 9 ** (9 ** 9) }}", "too large"),
        ("{% set s = 'a' * 99999 %}{% for _ in s %}{{ s }}{% endfor %}", "writes over"),
        ("{{ range(10 ** 9) | list }}", "Range too big"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{{ raise_exception.__globals__.keys() }}", "unsafe"),
        ("{{ ('{0.__class__}' | attr('format'))(1).x.y }}{{ cycler.__init__.x }}", "has no|unsafe"),
        ("{% include '/etc/hostname' %}", "no loader"),
    ],
)
def test_a_template_reaches_neither_python_nor_files_nor_all_memory(source, reason):
    answer = prompts_for(source).answer(question(asked=True))
    assert re.search(reason, answer.message)


def test_loops_are_as_in_plain_jinja():
    source = (
        "{% for x in [[1, [2]], 3] recursive %}{{ loop.length }}{{ loop.last }}"
        "{{ loop(x) if x is iterable else x * 2 ** 2 }}{% endfor %}"
        "{% for x in missing %}{% else %}{{ '-' * 2 }}{% endfor %}"
    )
    expected = "2False2False42True1True82True12--"
    assert ChatTemplate(source, {}).render([], {}, True) == expected


@pytest.mark.parametrize("is_prefix", [False, True])
def test_of_a_huge_text_no_more_is_encoded_than_overflows(monkeypatch, is_prefix):
    monkeypatch.setattr("stoker.workers.prompts.prompt_encoder.MAX_COUNTED_CHARACTERS", 1000)
    prompts = PromptEncoder(
        Encoder(TOKENIZER.to_str()), ChatTemplate("{{messages[0].content}}", {})
    )
    assert isinstance(prompts.answer(question(0, [" cat" * 500], is_prefix)), Tokenized)
    answer = prompts.answer(question(0, ["a" * 30_000], is_prefix))
    assert isinstance(answer, TooLong)
    assert 512 <= answer.num_tokens <= 2560


@pytest.mark.parametrize("cut", range(1, 7))
def test_a_control_token_cannot_be_spread_over_texts_that_the_template_joins(cut):
    template = ChatTemplate("{% for m in messages %}{{ m.content | trim }}{% endfor %}", {})
    halves = ["<|end|>"[:cut] + "\n", "<|end|>"[cut:]]
    prompts = PromptEncoder(Encoder(TOKENIZER.to_str()), template)
    (tokens,) = prompts.answer(question(0, halves)).prompts
    assert END not in tokens
    assert TOKENIZER.decode(tokens) == "<|end|>"


def test_a_turn_marker_stays_text_even_if_the_model_does_not_call_it_special():
    source = json.loads(TOKENIZER.to_str())
    source["added_tokens"][TURN] |= {"special": False, "normalized": True}
    encoder = Encoder(json.dumps(source))
    assert encoder.encode_chat(encoder.escape("<|turn|>") + "<|turn|>").count(TURN) == 1


def test_a_control_token_that_sentencepiece_has_as_a_symbol_stays_text():
    """As Gemma's does."""
    model, pieces = ModelProto(), ["<unk>", "<turn>", "▁", *"<turn>"]
    for piece, kind in zip(pieces, ["UNKNOWN", "USER_DEFINED", *["NORMAL"] * 7], strict=True):
        model.pieces.add(piece=piece, type=kind)
    model.normalizer_spec.add_dummy_prefix = False
    tokens, spacing = (
        TokenTable(pieces, {1: AddedFlags(special=True)}, ([], [])),
        Spacing(False, False, False),
    )
    encoder = Encoder(SentencePieceTokenizer(model, tokens, "tokenizer.model", spacing))
    assert encoder.encode_chat(encoder.escape("<turn>") + "<turn>") == [3, 4, 5, 6, 7, 8, 1]


def test_nothing_in_the_server_can_load_a_pickle_or_a_models_code():
    loaders = re.compile(
        r"\b(pickle|dill|transformers|runpy)\.\w|(import|from) (pickle|dill|transformers|runpy)\b"
        r"|torch\.(jit\.|hub\.)?load\(|allow_pickle|_pyobj\(|(gather|cast|scatter)_object|spec_from_file"
        r"|(?<![\w.])(eval|exec)\("
    )
    root = Path(__file__).parents[3]
    folders = ("cli", "engine", "fairness", "frontend", "hub", "ipc", "launcher", "workers")
    files = [file for folder in folders for file in (root / folder).rglob("*.py")]
    assert files
    assert [(file, found[0]) for file in files if (found := loaders.search(file.read_text()))] == []
