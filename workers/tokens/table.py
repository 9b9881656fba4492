"""The table of tokens of a model that brings no tokenizer.json, and how to write one from it."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, NamedTuple

from msgspec import Meta, json

from .pre_tokenizers import PreTokenizer

BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
SENTENCEPIECE_DECODERS: list[dict[str, Any]] = [
    {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
    {"type": "ByteFallback"},
    {"type": "Fuse"},
    {"type": "Strip", "content": " ", "start": 1, "stop": 0},  # the leading space
]
_BARRED = re.compile(r"<[|\uff5c].+[|\uff5c]>")  # with ASCII's bars, or full-width ones
_TAG = re.compile(r"[<\[].*\w.*|[^\w\s].*\w.*[^\w\s]")

TokenId = Annotated[int, Meta(ge=0, lt=2**24)]
Edges = tuple[list[int], list[int]]  # the tokens before a prompt, such as BOS, and those after it


def is_control(spelling: str, is_special: bool) -> bool:
    """Some models, such as DeepSeek's, do not mark the tokens that open a turn as special."""
    return is_special or _BARRED.fullmatch(spelling) is not None


def is_tag(spelling: str) -> bool:
    """Whether a token could be markup, as `<think>` and `[ARGS]` could, and no word or indent."""
    return _TAG.fullmatch(spelling.strip(" \n▁")) is not None


def any_of(words: Iterable[str], only_first: bool = False) -> re.Pattern[str]:
    """Captures the longest of the words at a place, or only its first character."""
    rests = defaultdict(list)  # by first character, for speed
    for word in sorted(words, key=len, reverse=True):
        rests[re.escape(word[0])].append(re.escape(word[1:]))
    group = "?=" if only_first else "?:"
    choices = [f"{first}({group}{'|'.join(rest)})" for first, rest in rests.items()]
    return re.compile(f"({'|'.join(choices) or '(?!)'})")


def byte_level_steps(patterns: list[str], to_bytes: dict[str, Any] = BYTE_LEVEL) -> dict[str, Any]:
    """The parts of a tokenizer.json that stand around its model."""
    steps = [*map(_split, patterns), to_bytes | {"use_regex": False}]
    return {"pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}, "decoder": BYTE_LEVEL}


def sentencepiece_steps(adds_leading_space: bool) -> dict[str, Any]:
    steps = SENTENCEPIECE_DECODERS if adds_leading_space else SENTENCEPIECE_DECODERS[:-1]
    return {
        "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        "decoder": {"type": "Sequence", "decoders": steps},
    }


def _split(pattern: str) -> dict[str, Any]:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


class Spacing(NamedTuple):
    """Which texts are given a space ahead of them."""

    first: bool  # the one that begins a prompt
    later: bool  # those that follow an added token
    doubles: bool  # also if they begin with one


class AddedFlags(NamedTuple):
    """The flags of an added token: one that is found whole, before the text around it is split."""

    special: bool  # a control token, which users' text cannot spell
    lstrip: bool = False  # whether it takes the whitespace before it
    rstrip: bool = False


@dataclass(frozen=True)
class TokenTable:
    pieces: list[str]  # by id; empty where an id only pads the vocabulary
    added: dict[int, AddedFlags]
    edges: Edges
    num_appended: int = 0  # of the last pieces, which are only added tokens
    from_gguf: bool = False  # then added tokens skip the decoder, and strip only ASCII's spaces

    @cached_property
    def ids(self) -> dict[str, int]:
        return {piece: token for token, piece in enumerate(self.pieces) if piece}

    def bpe_json(self, pre: PreTokenizer, merges: list[str]) -> str:
        model = {"merges": merges, "ignore_merges": pre.whole_words}
        if pre.byte_level:
            return self._json(model, **byte_level_steps(pre.patterns))
        cuts = {"type": "Sequence", "pretokenizers": list(map(_split, pre.patterns))}
        steps = sentencepiece_steps(adds_leading_space=False)
        return self._json(model | {"byte_fallback": True}, pre_tokenizer=cuts, **steps)

    def sentencepiece_json(self, adds_leading_space: bool) -> str:
        """A tokenizer.json that only decodes, since SentencePiece itself does the encoding."""
        steps = sentencepiece_steps(adds_leading_space)
        return self._json({"merges": [], "byte_fallback": True}, **steps)

    def _json(self, model: dict[str, Any], **steps: Any) -> str:
        added = [
            {"id": token, "content": self.pieces[token], "single_word": False, "normalized": False}
            | how._asdict()
            | {"verbatim": self.from_gguf}
            for token, how in self.added.items()
        ]
        vocab = dict(self.ids)
        for piece in self.pieces[len(self.pieces) - self.num_appended :]:
            del vocab[piece]
        model = {"type": "BPE", "vocab": vocab} | model
        return json.encode({"added_tokens": added, "model": model} | steps).decode()
