"""A weight matrix in any of its stored forms.

A quantised format is a class in this folder with `shape`, `len`, slicing by rows and by columns
(which is how it is sharded) and `dequantize`. Once it is in `Matrix` and a checkpoint returns it,
every back end runs it through `dense`. One with kernels for it says so in its `kept_formats`.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .blocks import Blocks

Weight = NDArray[Any]  # not a tensor: the cpu back end starts seconds sooner without torch
Matrix = Weight | Blocks


def dense(matrix: Matrix) -> Weight:
    return matrix if isinstance(matrix, np.ndarray) else matrix.dequantize()
