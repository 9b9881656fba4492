"""The KV file: safetensors that hold tokens, their KV and checksums. See docs/kv-format.md.

The library reads and writes only whole tensors in memory, and these may be gigabytes.
"""

import os
import zlib
from math import prod
from pathlib import Path
from typing import Annotated, Any, BinaryIO

import msgspec
import numpy as np
from msgspec import Meta, Struct

from .....ipc.storage import note_progress
from .identity import DTYPES, KvIdentity, canonical

FORMAT = "stoker-kv"
VERSION = 1
SPAN_TOKENS = 256  # under one checksum
MAX_HEADER_BYTES = 1 << 16
MAX_TOKENS = 1 << 24
# A later release can give these other values, and this one will refuse its files.
FEATURES = {"kv_quantization": "none", "kv_window": "none"}

_ITEM_BYTES = {"I32": 4, "U32": 4} | {name: dtype.itemsize for name, dtype in DTYPES.items()}
_Size = Annotated[int, Meta(ge=0)]


class UnusableError(Exception):
    """Its message is a reason that names no path, such as "it is truncated"."""


class LaterVersionError(UnusableError):
    pass


class OtherModelError(UnusableError):
    pass


class _Tensor(Struct):
    dtype: str
    shape: tuple[_Size, ...]
    data_offsets: tuple[_Size, _Size]


class _Header(Struct, forbid_unknown_fields=True):
    metadata: dict[str, str] = msgspec.field(name="__metadata__")
    tokens: _Tensor
    kv: _Tensor
    checksums: _Tensor


def check_version(version: object, supported: int) -> None:
    text = str(version)
    if text == str(supported):
        return
    if text.isascii() and text.isdigit() and len(text) < 9 and int(text) > supported:
        raise LaterVersionError(
            f"it is in version {text} of the format, and this release reads up to {supported}"
        )
    raise UnusableError("it states no valid version")


class KvWriter:
    """Writes a file from front to back. It is whole once every span has been appended."""

    def __init__(
        self,
        file: BinaryIO,
        identity: KvIdentity,
        tokens: bytes,
        start: int = 0,
        prefix: str = "",
        tenant: str = "",
    ) -> None:
        count = len(tokens) // 4
        metadata = {"format": FORMAT, "version": str(VERSION), "start": str(start)}
        metadata |= {"prefix": prefix} | FEATURES | identity.fingerprint
        if tenant:
            metadata["tenant"] = tenant
        self._file, self._dtype = file, identity.dtype
        self._num_checksums = 1 + -(-count // SPAN_TOKENS)
        self._checksums = [zlib.crc32(canonical(metadata) + tokens)]
        kv_end = len(tokens) + count * identity.token_bytes
        end = kv_end + 4 * self._num_checksums
        header = msgspec.json.encode(
            _Header(
                metadata,
                _Tensor("I32", (count,), (0, len(tokens))),
                _Tensor(
                    identity.dtype, (count, *identity.layout.token_shape), (len(tokens), kv_end)
                ),
                _Tensor("U32", (self._num_checksums,), (kv_end, end)),
            )
        )
        header += b" " * (-len(header) % 8)
        file.write(len(header).to_bytes(8, "little") + header + tokens)

    def append(self, span: bytes | memoryview) -> None:
        _check_finite(span, self._dtype)
        self._file.write(span)
        self._checksums.append(zlib.crc32(span))
        if len(self._checksums) == self._num_checksums:
            self._file.write(np.array(self._checksums, "<u4").tobytes())
            self._file.flush()


class KvFile:
    """A file of this model whose header and tokens are sound. Its KV is checked as it is read."""

    def __init__(self, path: Path, identity: KvIdentity) -> None:
        self._path, self._identity = path, identity
        with path.open("rb") as file:
            header = _read_header(file)
            origin = file.tell()
            self.num_bytes = os.fstat(file.fileno()).st_size
            _check_layout(header, self.num_bytes - origin)

            def read(tensor: _Tensor) -> bytes:
                file.seek(origin + tensor.data_offsets[0])
                return file.read(tensor.data_offsets[1] - tensor.data_offsets[0])

            self.key = read(header.tokens)  # the tokens, packed
            first, *self._checksums = np.frombuffer(read(header.checksums), "<u4").tolist()
        metadata = header.metadata
        if zlib.crc32(canonical(metadata) + self.key) != first:
            raise UnusableError("it is corrupt: the checksum of its header and tokens is wrong")
        _check_identity(header, identity)
        if np.frombuffer(self.key, "<u4").max() >= identity.vocab_size:
            raise UnusableError(f"it holds tokens outside the vocabulary of {identity.vocab_size}")
        start = metadata.get("start", "")
        if not (start.isascii() and start.isdigit() and len(start) < 10):
            raise UnusableError("it states no valid start")
        self.start, self.prefix = int(start), metadata.get("prefix", "")
        self.tenant = metadata.get("tenant", "")
        self.num_tokens = header.tokens.shape[0]
        self._dtype, self._kv_at = header.kv.dtype, origin + header.kv.data_offsets[0]

    @property
    def tokens(self) -> list[int]:
        tokens: list[int] = np.frombuffer(self.key, "<u4").tolist()
        return tokens

    def read(self, index: int) -> bytes:
        """The KV of one span, in the pool's dtype."""
        stored, wanted = DTYPES[self._dtype], DTYPES[self._identity.dtype]
        token_bytes, first = self._identity.layout.token_bytes(stored.itemsize), index * SPAN_TOKENS
        count = min(SPAN_TOKENS, self.num_tokens - first)
        with self._path.open("rb") as file:
            file.seek(self._kv_at + first * token_bytes)
            data = file.read(count * token_bytes)
        if len(data) != count * token_bytes or zlib.crc32(data) != self._checksums[index]:
            raise UnusableError(
                f"it is corrupt: the checksum of the KV from token {self.start + first} is wrong"
            )
        if stored != wanted:
            with np.errstate(all="ignore"):
                data = np.frombuffer(data, stored).astype(wanted).tobytes()
        return data

    def verify(self) -> None:
        for index in range(len(self._checksums)):
            _check_finite(self.read(index), self._identity.dtype)
            note_progress()


def _read_header(file: BinaryIO) -> _Header:
    start = file.read(8)
    size = int.from_bytes(start, "little")
    if size > MAX_HEADER_BYTES:
        raise UnusableError("it is not a Stoker KV file")
    text = file.read(size)
    if len(start) < 8 or len(text) < size:
        raise UnusableError(f"it is truncated: it ends after {file.tell()} bytes, in its header")
    try:
        fields = msgspec.json.decode(text, type=dict[str, dict[str, Any]])
        metadata = fields.get("__metadata__", {})
        if metadata.get("format") != FORMAT:
            raise UnusableError("it is not a Stoker KV file")
        check_version(metadata.get("version"), VERSION)
        for name, value in FEATURES.items():
            if metadata.get(name) != value:
                raise UnusableError(f"its {name} is not {value!r}, which is all that can be read")
        return msgspec.convert(fields, _Header)
    except (msgspec.MsgspecError, ValueError, RecursionError):
        raise UnusableError("its header is corrupt, or it is not a Stoker KV file") from None


def _check_layout(header: _Header, num_data_bytes: int) -> None:
    tokens, kv, checksums = header.tokens, header.kv, header.checksums
    count = kv.shape[0] if len(kv.shape) == 5 else 0
    sound = (
        0 < count <= MAX_TOKENS
        and kv.dtype in DTYPES
        and (tokens.dtype, tokens.shape) == ("I32", (count,))
        and (checksums.dtype, checksums.shape) == ("U32", (1 + -(-count // SPAN_TOKENS),))
    )
    end = 0
    for tensor in sorted([tokens, kv, checksums], key=lambda tensor: tensor.data_offsets):
        start, stop = tensor.data_offsets
        if not (sound and start == end == stop - prod(tensor.shape) * _ITEM_BYTES[tensor.dtype]):
            raise UnusableError("it is corrupt: the shapes and places of its tensors do not agree")
        end = stop
    if num_data_bytes != end:
        fault = "truncated" if num_data_bytes < end else "corrupt"
        raise UnusableError(f"it is {fault}: it holds {num_data_bytes} bytes of data, not {end}")


def _check_identity(header: _Header, identity: KvIdentity) -> None:
    for name, ours in identity.fingerprint.items():
        if (theirs := header.metadata.get(name, "")) != ours:
            raise OtherModelError(
                f"it is from another model: its fingerprint has the {name} {theirs[:200]!r}, "
                f"and this model's has {ours!r}"
            )
    if header.kv.shape[1:] != (shape := identity.layout.token_shape):
        raise UnusableError(f"its KV has the shape {header.kv.shape[1:]}, not {shape}")


def _check_finite(data: bytes | memoryview, dtype: str) -> None:
    # The upper half of a float32 is a bfloat16. An exponent of all ones is an infinity or a NaN.
    halves = np.frombuffer(data, "<u2")
    upper = halves[1::2] if dtype == "F32" else halves
    if (upper & 0x7FFF).max() >= 0x7F80:
        raise UnusableError("its KV is not finite")
