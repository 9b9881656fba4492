"""How our own attention kernels find a row's earlier tokens in the pool."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..sizes import PAGE_SIZE

PAGE = tl.constexpr(PAGE_SIZE)


class Contexts(NamedTuple):
    positions: Tensor  # [rows]
    first_pages: Tensor  # [rows]: where in `pages` the row's page table starts
    pages: Tensor
    longest: int  # that any context can be


@triton.jit
def locate(table, positions, live, page_stride, token_stride):
    """These tokens' offsets in a layer's cache."""
    pages = tl.load(table + positions // PAGE, live, 0).to(tl.int64)
    return pages * page_stride + positions % PAGE * token_stride
