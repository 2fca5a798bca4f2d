"""The codebooks of the IQ types and MXFP4, from the `gguf` package."""

from functools import cache

import numpy as np
from gguf import quants
from numpy.typing import NDArray

from strata.quant.types import WeightType

IQ4_LEVELS: tuple[int, ...] = quants.IQ4_NL.kvalues
MXFP4_LEVELS: tuple[int, ...] = quants.MXFP4.kvalues  # twice the 4-bit floats, which makes them integers
IQ2_LEVELS = (8, 25, 43)
IQ1_LEVELS = (-7, 1, 9)  # eight times -1, 0 and 1, plus the eighth by which the IQ1 types shift them


@cache
def codebook(kind: WeightType) -> NDArray[np.int8]:
    """int8 [entries, 4 or 8]: the run of codes that each index of a codebook type stands for."""
    source = getattr(quants, kind.name)
    source.init_grid()
    grid = source.grid.reshape(source.grid_shape)
    return np.asarray(grid * 8 + 1 if kind in (WeightType.IQ1_M, WeightType.IQ1_S) else grid).astype(np.int8)
