"""Tokenizers that come from a GGUF file or a tokenizer.model."""

import io
import json
import math

import pytest
import sentencepiece
from gguf import TokenType
from tokenizers import Tokenizer

from stoker.ipc.errors import StartupError
from stoker.ipc.lifecycle import ModelDefaults
from stoker.ipc.settings import EngineSettings
from stoker.workers.tokenizer_files.files import TextFiles
from stoker.workers.tokens.pre_tokenizers import PRE_TOKENIZERS
from stoker.workers.tokens.vocabulary import BYTE_CHARACTERS, Vocabulary
from tests.support.gguf_files import PIECES, SENTENCEPIECE, write_gguf
from tests.support.tiny_tokenizer import BOS, CHAT_TEMPLATE, END, EOS, TURN

TEXT = "Café naïve 世界 🦙\n\n    def f(x):\treturn x**2  # I'll 12345   "
WORDS = ["ab", "abc", "12", "34", "<|eot_id|>", "<think>", "<|begin|>", "[PAD263]"]
KINDS = ["NORMAL"] * 260 + ["USER_DEFINED", "USER_DEFINED", "CONTROL", "UNUSED"]
AB, ABC, TWELVE, THIRTY_FOUR, EOT, THINK, BEGIN, PAD = range(256, 264)
BYTE_LEVEL = {
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.pre": "llama-bpe",
    "tokenizer.ggml.tokens": [*BYTE_CHARACTERS, *WORDS],
    "tokenizer.ggml.token_type": [int(TokenType[kind]) for kind in KINDS],
    "tokenizer.ggml.merges": ["a b", "1 2", "3 4"],
    "tokenizer.ggml.bos_token_id": BEGIN,
}


@pytest.fixture
def gguf(tmp_path):
    def files(base, more=None, **keys):
        keys = base | {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | (more or {})
        return TextFiles(
            EngineSettings(model_path=str(write_gguf(tmp_path / "a.gguf", "llama", keys)))
        )

    return files


def plain(files, text):
    return files.encoder().encode_parts([text], add_special=False, parse_special=True)


def spelled(files, ids):
    return b"".join(map(Vocabulary(files.tokenizer_json()).piece, ids)).decode()


CUTS = {  # as llama.cpp's own tokenizer makes them
    "llama3": "I|'LL| goHome| e|\u0301世界| (|x|)+|123|45|.\n|/|    | a|  \n\n",
    "jais-2": "I|'LL| goHome| e|\u0301世界| (|x|)+|123|45|.\n|/|    | a|  \n\n",
    "minicpm5": "I|'LL| goHome| e|\u0301世界| (|x|)+|123|45|.\n|/|    | a|  \n\n",
    "qwen2": "I|'LL| goHome| e|\u0301世界| (|x|)+|1|2|3|4|5|.\n|/|    | a|  \n\n",
    "qwen35": "I|'LL| goHome| e\u0301世界| (|x|)+|1|2|3|4|5|.\n|/|    | a|  \n\n",
    "laguna": "I|'LL| goHome| e|\u0301世界| (|x|)+|1|2|3|4|5|.|\n|/|    | a|  |\n\n",
    "ufakzeka": "I|'LL| goHome| e|\u0301世界| (|x|)+|1|2|3|4|5|.\n|/|    | a|  \n\n",
    "seed-coder": "I|'LL| goHome| e|\u0301世界| (|x|)+|1|2|3|4|5|.|\n|/|    | a|  \n\n",
    "exaone-moe": "I|'LL| goHome e\u0301世界| (|x|)+|1|2|3|4|5|.\n|/|    | a|  \n\n",
    "kimi-k2": "I'LL| goHome| e|\u0301|世界| (|x|)+|123|45|.\n|/|    | a|  \n\n",
    "tekken": "I|'LL| go|Home| e|\u0301世界| (|x|)+|1|2|3|4|5|.\n/|    | a|  \n\n",
    "gpt-4o": "I'LL| go|Home| e|\u0301世界| (|x|)+|123|45|.\n/|    | a|  \n\n",
    "granite-embed-multi-97m": "I'LL| go|Home| e\u0301世界| (|x|)+|123|45|.\n/|    | a|  \n\n",
    "tiny_aya": "I'LL| goHome| e\u0301世界| (|x|)+|12|345|.\n/|    | a|  \n\n",
    "youtu": "I'LL| goHome| e\u0301|世界| (|x|)+|1|2|3|4|5|.\n/|    | a|  \n\n",
    "gpt-2": "I|'|LL| goHome| e|\u0301|世界| (|x|)+|12345|.|\n|/|    | a|  \n\n",
    "smollm": "I|'|LL| goHome| e|\u0301|世界| (|x|)+|1|2|3|4|5|.|\n|/|    | a|  \n\n",
    "falcon": "I|'|LL| goHome| e|\u0301|世界| |(|x|)+|123|45|.|\n|/|    | a|  \n\n",
    "default": "I|'|LL| goHome| e|\u0301|世界| |(|x|)+|123|45|.|\n|/|    | a|  \n\n",
    "chameleon": "I|'|LL| goHome| e|\u0301|世界| |(|x|)|+|1|2|3|4|5|.|\n|/|    | a|  |\n|\n",
    "bloom": "I'LL| goHome| e\u0301世界| (|x|)|+12345|.\n|/|    | a|  \n\n",
    "viking": "I'LL| goHome| e\u0301世界| (|x|)|+|1|2|3|4|5|.\n|/|    | a|  \n\n",
    "superbpe": "I'LL goHome e\u0301世界 (x)+|12|345|.\n/     a  \n\n",
    "deepseek-coder": "I|'|LL| goHome| e|\u0301|世界| (|x|)|+|1|2|3|4|5|.|\n|/|    | a|  |\n|\n",
    "deepseek-llm": "I|'|LL| goHome| e|\u0301|世界| (|x|)+|12345|.|\n|/|    | a|  |\n|\n",
    "deepseek-v3": "I|'LL| goHome| e\u0301|世界| (|x|)+|123|45|.\n|/|    | a|  \n\n",
    "spark2_5": "I|'LL| goHome| e\u0301|世界| (|x|)+|1|2|3|4|5|.|\n|/|    | a|  \n\n",
    "afmoe": "I|'LL| goHome| e\u0301|世界| (|x|)+|12|345|.\n|/|    | a|  \n\n",
}


@pytest.mark.parametrize(("pre", "words"), CUTS.items(), ids=CUTS)
def test_the_named_pre_tokenizer_cuts_the_words(gguf, pre, words):
    tokenizer = Tokenizer.from_str(gguf(BYTE_LEVEL, pre=pre).tokenizer_json())
    found = tokenizer.pre_tokenizer.pre_tokenize_str(words.replace("|", ""))
    assert "|".join(tokenizer.decoder.decode([word]) for word, _ in found) == words


def test_every_pre_tokenizer_keeps_all_of_the_text(gguf):
    characters = SENTENCEPIECE | {"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.merges": ["▁ T"]}
    for name in {id(kind): name for name, kind in PRE_TOKENIZERS.items()}.values():
        files = gguf(BYTE_LEVEL if PRE_TOKENIZERS[name].byte_level else characters, pre=name)
        assert spelled(files, plain(files, TEXT)) == TEXT


def test_llama_3_takes_whole_words_and_a_bos_unless_the_file_says_otherwise(gguf):
    assert gguf(BYTE_LEVEL).encoder().encode("abc1234") == [BEGIN, ABC, TWELVE, *b"34"]
    assert gguf(BYTE_LEVEL, add_bos_token=False).encoder().encode("abc") == [ABC]
    assert gguf(BYTE_LEVEL, pre="gpt-2").encoder().encode("abc1234") == [
        AB,
        *b"c",
        TWELVE,
        THIRTY_FOUR,
    ]


def test_a_chat_gets_one_bos_whether_or_not_its_template_writes_it(gguf):
    encoder = gguf(BYTE_LEVEL).encoder()
    assert encoder.encode_chat("ab") == encoder.encode_chat("<|begin|>ab") == [BEGIN, AB]


def test_end_tokens_are_controls_however_the_file_marks_them(gguf):
    files = gguf(BYTE_LEVEL, eos_token_id=7, padding_token_id=-1)
    encoder, vocabulary = files.encoder(), Vocabulary(files.tokenizer_json())
    assert files.generation_config().defaults(None).end_tokens == {7, EOT}
    assert vocabulary.control_tokens == {EOT, BEGIN}
    assert (vocabulary.texts[THINK], vocabulary.piece(PAD)) == ("<think>", b"")
    escaped = encoder.encode_parts(["<think><|eot_id|>"], add_special=False, parse_special=False)
    assert escaped == [THINK, *b"<|eot_id|>"]


def test_the_template_and_the_sampling_defaults_come_from_the_file(gguf):
    files = gguf(SENTENCEPIECE, {"general.sampling.temp": 0.6, "general.sampling.top_k": 20})
    assert files.chat_templates().default == CHAT_TEMPLATE
    assert files.special_tokens() == {"bos_token": "<s>", "eos_token": "</s>"}
    assert files.generation_config().defaults(None) == ModelDefaults(
        temperature=0.6, top_k=20, end_tokens={EOS, END}
    )


def test_a_template_for_tools_and_suppressed_tokens_come_from_the_file(gguf):
    for_tools = {"tokenizer.chat_template.tool_use": "tools"}
    files = gguf(SENTENCEPIECE, for_tools, suppress_tokens=[9])
    assert files.chat_templates() == (CHAT_TEMPLATE, "tools")
    assert files.generation_config().defaults(None).logit_bias == {9: -math.inf}
    files = gguf(SENTENCEPIECE, for_tools | {"tokenizer.chat_template": "chatml"})
    assert files.chat_templates() == ("tools", "tools")


def test_phi_3s_control_tokens_take_the_ascii_spaces_after_them(gguf):
    files = gguf(SENTENCEPIECE, {"general.name": "Phi-3-mini"})
    assert spelled(files, plain(files, "<|turn|>\n \xa0cat")) == "<|turn|> \xa0cat"


def test_sentencepiece_puts_a_space_after_each_control_token(gguf):
    files, (the, cat) = gguf(SENTENCEPIECE), map(PIECES.index, ["▁The", "▁cat"])
    encoder = files.encoder()
    assert encoder.encode("The<|turn|>cat") == [BOS, the, TURN, cat]
    assert spelled(files, plain(files, TEXT)) == f" {TEXT}"
    escaped = encoder.encode(encoder.escape("<|turn|>"))
    assert TURN not in escaped
    assert spelled(files, escaped) == "<s> <|turn|>"
    files = gguf(SENTENCEPIECE, add_space_prefix=False)
    assert spelled(files, plain(files, TEXT)) == TEXT
    assert not Vocabulary(files.tokenizer_json()).adds_leading_space


@pytest.mark.parametrize(
    ("scores", "pieces"), [([-1.0, -2.0], "xy z"), ([-2.0, -1.0], "x yz"), ([-1.0, -1.0], "xy z")]
)
def test_sentencepiece_merges_by_score_and_then_from_the_left(gguf, scores, pieces):
    tokens, scores = [*PIECES, "yz", "xy"], [0.0] * len(PIECES) + scores[::-1]
    files = gguf(
        SENTENCEPIECE, tokens=tokens, scores=scores, token_type=None, add_space_prefix=False
    )
    assert [tokens[token] for token in plain(files, "xyz")] == pieces.split()


@pytest.mark.parametrize(
    ("keys", "problem"),
    [
        ({"pre": "new"}, "the pre-tokenizer 'new'"),
        ({"pre": None}, "no name for its pre-tokenizer"),
        ({"model": "bert"}, "the tokenizer 'bert'"),
        ({"model": "llama"}, "without a token for each byte"),
        ({"tokens": None}, "missing required field `tokens`"),
        ({"token_type": [1]}, "264 tokens, but 1 types"),
        ({"merges": None}, "missing required field `merges`"),
        ({"merges": ["no such"]}, "is not valid"),
    ],
)
def test_a_tokenizer_that_could_give_wrong_ids_is_refused(gguf, keys, problem):
    with pytest.raises(StartupError, match=f"^.*{problem}.*$"):
        gguf(BYTE_LEVEL, **keys).encoder()


@pytest.mark.parametrize("model_type", ["bpe", "unigram"])
def test_a_folder_with_only_tokenizer_model_encodes_as_sentencepiece_does(tmp_path, model_type):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["the cat sat on the mat", "a cat and a hat"] * 3),
        model_writer=model,
        model_type=model_type,
        vocab_size=280,
        hard_vocab_limit=False,
        byte_fallback=True,
        remove_extra_whitespaces=False,
        normalization_rule_name="identity",
        num_threads=1,
        minloglevel=2,
    )
    (tmp_path / "tokenizer.model").write_bytes(model.getvalue())
    oracle = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    files = TextFiles(EngineSettings(model_path=str(tmp_path)))
    assert files.special_tokens() == {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    assert files.encoder().encode(f"the cat {TEXT}") == oracle.encode(f"the cat {TEXT}")
    assert spelled(files, plain(files, f"{TEXT}</s>cat")) == f" {TEXT}</s> cat"

    added = {str(len(oracle)): {"content": "<|user|>", "special": True, "rstrip": True}}
    config = {"legacy": False, "add_bos_token": False, "added_tokens_decoder": added}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    assert spelled(files, files.encoder().encode("a<|user|>\n cat")) == " a<|user|>cat"
    assert Vocabulary(files.tokenizer_json()).control_tokens == {0, 1, 2, len(oracle)}

    (tmp_path / "tokenizer.model").write_bytes(model.getvalue()[:99])
    with pytest.raises(StartupError, match=r"tokenizer\.model"):
        files.encoder()
