"""Reads a folder's tekken.json, the tokenizer of Mistral's newer models."""

from msgspec import Struct

from ..tokens.encoder import Encoder
from ..tokens.json_tokenizer import JsonTokenizer
from ..tokens.pre_tokenizers import PreTokenizer
from ..tokens.table import TokenId, TokenTable
from ..tokens.vocabulary import BYTE_CHARACTERS
from .documents import Documents
from .tokenizer_config import AddedToken, TokenizerConfig

FIRST_CONTROLS = (  # of the files from before they listed their own
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
    *("[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]"),
    *("[IMG_END]", "[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"),
    "[TOOL_CONTENT]",
)


class _Config(Struct):
    pattern: str
    default_vocab_size: TokenId
    default_num_special_tokens: TokenId


class _Word(Struct):
    token_bytes: bytes


class _Control(Struct):
    rank: int
    token_str: str


class _File(Struct):
    config: _Config
    vocab: list[_Word]
    special_tokens: list[_Control] | None = None


class TekkenFile:
    """The control tokens have the first ids, and the words follow in the order of their merges."""

    NAME = "tekken.json"

    def __init__(self, documents: Documents, config: TokenizerConfig) -> None:
        self._documents, self._config = documents, config
        config.set_default_names({"bos_token": "<s>", "eos_token": "</s>"})
        if config.options.add_bos_token is None:  # as Mistral's own library does
            config.options.add_bos_token = True

    def tokenizer_json(self) -> str:
        tokens, _, pre = self._read()
        return tokens.bpe_json(pre, merges=[])

    def encoder(self) -> Encoder:
        tokens, words, pre = self._read()
        known = set(words)
        merges = [
            f"{word[:cut]} {word[cut:]}"
            for word in words
            for cut in range(1, len(word))
            if word[:cut] in known and word[cut:] in known
        ]
        name = str(self._documents.where(self.NAME))
        return Encoder(JsonTokenizer(tokens.bpe_json(pre, merges), name, tokens.edges))

    def _read(self) -> tuple[TokenTable, list[str], PreTokenizer]:
        file: _File = self._documents.decode(self.NAME, _File)
        size, num_controls = file.config.default_vocab_size, file.config.default_num_special_tokens
        names = {each.rank: each.token_str for each in file.special_tokens or ()}
        names = names or dict(enumerate(FIRST_CONTROLS))
        if not max(names) < num_controls <= size <= num_controls + len(file.vocab):
            raise self._documents.invalid(self.NAME, "its sizes do not fit its tokens")
        controls = [names.get(token, f"<SPECIAL_{token}>") for token in range(num_controls)]
        words = [
            word.token_bytes.decode("latin-1").translate(BYTE_CHARACTERS)
            for word in file.vocab[: size - num_controls]
        ]
        own = [AddedToken(text, special=True) for text in controls]
        tokens = self._config.token_table(controls + words, own)
        return tokens, words, PreTokenizer([file.config.pattern], whole_words=True)
