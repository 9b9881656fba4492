"""Converts between text and tokens for clients that want to see the result."""

from functools import cached_property

from ...ipc.prompts import Convert, Converted, Decode, Encode, Render, Tokenize
from ..chat.renderer import ChatRenderer
from ..tokens.encoder import Encoder
from ..tokens.vocabulary import Vocabulary

NO_TEMPLATE = "this model has no chat template"


class Converter:
    def __init__(
        self, encoder: Encoder, renderer: ChatRenderer | None, tokenizer_json: str
    ) -> None:
        self._encoder = encoder
        self._renderer = renderer
        self._tokenizer_json = tokenizer_json

    def must_load_for(self, request: Tokenize | Convert) -> bool:
        """Whether the request would build the vocabulary, which is slow and waits for its use."""
        return isinstance(request, Decode) and "_vocabulary" not in vars(self)

    def answer(self, request: Convert) -> Converted:
        match request:
            case Encode():
                tokens = [
                    self._encoder.encode_parts(parts, request.add_special, request.parse_special)
                    for parts in request.contents
                ]
                return Converted(request.id, tokens=tokens)
            case Decode():
                pieces = list(map(self._vocabulary.piece, request.tokens))
                return Converted(request.id, pieces=pieces)
            case Render():
                if self._renderer is None:
                    raise ValueError(f"{NO_TEMPLATE}; start the server with --chat-template")
                text = self._encoder.unescape(self._renderer.render(request.chat))
                return Converted(request.id, text=text)

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self._tokenizer_json)
