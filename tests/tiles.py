"""Tiles made by numpy from formats.planes: what the repacking kernels must equal."""

import numpy as np

from strata.errors import ModelError
from strata.quant.planes import read_planes
from strata.quant.tiles import TILE_ROWS
from strata.quant.types import StoredTensor


def repack_on_numpy(repacker, stored, out, damaged):
    """Takes the arguments of kernels.repack.Repacker.__call__, in host memory."""
    data = np.pad(stored.numpy(), [(0, 0), (0, -stored.shape[1] % TILE_ROWS), (0, 0)]).reshape(-1, stored.shape[2])
    try:
        planes = read_planes(StoredTensor("", repacker.kind, (len(data), repacker.inputs), data))
    except ModelError:
        damaged[0] = 1
        return
    tiles = len(data) // TILE_ROWS
    runs = [
        np.ascontiguousarray(plane.reshape(tiles, TILE_ROWS, -1).swapaxes(1, 2)).reshape(tiles, -1).view(np.uint8)
        for plane in (*planes.words, *planes.scales, *planes.bytes, planes.exponents)
    ]
    out.numpy()[...] = np.hstack(runs).reshape(out.shape)
