"""A tokenizer for `--dummy-weight` models that bring none."""

from msgspec import json

from ..tokens.table import BYTE_LEVEL
from ..tokens.vocabulary import BYTE_CHARACTERS

CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def tokenizer_json(vocab_size: int) -> str:
    """Text is encoded a byte to a token. Every id past those reads as `<id>`."""
    pieces = [*BYTE_CHARACTERS, *(f"<{token}>" for token in range(256, vocab_size))]
    model = {"type": "BPE", "vocab": {piece: i for i, piece in enumerate(pieces)}, "merges": []}
    tokenizer = {"pre_tokenizer": BYTE_LEVEL, "decoder": BYTE_LEVEL, "model": model}
    return json.encode(tokenizer).decode()
