"""Remembered prefixes give the tokens of a fresh encoding, for a fraction of its work."""

import json
import random

import pytest
from tokenizers import Tokenizer

from stoker.workers.errand import Errand
from stoker.workers.tokens import prefix_memo
from stoker.workers.tokens.encoder import Encoder
from stoker.workers.tokens.prefix_memo import BLOCK, PrefixMemo
from tests.support.tiny_tokenizer import TOKENIZER

WORDS = ["The", " cat", " sat", ".\n", "\n\n", "   ", "don't", "1234", "猫。", "e\u0301", "🦊"]
WORDS += ["a" * 300, "'"]
WORDS += ["<|im_end|>", "<|im_start|>", "<|end|>", "</s>", " " * 200, "...", "_x", "\r\n"]
PATTERN = r"'t|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|"
PATTERN += r"\s*[\r\n]+|\s+(?!\S)|\s+"
COMPOSING = {  # Qwen's normaliser, and words that are split in the manner of Llama 3
    "normalizer": {"type": "NFC"},
    "pre_tokenizer": {
        "type": "Sequence",
        "pretokenizers": [
            {
                "type": "Split",
                "pattern": {"Regex": PATTERN},
                "behavior": "Isolated",
                "invert": False,
            },
            {
                "type": "ByteLevel",
                "add_prefix_space": False,
                "trim_offsets": False,
                "use_regex": False,
            },
        ],
    },
}
LEGACY = {  # Llama 2's original, which puts a space ahead of every stretch of text
    "pre_tokenizer": None,
    "normalizer": {
        "type": "Sequence",
        "normalizers": [
            {"type": "Prepend", "prepend": "▁"},
            {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        ],
    },
}


@pytest.mark.parametrize("kind", ["byte level", "composing", "sentencepiece", "legacy"])
def test_any_text_gets_the_tokens_of_a_fresh_encoding(kind, smol_folder, monkeypatch):
    monkeypatch.setattr(prefix_memo, "BLOCK", 512)
    smol, tiny = json.loads((smol_folder / "tokenizer.json").read_text()), TOKENIZER.to_str()
    source = {
        "byte level": smol,
        "composing": smol | COMPOSING,
        "sentencepiece": json.loads(tiny),
        "legacy": json.loads(tiny) | LEGACY,
    }[kind]
    ours, oracle = Encoder(json.dumps(source)), Tokenizer.from_str(json.dumps(source))
    rng, text = random.Random(0), ""
    for _ in range(60):
        words = rng.sample(WORDS, rng.randint(1, 8))
        text = text[: rng.randint(0, len(text))] + "".join(rng.choices(words, k=600))[:3000]
        assert ours.encode(text) == oracle.encode(text).ids


def test_a_cut_that_proves_wrong_is_not_used():
    def encode(text):  # what stands far behind a cut changes the tokens ahead of it
        return [ord(each) + ("!" in text) for each in text]

    text = "cat " * BLOCK + "!"
    assert PrefixMemo(encode).encode(text, "") == encode(text)


def test_a_huge_text_without_a_cut_is_refused_before_it_is_encoded():
    with pytest.raises(ValueError, match="over 1048576 characters in a row"):
        PrefixMemo(pytest.fail).encode(" " * 2**21, "")


class Counted:
    def __init__(self):
        self.memory = PrefixMemo(self._encode)

    def _encode(self, text):
        self._count += len(text)
        return TOKENIZER.encode(text, add_special_tokens=False).ids

    def work(self, text, namespace):
        """The characters that have to be encoded."""
        self._count = 0
        self.memory.encode(text, namespace)
        return self._count


@pytest.mark.parametrize("phrase", ["The cat sat ", "猫が座った。", "12 345 "])
def test_a_prefix_is_encoded_once_in_each_namespace(phrase):
    counted, text = Counted(), phrase * (10 * BLOCK // len(phrase))
    assert counted.work(f"{text}red", "mine") > len(text)
    assert counted.work(f"{text}blue", "mine") < 2 * BLOCK
    assert counted.work(f"{text}blue", "yours") > len(text)


def test_only_the_operators_text_is_shared_and_outlasts_other_traffic(monkeypatch):
    monkeypatch.setattr(prefix_memo, "MAX_BLOCKS", 10)
    counted = Counted()
    operators, old, new = (word * 2 * BLOCK for word in (" cat", " sat", " red"))
    for text, namespace in ((operators, None), (old, "mine"), (new, "mine")):
        counted.work(text, namespace)
    assert counted.work(operators, "yours") < 2 * BLOCK
    assert counted.work(old, "mine") > 3 * BLOCK


def test_a_tenant_cannot_push_out_anothers_text(monkeypatch):
    monkeypatch.setattr(prefix_memo, "MAX_BLOCKS", 20)
    counted, text = Counted(), " cat" * 2 * BLOCK
    with Errand("b").running():
        counted.work(text, "b's")
    with Errand("a").running():
        for salt in "12345":
            counted.work(text, salt)
    with Errand("b").running():
        assert counted.work(text, "b's") < 2 * BLOCK
