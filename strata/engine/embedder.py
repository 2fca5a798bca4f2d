"""An embedder gives each text a vector: its pooled hidden rows, scaled to a length of 1."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from strata.cpu.pooling import unit_length
from strata.engine.requests import Pooling, Request
from strata.errors import RequestError
from strata.settings import checked
from strata.text.tokenizer import Tokenizer


class Embedder:
    """Turns inputs into requests, and their pooled rows into vectors. Safe to share between threads."""

    def __init__(self, pooling: Pooling, width: int, tokenizer: Tokenizer) -> None:
        self.pooling = pooling
        self.width = width
        self._tokenizer = tokenizer

    def request(self, given: str | Sequence[int]) -> Request:
        """Text gets the BOS and EOS that the model asks for, unless it is empty. Token ids are taken as they are."""
        prompt = self._tokenizer.encode(given, add_bos=bool(given)) if isinstance(given, str) else given
        return Request(prompt=prompt, pooling=self.pooling)

    def dimensions(self, asked: int | None) -> int:
        """How many values a vector will have."""
        size: int | None = checked("dimensions", asked, int | None, (1, self.width), RequestError)
        return size or self.width

    def vector(self, pooled: NDArray[np.float32], dimensions: int) -> NDArray[np.float32]:
        return unit_length(pooled[:dimensions])
