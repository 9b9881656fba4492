import random

import pytest
from tokenizers import Tokenizer

from stoker.ipc.errors import StartupError
from stoker.ipc.sampling import Logprobs, Sampling
from stoker.ipc.sequences import Finished, Generate, StepOutput
from stoker.workers.detokenize.detokenizer import Detokenizer
from stoker.workers.parsers.stops import StopFinder
from stoker.workers.tokenizer_files import dummy
from stoker.workers.tokens.vocabulary import Vocabulary
from tests.support.tiny_tokenizer import TOKENIZER, tokens_of


def start(vocabulary, *ids):
    detokenizer = Detokenizer(vocabulary)
    for id in ids:
        detokenizer.add(Generate(id=id, prompt=[300], max_tokens=99, sampling=Sampling()))
    return detokenizer


def decode(vocabulary, tokens):
    output = StepOutput(ids=[0] * len(tokens), tokens=tokens, finished=[Finished(0, "length")])
    reply = start(vocabulary, 0).step(output)
    assert reply.ids == output.ids
    return "".join(reply.texts) + reply.finished[0].text


def test_any_byte_level_tokens_decode_as_the_library_does(smol_folder):
    source = (smol_folder / "tokenizer.json").read_text()
    vocabulary, oracle = Vocabulary(source), Tokenizer.from_str(source)
    everything = list(range(oracle.get_vocab_size() + 5))
    rng = random.Random(0)
    for tokens in [everything, *(rng.choices(range(300), k=12) for _ in range(500))]:
        assert decode(vocabulary, tokens) == oracle.decode(tokens)


def test_the_dummy_tokenizer_encodes_any_text_and_decodes_every_id():
    source = dummy.tokenizer_json(1000)
    vocabulary = Vocabulary(source)
    tokens = Tokenizer.from_str(source).encode("a é\n🦊").ids
    assert decode(vocabulary, [*tokens, 999]) == "a é\n🦊<999>"
    assert all(vocabulary.piece(token) for token in range(1000))


def test_an_unknown_decoder_is_refused_instead_of_giving_wrong_text():
    with pytest.raises(StartupError, match="WordPiece"):
        Vocabulary('{"model": {"vocab": {}}, "decoder": {"type": "WordPiece"}}')


def test_a_fault_in_one_sequence_spares_the_others():
    detokenizer = start(Vocabulary(TOKENIZER.to_str()), 1, 2)
    broken = {0: Logprobs(0.0, [5], [])}
    reply = detokenizer.step(StepOutput(ids=[1, 2], tokens=tokens_of(" cat sat"), logprobs=broken))
    assert (reply.ids, reply.texts, reply.logprobs) == ([2], [" sat"], {})
    assert [(ended.id, ended.reason) for ended in reply.finished] == [(1, "error")]
    assert detokenizer.step(StepOutput(finished=[Finished(1, "abort")])).finished == []


def test_stops_are_found_at_the_same_place_however_the_text_is_cut():
    rng = random.Random(0)

    def word(shortest, longest):
        return "".join(rng.choices("abc", k=rng.randint(shortest, longest)))

    def expected(text, stops):
        for end in range(len(text) + 1):
            if lengths := [len(stop) for stop in stops if text[:end].endswith(stop)]:
                return text[: end - max(lengths)]
        return text

    for _ in range(3000):
        stops, pieces = (word(2, 6), word(3, 4)), [word(0, 4) for _ in range(6)]
        finder = StopFinder(stops)
        shown = "".join(finder.feed(piece) for piece in pieces if finder.found is None)
        assert shown + finder.held == expected("".join(pieces), stops)
        assert any(stop.startswith(finder.held) for stop in stops)  # no more is held than must be
