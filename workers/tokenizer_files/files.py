"""Reads what a model's folder, or its GGUF file, says about text."""

from functools import cached_property
from pathlib import Path
from typing import Protocol

from ...hub.files import TOKENIZERS
from ...ipc.errors import StartupError
from ...ipc.settings import EngineSettings
from ..tokens.encoder import Encoder
from . import dummy
from .documents import Documents
from .generation_config import GenerationConfig
from .json_files import TokenizerJsonFile, VocabAndMerges
from .tekken_file import TekkenFile
from .template_files import TemplateSources, read_templates
from .tokenizer_config import TokenizerConfig


class _Reader(Protocol):
    def tokenizer_json(self) -> str: ...

    def encoder(self) -> Encoder: ...


class TextFiles:
    """The readers of GGUF and SentencePiece are imported late, to spare others their libraries."""

    def __init__(self, settings: EngineSettings) -> None:
        self._path = Path(settings.model_path)
        self._gguf = None
        if self._path.is_file():
            from .gguf_text import GgufText

            self._gguf = GgufText(self._path)
        self._name = next((name for name in TOKENIZERS if (self._path / name).exists()), None)
        self._is_dummy = settings.dummy_weight and not (self._gguf or self._name)

    def encoder(self) -> Encoder:
        if self._is_dummy:
            return Encoder(self.tokenizer_json())
        return (self._gguf or self._reader(TokenizerConfig(self._documents))).encoder()

    def tokenizer_json(self) -> str:
        """Any model's tokenizer as a tokenizer.json, fit only for decoding."""
        if self._is_dummy:
            return dummy.tokenizer_json(self._vocab_size())
        return (self._gguf or self._reader(TokenizerConfig(self._documents))).tokenizer_json()

    def chat_templates(self) -> TemplateSources:
        found = read_templates(self._documents)
        is_missing = self._is_dummy and not found.default
        return TemplateSources(dummy.CHAT_TEMPLATE) if is_missing else found

    def special_tokens(self) -> dict[str, str]:
        """The text of `bos_token` and its like, by name."""
        config = TokenizerConfig(self._documents)
        if self._name:
            self._reader(config)  # whose file may name some
        return config.special_tokens()

    def generation_config(self) -> GenerationConfig:
        return GenerationConfig(self._documents)

    @cached_property
    def _documents(self) -> Documents:
        return Documents(self._path, self._gguf.documents() if self._gguf else None)

    def _reader(self, config: TokenizerConfig) -> _Reader:
        match self._name:
            case TokenizerJsonFile.NAME:
                return TokenizerJsonFile(self._documents, config)
            case TekkenFile.NAME:
                return TekkenFile(self._documents, config)
            case VocabAndMerges.NAME:
                return VocabAndMerges(self._documents, config)
            case None:
                raise StartupError(f"{self._path} has no {', no '.join(TOKENIZERS)}")
        from .sentencepiece_file import SentencePieceFile

        return SentencePieceFile(self._documents, config)

    def _vocab_size(self) -> int:
        if isinstance(size := self._documents.object("config.json").get("vocab_size"), int):
            return size
        from ...engine.models.registry import read_config  # which knows where else it can be

        return read_config(self._path).vocab_size
