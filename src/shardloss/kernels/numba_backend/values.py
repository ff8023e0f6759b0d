"""The types that compiled code works with, for the reader and for mypy. numba infers its own."""

from typing import Protocol

import numpy as np
import numpy.typing as npt

Row = tuple[int, int]  # its address, and how it is stored
Number = float | np.float32 | np.float64
Floats = npt.NDArray[np.float32]
Ints = npt.NDArray[np.int64]
Flags = npt.NDArray[np.bool_]


class Lanes(Protocol):
    """A vector of `shardloss.kernels.numba_backend.lanes`."""

    def __add__(self, other: "Lanes | Number") -> "Lanes": ...
    def __sub__(self, other: "Lanes | Number") -> "Lanes": ...
    def __rsub__(self, other: Number) -> "Lanes": ...
    def __mul__(self, other: "Lanes | Number") -> "Lanes": ...
    def __truediv__(self, other: "Lanes | Number") -> "Lanes": ...
