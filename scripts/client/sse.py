"""Cuts a stream of bytes into server-sent events. None of our libraries has such a reader."""

import codecs
from collections.abc import Iterator
from typing import NamedTuple


class SseEvent(NamedTuple):
    data: bytes
    is_error: bool


class SseReader:
    def __init__(self) -> None:
        self._rest = b""
        self._after_cr = False  # a read may end between the halves of a CRLF
        self._data: list[bytes] = []
        self._is_error = False

    def feed(self, received: bytes) -> Iterator[SseEvent]:
        fresh = received.removeprefix(b"\n") if self._after_cr else received
        self._after_cr = received.endswith(b"\r")
        lines = (self._rest + fresh).splitlines(keepends=True)
        self._rest = lines.pop() if lines and not lines[-1].endswith((b"\n", b"\r")) else b""
        for line in lines:
            if not line.strip():
                if data := b"\n".join(self._data).strip():
                    yield SseEvent(data, self._is_error)
                self._data, self._is_error = [], False
                continue
            name, _, value = line.removeprefix(codecs.BOM_UTF8).partition(b":")
            if name in (b"data", b"error"):  # older llama.cpp servers have an `error` field
                self._data.append(value.strip())
            if name == b"error" or (name == b"event" and value.strip() == b"error"):
                self._is_error = True
