"""Converts between text and tokens for clients that want to see the result."""

from dataclasses import dataclass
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
                pieces = list(map(self._vocabulary.piece, request.tokens))
                return Converted(request.id, pieces=pieces)
            case Render():
                if self.renderer is None:
                    raise ValueError(f"{NO_TEMPLATE}; start the server with --chat-template")
                text = self.encoder.unescape(self.renderer.render(request.chat))
                return Converted(request.id, text=text)

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self.tokenizer_json)
