"""What a KV file must have in common with the running model."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from math import prod

import numpy as np
from ml_dtypes import bfloat16

DTYPES = {"BF16": np.dtype(bfloat16), "F32": np.dtype(np.float32)}  # by their safetensors names


@dataclass
class KvModel:
    shape: tuple[int, int, int, int]  # of one token's KV: layers, 2, kv_heads, head_dim
    dtype: str  # of the pool; a file may have another
    vocab_size: int
    identify: Callable[[], dict[str, str]]

    @property
    def token_bytes(self) -> int:
        return prod(self.shape) * int(DTYPES[self.dtype].itemsize)

    @cached_property
    def fingerprint(self) -> dict[str, str]:
        """The first use reads all the weights."""
        fingerprint = self.identify()
        self.identify = fingerprint.copy  # which lets go of the mapped weights
        return fingerprint

    @property
    def folder_name(self) -> str:
        return sha256(canonical(self.fingerprint)).hexdigest()[:16]


def canonical(fields: dict[str, str]) -> bytes:
    return "".join(f"{name}={fields[name]}\n" for name in sorted(fields)).encode()
