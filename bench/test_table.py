"""Rows of the n-gram table in each `--ple-io` mode, for one token and for a prompt chunk.

cold    none of the table is in the page cache
cached  all of it is, but this process has touched none of it
mapped  and `map_cached` has run, as it does on a GPU
ahead   cold, and `read_ahead` has had a prompt chunk's time
"""

import os
import time
from contextlib import closing

import numpy as np
import pytest

from strata.formats.rows import RowReader
from strata.mapping import MappedFile, read_into, release
from strata.quant.types import StoredTensor, WeightType

ROW_BYTES = 90
CHUNK_SECONDS = 1.6  # 4,096 tokens at 2,500 a second
CASES = ["mmap-cold", "mmap-cached", "mmap-mapped", "mmap-ahead", "direct-cold", "direct-ahead", "ram-cold"]


@pytest.fixture(scope="module")
def path(request, tmp_path_factory):
    """1.5 GB, so that a chunk's rows seldom share a page. Each row starts with its number."""
    rows = 1 << (10 if request.config.getoption("benchmark_disable") else 24)
    path = tmp_path_factory.mktemp("table") / "table"
    with path.open("wb") as file:
        for numbers in np.arange(rows, dtype=np.uint32).reshape(64, -1, 1):
            file.write(np.pad(numbers.view(np.uint8), [(0, 0), (0, ROW_BYTES - 4)], constant_values=1))
        file.flush()
        os.fsync(file.fileno())
    yield path
    path.unlink()


@pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="needs posix_fadvise to empty the page cache")
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("count", [16, 65_536])
def test_rows(benchmark, report, path, case, count):
    mode, state = case.split("-")
    file = MappedFile.open(path)
    data = np.frombuffer(file, np.uint8).reshape(-1, ROW_BYTES)
    rows = np.empty(min(count, len(data)), np.int64)
    out, random = np.empty((len(rows), ROW_BYTES), np.uint8), np.random.default_rng(0)
    if state in ("cached", "mapped"):
        for part in data.reshape(64, -1):
            read_into(part, np.empty_like(part))

    def prepare():
        rows[:] = random.integers(len(data), size=len(rows))
        if state != "mapped":
            release(data)
        if state in ("cold", "ahead"):
            os.posix_fadvise(file.descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        if state == "ahead":
            reader.read_ahead(rows)
            time.sleep(0 if benchmark.disabled else CHUNK_SECONDS if count > 16 else 0.01)

    with closing(RowReader(StoredTensor("table", WeightType.IQ4_NL, (len(data), 160), data), mode)) as reader:
        if state == "mapped":
            reader.map_cached()
        benchmark.pedantic(reader.read, (rows, out), setup=prepare, rounds=5 if count > 16 else 100)
    assert np.array_equal(out[:, :4].view(np.uint32)[:, 0], rows)
    report(milliseconds=lambda seconds: seconds * 1e3, microseconds_a_row=lambda seconds: seconds * 1e6 / len(rows))
