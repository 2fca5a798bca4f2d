"""Resizing in integers, with the same bytes on every machine. docs/arithmetic.md defines it.

The filters are those of Pillow, with which the models were trained. Pillow itself is not used: its weights depend on
the platform's libm and compiler, and the order of its two passes on its release.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from strata.vision.decode import Pixels

Doubles = NDArray[np.float64]

_WEIGHT_BITS = 22
_BLOCK = 32  # outputs in one matrix product. More would multiply more zeros
_SINE = [(-1) ** k / math.factorial(2 * k + 1) for k in range(12)]


class Filter(NamedTuple):
    radius: int  # in pixels of the smaller image
    weight: Callable[[Doubles], Doubles]  # of a distance from 0 to the radius


def _cubic(x: Doubles) -> Doubles:
    """Keys's cubic with a = -0.5."""
    return np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, (((x - 5) * x + 8) * x - 4) * -0.5)


def _sinc(x: Doubles) -> Doubles:
    nearest = np.rint(x)
    angle = (x - nearest) * math.pi
    series = np.zeros_like(x)
    for coefficient in reversed(_SINE):
        series = series * (angle * angle) + coefficient
    sine = series * angle * (1 - 2 * (nearest % 2))
    return np.asarray(np.divide(sine, x * math.pi, out=np.ones_like(x), where=x != 0))


BICUBIC = Filter(2, _cubic)
LANCZOS = Filter(3, lambda x: _sinc(x) * _sinc(x / 3))


def resize(pixels: Pixels, width: int, height: int, kind: Filter) -> Pixels:
    """Resize the rows and then the columns, rounding to 8 bits after each. A side of the right size is left alone."""
    planes = np.ascontiguousarray(np.moveaxis(pixels, -1, 0))
    planes = _resize_last_axis(planes, width, kind)
    planes = _resize_last_axis(planes.mT, height, kind).mT
    return np.stack(list(planes), axis=-1)


def _resize_last_axis(planes: Pixels, size: int, kind: Filter) -> Pixels:
    if size == planes.shape[-1]:
        return planes
    firsts, weights = _taps(planes.shape[-1], size, kind)
    resized = np.empty_like(planes, shape=(*planes.shape[:-1], size))
    for start in range(0, size, _BLOCK):
        block = slice(start, start + _BLOCK)
        first = firsts[start]
        places = firsts[block, None] - first + np.arange(weights.shape[1])
        band = np.zeros((len(places), places.max() + 1))
        np.put_along_axis(band, places, weights[block], axis=1)
        read = planes[..., first : first + band.shape[1]].astype(np.float64)
        sums = read @ band[:, : read.shape[-1]].T  # of integers far below 2**53, so exact in any order
        resized[..., block] = np.clip(sums * 2.0**-_WEIGHT_BITS + 0.5, 0, 255)  # the conversion truncates
    return resized


def _taps(inputs: int, outputs: int, kind: Filter) -> tuple[NDArray[np.int64], Doubles]:
    """For each output, the first input that it reads, and integer weights for that one and those after it."""
    scale = inputs / outputs
    stretch = max(scale, 1.0)  # a shrinking filter is widened, so that every input counts
    reach = kind.radius * stretch
    centres = (np.arange(outputs) + 0.5) * scale
    firsts = np.maximum((centres - reach + 0.5).astype(np.int64), 0)
    stops = np.minimum((centres + reach + 0.5).astype(np.int64), inputs)
    places = firsts[:, None] + np.arange((stops - firsts).max())
    distances = np.abs((places - centres[:, None] + 0.5) * (1 / stretch))
    weights = np.where((places < stops[:, None]) & (distances < kind.radius), kind.weight(distances), 0)
    weights /= np.cumsum(weights, axis=1)[:, -1:]  # unlike `sum`, it adds in one defined order
    return firsts, np.trunc(weights * 2**_WEIGHT_BITS + np.copysign(0.5, weights))
