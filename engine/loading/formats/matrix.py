"""A weight matrix as a back end gets it.

Every back end can run `Blocks` through `dense`. One with kernels for a kind of them says so in its
`kept_formats`.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .blocks import Blocks

Weight = NDArray[Any]  # not a tensor: the cpu back end starts seconds sooner without torch
Matrix = Weight | Blocks


def dense(matrix: Matrix) -> Weight:
    return matrix if isinstance(matrix, np.ndarray) else matrix.dequantize()
