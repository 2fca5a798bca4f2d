import hashlib

import numpy as np
import pytest

from strata.quant.quantize import encode
from strata.quant.types import WeightType


def awkward_blocks():
    """Ties and their neighbours, zeros of both signs, and blocks of every magnitude from subnormal to f16's largest."""
    halves = np.arange(-127, 127, dtype=np.float32) + np.float32(0.5)
    ties = np.resize([halves, np.nextafter(halves, 0), np.nextafter(halves, 2 * halves)], (96, 32))
    ties[:, 0] = 127
    ramp = np.arange(-16, 16) / 16
    scaled = [sign * ramp * size * 2.0**power for power in range(-150, 10) for size in (1, 127) for sign in (1, -1)]
    return np.vstack([ties, *scaled, ramp * 0, ramp * -0.0, ramp * 65504]).astype(np.float32)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("kind", "digest"),
    [("F16", "c9d20e176576"), ("BF16", "40672b3bbb3a"), ("Q8_0", "dc10c505d8e0"), ("Q4_0", "4257841a2ba6")],
)
def test_awkward_values_give_the_bytes_that_cached_conversions_have(kind, digest):
    blocks = awkward_blocks()
    together = encode(blocks, WeightType[kind])
    assert hashlib.sha256(together).hexdigest()[:12] == digest
    assert b"".join(encode(block, WeightType[kind]) for block in blocks) == together
