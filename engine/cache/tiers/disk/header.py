"""The header of a KV file, which says what pieces it holds and where. See docs/kv-format.md."""

import re
from itertools import pairwise
from math import prod
from typing import Annotated, Any, BinaryIO

import msgspec
from msgspec import Meta, Struct

from ...pieces import Kind, Piece, split_all
from .errors import OtherModelError, UnusableError, check_version
from .identity import DTYPES, KvIdentity

FORMAT = "stoker-kv"
VERSION = 2
SPAN_TOKENS = 256  # no piece crosses a multiple of this, counted from the first token
MAX_HEADER_BYTES = 1 << 16
MAX_TOKENS = 1 << 24

_ITEM_BYTES = {"I32": 4, "U32": 4} | {name: dtype.itemsize for name, dtype in DTYPES.items()}
_NUMBER = "[0-9]{1,9}"
_Size = Annotated[int, Meta(ge=0)]


class Tensor(Struct):
    dtype: str
    shape: tuple[_Size, ...]
    data_offsets: tuple[_Size, _Size]


class Header(Struct, forbid_unknown_fields=True, omit_defaults=True, kw_only=True):
    """The tensors are written in the order of the fields."""

    metadata: dict[str, str] = msgspec.field(name="__metadata__")
    tokens: Tensor
    kv: Tensor | None = None
    window_kv: Tensor | None = None
    state: Tensor | None = None
    checksums: Tensor

    @property
    def tensors(self) -> list[Tensor]:
        tensors = self.tokens, self.kv, self.window_kv, self.state, self.checksums
        return [tensor for tensor in tensors if tensor]

    @property
    def contents(self) -> dict[Kind, Tensor]:
        tensors: dict[Kind, Tensor | None] = {
            "all" if self.metadata["kv_window"] == "none" else "full": self.kv,
            "window": self.window_kv,
            "state": self.state,
        }
        return {kind: tensor for kind, tensor in tensors.items() if tensor}

    @property
    def start(self) -> int:
        if not re.fullmatch(_NUMBER, start := self.metadata.get("start", "")):
            raise UnusableError("it states no valid start")
        return int(start)


def make_header(
    identity: KvIdentity, start: int, count: int, pieces: list[Piece], more: dict[str, str]
) -> Header:
    """For `count` tokens. A model that needs nothing new keeps to version 1, for a rollback."""
    sizes, layout = identity.sizes, identity.layout
    is_plain = not sizes.has_snapshots and len(layout.token_shape) > 1
    metadata = {"format": FORMAT, "version": "1" if is_plain else "2", "start": str(start)}
    metadata |= {"kv_quantization": "none", "kv_window": "apart" if sizes.window else "none"}
    if windows := [f"{first}-{end}" for kind, first, end in pieces if kind == "window"]:
        metadata["windows"] = ",".join(windows)

    def tensor(kind: Kind, dtype: str) -> Tensor | None:
        num_rows = sum(piece.end - piece.start for piece in pieces if piece.kind == kind)
        row = layout.token_shape if is_plain else (sizes.row_bytes[kind] // _ITEM_BYTES[dtype],)
        return Tensor(dtype, (num_rows, *row), (0, 0)) if num_rows else None

    header = Header(
        metadata=metadata | more | identity.fingerprint,
        tokens=Tensor("I32", (count,), (0, 0)),
        kv=tensor(sizes.kv, identity.dtype),
        window_kv=tensor("window", identity.dtype),
        state=tensor("state", "F32"),
        checksums=Tensor("U32", (1 + len(split_all(pieces, SPAN_TOKENS, start)),), (0, 0)),
    )
    end = 0
    for each in header.tensors:
        each.data_offsets = end, end + _num_bytes(each)
        end += _num_bytes(each)
    return header


def encode_header(header: Header) -> bytes:
    text = msgspec.json.encode(header)
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def read_header(file: BinaryIO) -> Header:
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
        version = check_version(metadata.get("version"), VERSION)
        # A later release can give these other values, and this one will refuse its files.
        features = {"kv_quantization": ["none"], "kv_window": ["none", "apart"][:version]}
        for name, values in features.items():
            if metadata.get(name) not in values:
                known = " or ".join(map(repr, values))
                raise UnusableError(f"its {name} is not {known}, which is all that can be read")
        return msgspec.convert(fields, Header)
    except (msgspec.MsgspecError, ValueError, RecursionError):
        raise UnusableError("its header is corrupt, or it is not a Stoker KV file") from None


def check_places(header: Header, num_data_bytes: int) -> None:
    """That the tensors fill the file, so that reading any is safe."""
    tokens, checksums, contents = header.tokens, header.checksums, header.contents
    sound = (
        (tokens.dtype, len(tokens.shape)) == ("I32", 1)
        and 0 < tokens.shape[0] <= MAX_TOKENS
        and (checksums.dtype, len(checksums.shape)) == ("U32", 1)
        and 1 < checksums.shape[0] <= MAX_TOKENS
        and all(tensor.dtype in DTYPES and tensor.shape for tensor in contents.values())
        and (header.kv is None or header.kv.shape[0] == tokens.shape[0])
        and (header.state is None or header.state.dtype == "F32")
    )
    end = 0
    for tensor in sorted(header.tensors, key=lambda tensor: tensor.data_offsets):
        start, stop = tensor.data_offsets
        if not (sound and start == end == stop - _num_bytes(tensor)):
            raise _disagreement()
        end = stop
    if num_data_bytes != end:
        fault = "truncated" if num_data_bytes < end else "corrupt"
        raise UnusableError(f"it is {fault}: it holds {num_data_bytes} bytes of data, not {end}")


def check_identity(header: Header, identity: KvIdentity) -> None:
    for name, ours in identity.fingerprint.items():
        if (theirs := header.metadata.get(name, "")) != ours:
            raise OtherModelError(
                f"it is from another model: its fingerprint has the {name} {theirs[:200]!r}, "
                f"and this model's has {ours!r}"
            )
    for kind, tensor in header.contents.items():
        value_bytes = _ITEM_BYTES["F32" if kind == "state" else identity.dtype]
        row: tuple[int, ...] = (identity.sizes.row_bytes[kind] // value_bytes,)
        if header.metadata["version"] == "1":
            row = identity.layout.token_shape if kind == "all" else ()
        if tensor.shape[1:] != row or not prod(row):
            raise UnusableError(f"its {name_of(kind)} has the shape {tensor.shape[1:]}, not {row}")


def list_pieces(header: Header) -> list[Piece]:
    """One for each checksum after the first."""
    start = header.start
    end, pieces = start + header.tokens.shape[0], []
    for kind, tensor in header.contents.items():
        if kind == "window":
            spans = [(first, last) for first, last in _listed(header, "windows", 2)]
        elif kind == "state":
            spans = [(position - 1, position) for position in list_snapshots(header)]
        else:
            spans = [(start, end)]
        bounds = [start, *(bound for span in spans for bound in span), end]
        is_in_order = all(earlier <= later for earlier, later in pairwise(bounds))
        if not is_in_order or sum(last - first for first, last in spans) != tensor.shape[0]:
            raise _disagreement()
        pieces += split_all((Piece(kind, *span) for span in spans), SPAN_TOKENS, start)
    if 1 + len(pieces) != header.checksums.shape[0]:
        raise _disagreement()
    return pieces


def list_snapshots(header: Header) -> list[int]:
    """Their positions."""
    if header.metadata["version"] == "1" or "snapshots" not in header.metadata:
        return []
    positions = [position for (position,) in _listed(header, "snapshots", 1)]
    bounds = [header.start, *positions, header.start + header.tokens.shape[0] + 1]
    if any(earlier >= later for earlier, later in pairwise(bounds)):
        raise UnusableError("it states no valid snapshots")
    return positions


def name_of(kind: Kind) -> str:
    return {"window": "windowed KV", "state": "state"}.get(kind, "KV")


def _listed(header: Header, key: str, size: int) -> list[list[int]]:
    """Such as "1-5,8-9" for a `size` of 2."""
    items = header.metadata.get(key, "").split(",")
    if not all(re.fullmatch("-".join([_NUMBER] * size), item) for item in items):
        raise UnusableError(f"it states no valid {key}")
    return [[int(number) for number in item.split("-")] for item in items]


def _num_bytes(tensor: Tensor) -> int:
    return prod(tensor.shape) * _ITEM_BYTES[tensor.dtype]


def _disagreement() -> UnusableError:
    return UnusableError("it is corrupt: the shapes and places of its tensors do not agree")
