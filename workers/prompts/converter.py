"""Converts between text and tokens for clients that want to see the result."""

import threading
from dataclasses import dataclass, field
from functools import cached_property

from ...ipc.prompts import Convert, Converted, Decode, EncodeText, Render
from ..chat.renderer import ChatRenderer
from ..tokens.encoder import Encoder
from ..tokens.vocabulary import Vocabulary

NO_TEMPLATE = "this model has no chat template"


@dataclass
class Converter:
    encoder: Encoder
    renderer: ChatRenderer | None
    tokenizer_json: str
    _loading: threading.Lock = field(default_factory=threading.Lock)

    def must_load_for(self, request: Convert) -> bool:
        """Whether the request would build the vocabulary, which is slow and waits for its use."""
        return isinstance(request, Decode) and "_vocabulary" not in vars(self)

    def answer(self, request: Convert) -> Converted:
        match request:
            case EncodeText():
                tokens = [
                    self.encoder.encode_parts(parts, request.add_special, request.parse_special)
                    for parts in request.contents
                ]
                return Converted(request.id, tokens=tokens)
            case Decode():
                with self._loading:  # or each tenant's thread would build its own
                    vocabulary = self._vocabulary
                return Converted(request.id, pieces=list(map(vocabulary.piece, request.tokens)))
            case Render():
                if self.renderer is None:
                    raise ValueError(f"{NO_TEMPLATE}; start the server with --chat-template")
                text = self.encoder.unescape(self.renderer.render(request.chat))
                return Converted(request.id, text=text)

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self.tokenizer_json)
