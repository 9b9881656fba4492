"""A tokenizer that a tokenizer.json describes."""

from collections.abc import Collection

import tokenizers
from tokenizers import Regex, normalizers, pre_tokenizers

from ...ipc.errors import StartupError
from .escaper import other_marks
from .table import Edges, is_control


class JsonTokenizer:
    def __init__(self, source: str, name: str, edges: Edges | None = None) -> None:
        self._tokenizer = tokenizer = load_json(source, name)
        tokenizer.no_truncation()
        tokenizer.no_padding()
        added = tokenizer.get_added_tokens_decoder().values()
        controls = [token for token in added if is_control(token.content, token.special)]
        if found_late := [token for token in controls if token.normalized]:
            tokenizer.add_special_tokens(list(map(_found_early, found_late)))
        self.controls: list[str] = [token.content for token in controls]
        self.added: list[str] = [token.content for token in added]
        self._normalizers = [] if tokenizer.normalizer is None else [tokenizer.normalizer]
        self._splitters = [] if tokenizer.pre_tokenizer is None else [tokenizer.pre_tokenizer]

        try:
            sample = tokenizer.encode("a")
        except Exception as error:
            raise StartupError(f"{name} is not valid: {error}") from None
        own = [index for index, added in enumerate(sample.special_tokens_mask) if not added]
        if not own:
            raise StartupError(f"{name} is not valid: it has no token for the letter a")
        self.edges: Edges = edges or (sample.ids[: own[0]], sample.ids[own[-1] + 1 :])

    def delete_mark(self, mark: str, hidden: Collection[str]) -> None:
        self._delete_in_normalizer(mark)
        # Some are looked for after normalising, or are merged again from their characters. In
        # those the mark stays until the text is cut into words, and makes a cut.
        if stubborn := [text for text in hidden if self._is_found(text, mark)]:
            self._delete_in_normalizer(Regex(other_marks(mark, stubborn)))
            cut = pre_tokenizers.Split(mark, "removed")
            self._tokenizer.pre_tokenizer = pre_tokenizers.Sequence([cut, *self._splitters])

    def encode(self, text: str) -> list[int]:
        (encoding,) = self._tokenizer.encode_batch_fast([text], add_special_tokens=False)
        ids: list[int] = encoding.ids
        return ids

    def token_id(self, piece: str) -> int | None:
        token: int | None = self._tokenizer.token_to_id(piece)
        return token

    def piece(self, token: int) -> str:
        return self._tokenizer.id_to_token(token) or ""

    def max_token_length(self) -> int:
        return max(map(len, self._tokenizer.get_vocab()))

    def _delete_in_normalizer(self, pattern: str | Regex) -> None:
        steps = [normalizers.Replace(pattern, ""), *self._normalizers]
        self._tokenizer.normalizer = normalizers.Sequence(steps)

    def _is_found(self, spelling: str, mark: str) -> bool:
        marked = spelling[0] + mark + spelling[1:]
        return self.token_id(spelling) in self.encode(f"{marked} {marked}\n{marked}")


def load_json(source: str, name: str) -> tokenizers.Tokenizer:
    try:
        return tokenizers.Tokenizer.from_str(source)
    except Exception as error:  # the library raises nothing narrower
        raise StartupError(f"{name} is not valid: {error}") from None


def _found_early(token: tokenizers.AddedToken) -> tokenizers.AddedToken:
    """Has a token looked for before normalising, which deletes the mark that hides it."""
    edges = {"lstrip": token.lstrip, "rstrip": token.rstrip, "single_word": token.single_word}
    return tokenizers.AddedToken(token.content, normalized=False, special=True, **edges)
