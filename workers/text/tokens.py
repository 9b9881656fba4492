"""The tokens of a model that brings no tokenizer.json."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from msgspec import json

from .pre_tokenizers import PreTokenizer

_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
_BARRED = re.compile(r"<[|\uff5c].+[|\uff5c]>")  # with ASCII's bars, or full-width ones


def is_control(spelling: str, is_special: bool) -> bool:
    """Some models, such as DeepSeek's, do not mark the tokens that open a turn as special."""
    return is_special or _BARRED.fullmatch(spelling) is not None


class Added(NamedTuple):
    """A token that is found whole, before the text around it is split."""

    special: bool  # a control token, which users' text cannot spell
    lstrip: bool = False  # whether it takes the whitespace before it
    rstrip: bool = False


@dataclass(frozen=True)
class Tokens:
    pieces: list[str]  # by id; empty where an id only pads the vocabulary
    added: dict[int, Added]
    opening: list[int]  # around a prompt
    closing: list[int]

    @cached_property
    def ids(self) -> dict[str, int]:
        return {piece: token for token, piece in enumerate(self.pieces) if piece}

    def byte_level_json(self, pre: PreTokenizer, merges: list[str]) -> str:
        splits = [
            {"type": "Split", "pattern": {"Regex": each}, "behavior": "Isolated", "invert": False}
            for each in pre.patterns
        ]
        steps = [*splits, _BYTE_LEVEL | {"use_regex": False}]
        return self._json(
            {"merges": merges, "ignore_merges": pre.whole_words},
            pre_tokenizer={"type": "Sequence", "pretokenizers": steps},
            decoder=_BYTE_LEVEL,
        )

    def sentencepiece_json(self, adds_leading_space: bool) -> str:
        """It decodes. It has no merges, since SentencePiece itself does the encoding."""
        steps: list[dict[str, Any]] = [
            {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
            {"type": "ByteFallback"},
            {"type": "Fuse"},
        ]
        if adds_leading_space:
            steps.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
        return self._json(
            {"merges": [], "byte_fallback": True},
            normalizer={"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
            decoder={"type": "Sequence", "decoders": steps},
        )

    def _json(self, model: dict[str, Any], **steps: Any) -> str:
        added = [
            {"id": token, "content": self.pieces[token], "single_word": False, "normalized": False}
            | how._asdict()
            for token, how in self.added.items()
        ]
        model = {"type": "BPE", "vocab": self.ids} | model
        return json.encode({"added_tokens": added, "model": model} | steps).decode()
