"""An image as one model reads it."""

import hashlib
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from strata.vision.decode import Pixels


@dataclass(frozen=True, slots=True, eq=False)
class Image:
    """A resized image and the tokens that stand for it in a prompt. An `ImageProcessor` makes it.

    tiles   [tiles, height, width, 3]: all that the encoder reads
    tokens  replace the prompt's placeholder
    slots   for each of the encoder's rows, the index in `tokens` whose embedding it replaces. They rise
    grid    with M-RoPE, the rows and columns of `tokens`. With None, they get positions as text does
    digest  a SHA-256 of all the above
    """

    tiles: Pixels = field(repr=False)
    tokens: tuple[int, ...] = field(repr=False)
    slots: NDArray[np.intp] = field(repr=False)
    grid: tuple[int, int] | None = None
    digest: bytes = field(init=False)

    def __post_init__(self) -> None:
        self.tiles.flags.writeable = self.slots.flags.writeable = False
        hasher = hashlib.sha256(repr((self.tiles.shape, self.tokens, self.slots.tolist(), self.grid)).encode())
        hasher.update(np.ascontiguousarray(self.tiles).data)
        object.__setattr__(self, "digest", hasher.digest())

    @property
    def extent(self) -> int:
        """How far the image advances the position of the text after it."""
        return max(self.grid) if self.grid else len(self.tokens)

    def positions(self) -> NDArray[np.int64]:
        """[tokens, 3]: each token's M-RoPE position (t, y, x), less that of the first."""
        indices = np.arange(len(self.tokens), dtype=np.int64)
        if not self.grid:
            return np.stack([indices] * 3, axis=1)
        return np.stack([np.zeros_like(indices), *np.divmod(indices, self.grid[1])], axis=1)
