"""How each BPE tokenizer cuts text into words, which a GGUF file gives only by name."""

from typing import NamedTuple


class PreTokenizer(NamedTuple):
    patterns: list[str]  # each cuts the pieces that the one before it left
    whole_words: bool = False  # a word that is a token skips the merges
    adds_bos: bool = False  # if the file does not say
    byte_level: bool = True  # or else it merges characters, and spells them as SentencePiece does


_SUFFIX = r"'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = rf"'(?:[stmd]|[rv]e|ll)| ?\p{{L}}+| ?\p{{N}}+|{_SIGNS}|\s+(?!\S)"
_BLOOM = r" ?[^(\s|.,!?)\x{2026}\x{3002}\x{FF0C}\x{3001}\x{964}\x{6D4}\x{60C}]+"
_LINES = r"[^\n]+|\n+"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"
_MARKED = r"\p{L}\p{M}"

# Threes, counted from a number's end. \G spares a long number a look ahead from each of them.
_THOUSANDS = r"\G(?:(?<=\p{N})\p{N}{3}|\P{N}*+\p{N}{1,3}(?=(?:\p{N}{3})*+(?!\p{N})))"
_ASCII_THOUSANDS = r"\G(?<=[0-9])[0-9]{3}|[0-9]{3}(?=(?:[0-9]{3})*+(?![0-9]))"


def _ranges(spans: str) -> str:
    """A character class, from code points in hexadecimal."""
    written = ("-".join(rf"\x{{{end}}}" for end in span.split("-")) for span in spans.split())
    return rf"[{''.join(written)}&&\S]"


_CJK = _ranges("800-9FA5 AC00-D7FF") + "+"
_HAN_AND_KANA = _ranges("4E00-9FA5 3040-30FF") + "+"
_HAN = _ranges("3400-4DBF 4E00-9FFF F900-FAFF 20000-2A6DF 2A700-2EBEF 2F800-2FA1F")
_ASIAN = _ranges(
    "E40-EFF 1000-109F 1100-11FF 1780-17FF 2F00-2FDF 3040-30FF 3400-4DBF 4E00-FAFF FF65-FF9F"
)
_YOUTU_SCRIPTS = [
    _ranges("AC00-D7A3 3131-318E"),
    _ranges("FF01 2026 201C 201D 2018 2019 2014 FF1A FF1B FF0C 3001-303F FE30-FE4F"),
    _ranges("3105-312F"),
]


def _words(digits: str, letters: str = r"\p{L}", spaces: str = _SPACES) -> str:
    return rf"{_SUFFIX}|{_LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{spaces}"


def _cased_words(digits: str, suffix: str = f"(?:{_SUFFIX})?", letters: str = r"\p{L}") -> str:
    """Cut before capitals. As in llama.cpp, a letter outside ASCII passes for either case."""
    upper, lower = f"[{letters}&&[^a-z]]", f"[{letters}&&[^A-Z]]"
    word = f"{_LEAD}{upper}*{lower}+{suffix}|{_LEAD}{upper}+{lower}*{suffix}"
    return rf"{word}|{digits}|{_SIGNS}[\r\n/]*|{_SPACES}"


def _uncased_words(digits: str) -> str:
    """What llama.cpp makes of the patterns that tell the cases apart by Unicode's categories."""
    return rf"{_LEAD}[{_MARKED}]+(?:{_SUFFIX})?|{digits}|{_SIGNS}[\r\n/]*|{_SPACES}"


def _deepseek_words(ends: str = rf"[\r\n]*|{_SPACES}") -> str:
    word = rf"[!-/:-@\[-`{{-~][A-Za-z]+|[^\r\n\p{{L}}\p{{P}}\p{{S}}]?[{_MARKED}]+"
    return rf"{word}| ?[\p{{P}}\p{{S}}]+{ends}"


_LLAMA3, _QWEN2 = _words(_DIGITS), _words(_DIGIT)
_HALVED_SPACES = "|".join(rf"\s{{{2**power}}}(?!\S)" for power in range(9, 1, -1))
_KINDS = {
    "llama3 llama-v3 llama-bpe falcon3 falcon-h1 pixtral midm-2.0 lfm2 jina-v5-nano": PreTokenizer(
        [_LLAMA3], whole_words=True, adds_bos=True
    ),
    "glm4 glm5": PreTokenizer([_LLAMA3], whole_words=True),
    "dbrx smaug-bpe chatglm-bpe": PreTokenizer([_LLAMA3]),
    "jais-2": PreTokenizer(
        [_words(_DIGITS, spaces=rf"\s*[\r\n]+|{_HALVED_SPACES}|\s{{1,2}}(?!\S)|\s")]
    ),
    "minicpm5": PreTokenizer([_DIGITS, _words(r"\p{N}+")], whole_words=True),
    "qwen2 deepseek-r1-qwen megrez stablelm2 kormo f2llmv2 hunyuan solar-open grok-2 "
    "bailingmoe bailingmoe2 llada-moe": PreTokenizer([_QWEN2]),
    "qwen35": PreTokenizer([_words(_DIGIT, _MARKED)]),
    "laguna": PreTokenizer([_LINES, _QWEN2]),
    "ufakzeka": PreTokenizer([_QWEN2.removeprefix(f"{_SUFFIX}|")]),
    "seed-coder": PreTokenizer([rf"{_SUFFIX}|{_LEAD}\p{{L}}+|{_DIGIT}|{_SIGNS}|{_SPACES}"]),
    "exaone-moe": PreTokenizer(
        [rf"{_SUFFIX}|{_LEAD}\p{{L}}(?:[{_MARKED}]| \p{{L}})*|{_DIGIT}|{_SIGNS}[\r\n/]?|{_SPACES}"]
    ),
    "kimi-k2": PreTokenizer(
        [rf"{_HAN}+|{_LEAD}[\p{{L}}&&[^{_HAN}]]+(?:{_SUFFIX})?|{_DIGITS}|{_SIGNS}[\r\n]*|{_SPACES}"]
    ),
    "tekken": PreTokenizer([_cased_words(_DIGIT, suffix="")], whole_words=True, adds_bos=True),
    "gpt-4o llama4 kanana2 talkie minimax-m2": PreTokenizer([_cased_words(_DIGITS)]),
    "granite-embed-multi-97m": PreTokenizer(
        [_cased_words(_DIGITS, letters=_MARKED)], whole_words=True
    ),
    "tiny_aya cohere2moe": PreTokenizer([_THOUSANDS, _uncased_words(_DIGITS)]),
    "youtu": PreTokenizer(
        ["+|".join([*_YOUTU_SCRIPTS, _HAN_AND_KANA]), _uncased_words(_DIGIT)], whole_words=True
    ),
    "gpt-2 phi-2 mpt olmo mellum trillion jais gigachat a.x-4.0 exaone4 granite-docling "
    "modern-bert roberta-bpe jina-es jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code": (
        PreTokenizer([_GPT2])
    ),
    "smollm starcoder refact command-r codeshell minerva-7b exaone mellum2": PreTokenizer(
        [_DIGIT, _GPT2]
    ),
    "falcon": PreTokenizer([r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}"]),
    "default": PreTokenizer([r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}"]),
    "chameleon": PreTokenizer(
        [
            *("<sentinel:[0-9]+>", "IMGIMG[A-I]{1,4}Z", r"[\t\n]| {4}| {2}", _DIGIT),
            *(r"[\p{P}!-/:-@\[-`{-~]", _GPT2),
        ],
        adds_bos=True,
    ),
    "bloom poro-chat gpt3-finnish": PreTokenizer([_BLOOM]),
    "viking": PreTokenizer([_BLOOM, _DIGIT]),
    "superbpe": PreTokenizer([r"\p{N}+", _ASCII_THOUSANDS]),
    "deepseek-coder": PreTokenizer([r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, _DIGIT]),
    "deepseek-llm": PreTokenizer(
        [
            r"[\r\n]",
            r"\s?[\p{Lu}\p{Ll}\p{Lt}]+",
            r"\s?[!-/:-~\x{FF01}-\x{FF0F}\x{FF1A}-\x{FF5E}\x{2018}-\x{201F}\x{3001}\x{3002}]+",
            r"\s+\z",
            _CJK,
            r"\p{N}+",
        ]
    ),
    "deepseek-v3 hunyuan-dense hy_v4 joyai-llm": PreTokenizer(
        [_DIGITS, _HAN_AND_KANA, _deepseek_words()]
    ),
    "spark2_5": PreTokenizer(
        [_DIGITS, _HAN_AND_KANA, _deepseek_words(r"|[\r\n]|\s+(?!\S)|\s+"), _DIGIT]
    ),
    "afmoe": PreTokenizer([_THOUSANDS, f"{_ASIAN}+", _deepseek_words()]),
    "gemma4 granite-embed-multi-311m sarvam-moe": PreTokenizer([_LINES], byte_level=False),
}
PRE_TOKENIZERS = {name: kind for names, kind in _KINDS.items() for name in names.split()}
