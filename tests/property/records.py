"""Sampling parameters in the form that the sampler's kernels read."""

import numpy as np

from strata.kernels.sampling.records import pack_lists, pack_record
from tests.property.support import to_gpu


def pack_records(gpu, draws, positions, vocabulary):
    """The records, and the words that they point into."""
    lists = [np.zeros(1, np.int32), *map(pack_lists, draws)]  # an empty tensor has no address
    starts = np.cumsum([len(packed) for packed in lists[:-1]]).tolist()
    records = [pack_record(*row, vocabulary) for row in zip(draws, positions, starts, strict=True)]
    return (
        to_gpu(gpu, np.frombuffer(b"".join(records), np.int32).reshape(len(draws), -1)),
        to_gpu(gpu, np.concatenate(lists)),
    )
