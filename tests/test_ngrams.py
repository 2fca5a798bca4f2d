"""The n-gram hash and table at the flagship's size."""

import dataclasses

import numpy as np

from strata.cpu.decode import dequantize
from strata.cpu.ngrams import look_up, table_rows
from strata.cpu.workers import Workers
from strata.formats.types import StoredTensor, WeightType
from strata.ops import Ngrams, Span
from tests.synthetic import random_tensor

SIZES = 20_000_000 + np.array([3, 23, 33, 47, 59, 63, 69, 77, 81, 93, 107, 147, 153, 159, 161, 171], np.uint64)
MULTIPLIERS = np.array([23703573157769, 20109073645365, 8052911324071], np.uint64)
FLAGSHIP = Ngrams(None, MULTIPLIERS, SIZES, np.cumsum(SIZES) - SIZES, separator=248044)


def test_the_published_rows():
    assert table_rows(FLAGSHIP, [], [248045])[0].tolist() == [
        *(13981229, 30076798, 49239434, 61315716, 98540601, 111186732, 120378863, 146384625),
        *(173637879, 184336749, 217808755, 222173721, 249579227, 277180543, 299757935, 312970430),
    ]


def test_an_ngram_starts_again_after_a_separator_and_goes_on_across_spans():
    rows = table_rows(FLAGSHIP, [], [5, 6, 248044, 7, 8, 9])
    assert (rows[3:] == table_rows(FLAGSHIP, [], [7, 8, 9])).all()
    assert (rows[2:] == table_rows(FLAGSHIP, [5, 6], [248044, 7, 8, 9])).all()
    assert (rows[2] != table_rows(FLAGSHIP, [], [248044])).all()


def test_the_last_of_320_million_rows(tmp_path):
    """The 28.8 GB file is sparse."""
    last, rows = random_tensor(WeightType.IQ4_NL, (1, 160), 0), 320_001_536
    data = np.memmap(tmp_path / "table", np.uint8, "w+", shape=(rows, 90))
    data[-1] = last.data[0]
    table = StoredTensor("table", WeightType.IQ4_NL, (rows, 160), data)
    ngrams = dataclasses.replace(
        FLAGSHIP, table=table, sizes=np.ones(2, np.uint64), offsets=np.array([0, rows - 1], np.uint64)
    )
    assert look_up(ngrams, [Span([1], 0, None)], Workers(1)).tolist() == [[0] * 160 + dequantize(last)[0].tolist()]
    (tmp_path / "table").unlink()
