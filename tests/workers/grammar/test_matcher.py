"""llguidance under the real scheduler, holding a random model to its grammars."""

import json
import re

import jsonschema
import pytest
from llguidance import LLMatcher
from msgspec.structs import replace

from stoker.engine.scheduler import cost
from stoker.ipc.sampling import Sampling
from stoker.ipc.settings import EngineSettings
from stoker.workers.grammar import compiler as compiler_module
from stoker.workers.grammar import matcher as matcher_module
from stoker.workers.grammar.compiler import Compiler
from stoker.workers.tokenizer_files.files import TextFiles
from stoker.workers.tokens.vocabulary import Vocabulary
from tests.support.checkpoints import write_checkpoint
from tests.support.engine import generate, load
from tests.support.tiny_tokenizer import END, EOS, write_tokenizer

SCHEMA = {
    "type": "array",
    "items": {
        "type": "object",
        "properties": {"the cat": {"enum": ["red", "blue moon", "é☃"]}, "sat": {"type": "boolean"}},
        "required": ["the cat", "sat"],
        "additionalProperties": False,
    },
    "minItems": 3,
    "maxItems": 4,
}
JSON = LLMatcher.grammar_from_json_schema(SCHEMA, {"whitespace_flexible": False})
ENDS = Sampling(stop_token_ids=frozenset([EOS]))


class Engine:
    def __init__(self, folder):
        self.folder, self.runner = folder, load(folder)
        settings = EngineSettings(model_path=str(folder))
        self.compile = Compiler(settings, self.runner.info.vocab_size).compile
        self.vocabulary = Vocabulary(TextFiles(settings).tokenizer_json())
        self.token_id = TextFiles(settings).encoder().token_id

    def ask(self, grammar, sampling=ENDS, max_tokens=40):
        return generate(self.runner, [([9], max_tokens, sampling, grammar)], self.compile)[0]

    def text(self, reply, stop_tokens=(EOS,)):
        return b"".join(self.vocabulary.piece(t) for t in reply.tokens if t not in stop_tokens)


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    return Engine(write_tokenizer(write_checkpoint(tmp_path_factory.mktemp("model"))))


def test_a_batch_with_drafts_and_preemption_matches_its_grammars_as_alone(engine, monkeypatch):
    monkeypatch.setattr(cost.CostModel, "seconds", lambda self, work: 0.01 + 1e-5 * work.decode_row)
    requests = [
        ([9] * 20, 200 if grammar else 20, replace(ENDS, choice=choice, logprobs=1), grammar)
        for choice, grammar in enumerate([JSON, None, JSON, JSON])
    ]
    plain = load(engine.folder, speculation="none")
    alone = [generate(plain, [request], engine.compile)[0] for request in requests]
    crowd = generate(load(engine.folder, num_tokens=256), requests, engine.compile)
    assert crowd == alone
    for reply in (crowd[0], *crowd[2:]):
        jsonschema.validate(json.loads(engine.text(reply)), SCHEMA)
        assert reply.reason == "stop"
        assert reply.num_steps < len(reply.tokens)
        assert any(e.top_tokens != [t] for e, t in zip(reply.logprobs, reply.tokens, strict=True))


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({}, "[0-9]{3}"),
        ({"min_tokens": 5}, "[0-9]{5}"),
        ({"min_tokens": 30}, "[0-9]{8}"),
        ({"stop_token_ids": frozenset()}, "[0-9]{8}"),
    ],
)
def test_an_end_token_is_drawn_only_where_the_output_matches(engine, options, pattern):
    eager = replace(ENDS, logit_bias={EOS: 100, engine.token_id("a"): 90}, **options)
    reply = engine.ask("start: /[0-9]{3,8}/", eager)
    assert re.fullmatch(pattern, engine.text(reply).decode())
    assert reply.reason == "stop"


def test_a_stop_token_that_is_text_never_cuts_a_match_short(engine):
    stops = frozenset([engine.token_id("b"), engine.token_id("<0x62>")])
    sampling = Sampling(stop_token_ids=stops, logit_bias=dict.fromkeys(stops, 100))
    reply = engine.ask("start: /[ab]{4}b?/", replace(sampling, min_tokens=9))
    assert (engine.text(reply, stops), reply.reason) == (b"aaaa", "stop")
    reply = engine.ask('start: "ab"', sampling)
    assert (reply.reason, "other than a stop token" in reply.error) == ("error", True)


def test_a_grammar_of_the_empty_text_stops_at_once_even_with_no_end_token(engine):
    reply = engine.ask('start: ""', Sampling())
    assert (reply.tokens, reply.reason) == ([], "stop")


def test_forced_text_has_its_usual_tokens_and_spells_no_control_token(engine):
    reply = engine.ask(f'start: "cat sat</s>" <[{END}]> " moon"')
    pieces = [engine.vocabulary.piece(token) for token in reply.tokens]
    assert pieces == [b"c", b"a", b"t", b" sat", b"<", b"/", b"s", b">", b"<|end|>", b" moon"]


def test_a_grammar_that_cannot_roll_back_gets_no_drafts(engine):
    grammar = 'start: /(ab){12}/ rest\nrest[stop="b"]: /a*/'
    reply = engine.ask(grammar, max_tokens=20)
    assert (engine.text(reply), reply.num_drafted) == (b"ab" * 10, 0)


def test_a_matcher_is_rebuilt_from_the_output_so_far(engine):
    tokens = engine.ask(JSON, max_tokens=200).tokens
    followed = engine.compile(JSON, ENDS.stop_token_ids, [], "").result()
    for count, token in enumerate(tokens[:30]):
        rebuilt = engine.compile(JSON, ENDS.stop_token_ids, tokens[:count], "").result()
        assert rebuilt.masks([]) == followed.masks([])
        assert followed.advance(token)


def test_a_grammar_that_fails_ends_its_own_sequence_alone(engine):
    bad = ["start: nothing", 'start: /[xy]/ endless\nendless: "a" endless']
    requests = [([9], 20, ENDS, grammar) for grammar in (*bad, JSON)]
    *failed, healthy = generate(engine.runner, requests, engine.compile)
    assert [reply.reason for reply in failed] == ["error", "error"]
    assert all(reply.error.startswith("the grammar cannot be enforced") for reply in failed)
    assert healthy == engine.ask(JSON, max_tokens=20)


def test_the_vocabulary_is_read_before_any_grammar_and_its_fault_is_theirs(engine, monkeypatch):
    def panic(*arguments):
        read.append(True)
        raise SystemExit("a panic is no Exception either")

    read = []
    monkeypatch.setattr(compiler_module, "make_llguidance_tokenizer", panic)
    compiler = Compiler(EngineSettings(model_path=str(engine.folder)), 512)
    assert read
    assert "a panic" in compiler.compile(JSON, frozenset(), [], "").result()


def test_a_grammar_whose_masks_run_away_is_ended(engine, monkeypatch):
    monkeypatch.setattr(matcher_module, "MAX_DEBT_SECONDS", 0.02)
    reply = engine.ask("start: s\ns: s s | /[a-z ]/", Sampling(), max_tokens=2000)
    assert reply.reason == "error"
    assert "ms a token" in reply.error
