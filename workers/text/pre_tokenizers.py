"""How each byte-level tokenizer cuts text into words, which a GGUF file gives only by name."""

from typing import NamedTuple


class PreTokenizer(NamedTuple):
    patterns: list[str]  # each cuts the pieces that the one before it left
    whole_words: bool = False  # a word that is a token skips the merges
    adds_bos: bool = False  # if the file does not say


_SUFFIX = r"'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'(?:[stmd]|[rv]e|ll)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_CJK = r"[\x{800}-\x{9FA5}\x{AC00}-\x{D7FF}]+"


def _words(digits: str, letters: str = r"\p{L}") -> str:
    return rf"{_SUFFIX}|{_LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased_words(digits: str, suffix: str = "") -> str:
    """Cut before capitals. As in llama.cpp, a letter outside ASCII passes for either case."""
    upper, lower = r"[\p{L}&&[^a-z]]", r"[\p{L}&&[^A-Z]]"
    word = f"{_LEAD}{upper}*{lower}+{suffix}|{_LEAD}{upper}+{lower}*{suffix}"
    return rf"{word}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_LLAMA3 = _words(r"\p{N}{1,3}")
_KINDS = {
    "llama3 llama-v3 llama-bpe falcon3 pixtral midm-2.0": PreTokenizer([_LLAMA3], True, True),
    "dbrx smaug-bpe": PreTokenizer([_LLAMA3]),
    "qwen2 deepseek-r1-qwen megrez stablelm2": PreTokenizer([_words(r"\p{N}")]),
    "qwen35": PreTokenizer([_words(r"\p{N}", r"\p{L}\p{M}")]),
    "tekken": PreTokenizer([_cased_words(r"\p{N}")], True, True),
    "gpt-4o llama4": PreTokenizer([_cased_words(r"\p{N}{1,3}", f"(?:{_SUFFIX})?")]),
    "gpt-2 phi-2 mpt olmo mellum trillion": PreTokenizer([_GPT2]),
    "smollm starcoder refact command-r codeshell minerva-7b": PreTokenizer([r"\p{N}", _GPT2]),
    "falcon": PreTokenizer([r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}"]),
    "default": PreTokenizer([r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}"]),
    "deepseek-coder": PreTokenizer([r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, r"\p{N}"]),
    "deepseek-llm": PreTokenizer(
        [
            r"[\r\n]",
            r"\s?[\p{Lu}\p{Ll}\p{Lt}]+",
            r"\s?[!-/:-~\x{FF01}-\x{FF0F}\x{FF1A}-\x{FF5E}\x{2018}-\x{201F}\x{3000}-\x{3002}]+",
            r"\s+\z",
            _CJK,
            r"\p{N}+",
        ]
    ),
}
PRE_TOKENIZERS = {name: kind for names, kind in _KINDS.items() for name in names.split()}
