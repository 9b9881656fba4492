"""Refuses JSON that is too deep or has too many values, before any of it is parsed."""

from array import array
from itertools import accumulate

from ..errors import ApiError
from ..limits import MAX_JSON_DEPTH, MAX_JSON_NODES, MAX_JSON_VALUES

_UNSTRUCTURED = bytes(set(range(256)) - set(b'"[]{},:'))
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # as signed bytes


class JsonShape:
    """Counts the depth and the values of JSON as it arrives, without a Python loop over bytes."""

    def __init__(self) -> None:
        self.num_nodes = 0
        self.num_values = 0
        self._depth = 0
        self._is_in_string = False
        self._backslash = b""  # that ended the last piece, and escapes the next byte

    def feed(self, piece: bytes) -> None:
        marks = self._outside_strings(piece)
        steps = marks.translate(_STEPS, b",:")
        num_opened = steps.count(1)
        self.num_nodes += num_opened + marks.count(b":")
        self.num_values += num_opened + marks.count(b",")  # an empty array counts as having one
        if max(accumulate(array("b", steps), initial=self._depth)) > MAX_JSON_DEPTH:
            raise ApiError(400, f"The body's JSON is nested over {MAX_JSON_DEPTH} levels deep.")
        self._depth += 2 * num_opened - len(steps)
        if self.num_nodes > MAX_JSON_NODES:
            problem = f"over {MAX_JSON_NODES} arrays, objects and fields"
            raise ApiError(413, f"The body's JSON has {problem}.")
        if self.num_values > MAX_JSON_VALUES:
            raise ApiError(413, f"The body's JSON has over {MAX_JSON_VALUES} values.")

    def _outside_strings(self, piece: bytes) -> bytes:
        """Returns the brackets, commas and colons that are not inside a string."""
        piece = self._backslash + piece
        if b"\\" in piece:
            piece = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
        self._backslash = b"\\" if piece.endswith(b"\\") else b""
        # Dropping pairs of adjacent quotes leaves every other mark inside or outside as it was.
        parts = piece.translate(None, _UNSTRUCTURED).replace(b'""', b"").split(b'"')
        outside = parts[self._is_in_string :: 2]
        self._is_in_string ^= len(parts) % 2 == 0
        return b"".join(outside)
