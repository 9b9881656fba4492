"""Turns text into token ids."""

import secrets
from bisect import bisect_left
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from itertools import accumulate, takewhile
from typing import Protocol

from .escaper import Escaper
from .json_tokenizer import JsonTokenizer
from .prefix_memo import PrefixMemo
from .table import Edges

TAIL_CHARACTERS = 64  # of a text, whose tokens could depend on what follows


class Tokenizer(Protocol):
    controls: list[str]  # the spellings of control tokens
    added: list[str]  # those of all tokens that are found whole, before a text is split
    edges: Edges

    def delete_mark(self, mark: str, hidden: Collection[str]) -> None:
        """Has `encode` delete this text, but only after it has found the added tokens.

        Neither a control token nor one of `hidden` is then found where the mark stood inside it.
        """
        ...

    def encode(self, text: str) -> list[int]:
        """The text's tokens, without the `edges`."""
        ...

    def token_id(self, piece: str) -> int | None: ...

    def piece(self, token: int) -> str: ...

    def max_token_length(self) -> int: ...


class Encoder:
    """Safe to use from several threads; it lets go of the GIL while it encodes."""

    def __init__(self, tokenizer: Tokenizer | str, opens_chats: bool = False) -> None:
        """A string is a tokenizer.json. With `opens_chats`, a chat that lacks BOS is given one."""
        if isinstance(tokenizer, str):
            tokenizer = JsonTokenizer(tokenizer, "tokenizer.json")
        self._tokenizer = tokenizer
        self.added_tokens = tokenizer.added
        self._mark = new_mark()
        self._hidden: set[str] = set()
        self._controls = self.hide(())
        self._opening, self._closing = tokenizer.edges
        self._chat_opening = self._opening if opens_chats else []
        self._memo = PrefixMemo(tokenizer.encode)

    @cached_property
    def max_token_length(self) -> int:
        return self._tokenizer.max_token_length()

    def token_id(self, text: str) -> int | None:
        return self._tokenizer.token_id(text)

    def hide(self, markup: Collection[str], deleted: Collection[str] = ()) -> Escaper:
        """An escaper for control tokens and `markup`. Call it before threads begin to encode."""
        self._hidden.update(set(markup).intersection(self.added_tokens))
        self._tokenizer.delete_mark(self._mark, self._hidden)
        return Escaper(self._mark, [*self._tokenizer.controls, *markup], deleted)

    def escape(self, text: str) -> str:
        """Has the control tokens that the text spells encoded as plain text."""
        return self._controls.escape(text)

    def unescape(self, text: str) -> str:
        return text.replace(self._mark, "")

    def encode_parts(
        self, parts: list[str | int], add_special: bool, parse_special: bool
    ) -> list[int]:
        """Encodes each text by itself, and keeps it out of the memo, which is for prompts."""
        ids: list[int] = []
        for index, part in enumerate(parts):
            if isinstance(part, int):
                ids.append(part)
                continue
            text = part if parse_special else self.escape(part)
            own = self._memo.encode(text, namespace=None, remembers=False)
            ids += self._opening + own + self._closing if add_special and not index else own
        return ids

    def encode(self, text: str, namespace: str = "") -> list[int]:
        return self._opening + self._memo.encode(text, namespace) + self._closing

    def encode_chat(self, rendered: str, namespace: str | None = "") -> list[int]:
        """Adds no BOS, unless `opens_chats`. For `namespace`, see `PrefixMemo.encode`."""
        ids, opening = self._memo.encode(rendered, namespace), self._chat_opening
        return ids if ids[: len(opening)] == opening else opening + ids

    def encode_stable_prefix(
        self, text: str, sequels: Iterable[str], namespace: str | None
    ) -> list[int]:
        """As `encode_chat`, less the last tokens that any of the sequels would change."""
        tail, encode = text[-TAIL_CHARACTERS:], self._tokenizer.encode
        alone = encode(tail)
        num_kept = min(common_length(alone, encode(tail + each)) for each in sequels)
        ids = self.encode_chat(text, namespace)
        return ids[: max(len(ids) - len(alone) + num_kept, 0)]

    def count_within(self, head: str, ids: list[int], namespace: str) -> int:
        """How many of `ids`, which encode a chat that begins with `head`, lie wholly in `head`."""
        head_ids = self.encode_chat(head, namespace)
        count = common_length(head_ids, ids)
        # What follows can split the end of the head in another way: "\n\n" becomes "\n", "\n".
        room = sum(map(self._piece_length, head_ids[count:]))
        ends = accumulate(map(self._piece_length, ids[count:]))
        return count + len(list(takewhile(lambda end: end <= room, ends)))

    def _piece_length(self, token: int) -> int:
        return len(self._tokenizer.piece(token))


def new_mark() -> str:
    """A text that nothing else contains. Digits come through any template's filters."""
    return str(secrets.randbits(96))


def common_length(first: Sequence[object], second: Sequence[object]) -> int:
    """The length of the prefix that two texts, or two lists of tokens, have in common."""
    lengths = range(1, min(len(first), len(second)) + 1)
    return bisect_left(lengths, True, key=lambda length: first[:length] != second[:length])
