"""From image files to `Image`s and their tokens in a prompt, for each family of encoders."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from strata.errors import RequestError
from strata.vision.decode import ImageSource, Pixels, check_size
from strata.vision.image import Image
from strata.vision.resize import BICUBIC, LANCZOS, resize

MAX_IMAGES = 256  # in one prompt


@dataclass(frozen=True, slots=True, kw_only=True)
class ImageProcessor(ABC):
    """A model's preprocessing. It holds no weights, and is safe to share between threads."""

    placeholder: int  # the token that a chat template writes once for each image
    marker: str  # what stands for an image in a prompt without a template

    def read(self, files: Sequence[bytes], context: int | None = None) -> list[Image]:
        """The images of one prompt. None is decoded unless all headers are sound and their tokens fit the `context`."""
        if len(files) > MAX_IMAGES:
            raise RequestError(f"The prompt has {len(files)} images, and the limit is {MAX_IMAGES}. Send fewer.")
        names = ["The image"] if len(files) == 1 else [f"Image {number}" for number in range(1, len(files) + 1)]
        sources = [ImageSource(data, name) for data, name in zip(files, names, strict=True)]
        rows = sum(self.rows(source.width, source.height) for source in sources)
        if context is not None and rows > context:
            raise RequestError(
                f"The images take at least {rows} tokens, which exceeds the context window of {context}. Send fewer or "
                "smaller ones, lower --image-max-tokens, or raise --max-context."
            )
        return [self._prepare(source.decode()) for source in sources]

    def from_pixels(self, pixels: Pixels) -> Image:
        """The image for pixels that are already decoded."""
        if not (isinstance(pixels, np.ndarray) and pixels.dtype == np.uint8 and pixels.shape[2:] == (3,)):
            raise RequestError(
                f"The image is a {type(pixels).__name__} that does not hold RGB pixels as uint8 [height, width, 3]. "
                "Give such a numpy array, or the path or the bytes of an image file."
            )
        check_size(pixels.shape[1], pixels.shape[0], "The image")
        return self._prepare(pixels)

    def expand(self, ids: Sequence[int], images: Sequence[Image]) -> tuple[list[int], list[int]]:
        """The ids with each image's tokens in place of a placeholder, and the index at which each image starts."""
        places = [index for index, token in enumerate(ids) if token == self.placeholder]
        if len(places) != len(images):
            raise RequestError(
                f"The prompt has places for {len(places)} images, but comes with {len(images)}. Write {self.marker} "
                "once for each image, or use a chat template that takes images."
            )
        expanded: list[int] = []
        starts, done = [], 0
        for place, image in zip(places, images, strict=True):
            expanded += ids[done:place]
            starts.append(len(expanded))
            expanded += image.tokens
            done = place + 1
        return [*expanded, *ids[done:]], starts

    def fits(self, image: Image) -> bool:
        """Whether the encoder can take an image that another processor made, or that comes from a receipt."""
        count, height, width, _ = image.tiles.shape
        most_tiles, most_pixels = self.largest
        slots = [index for index, token in enumerate(image.tokens) if token == self.placeholder]
        in_reach = 0 < count <= most_tiles and 0 < height * width <= most_pixels
        return in_reach and image.slots.tolist() == slots and self._has_layout(image)

    @abstractmethod
    def rows(self, width: int, height: int) -> int:
        """How many rows the encoder gives for an image of this size."""

    @property
    @abstractmethod
    def largest(self) -> tuple[int, int]:
        """The most tiles of an image, and the most pixels of a tile."""

    @abstractmethod
    def _prepare(self, pixels: Pixels) -> Image: ...

    @abstractmethod
    def _has_layout(self, image: Image) -> bool:
        """Whether the image's tiles give its grid, and a row for each of its slots."""


@dataclass(frozen=True, slots=True, kw_only=True)
class GridProcessor(ImageProcessor):
    """Qwen's: the image stays whole and keeps its shape, with a token for each square of `side` pixels."""

    side: int
    min_tokens: int
    max_tokens: int

    def rows(self, width: int, height: int) -> int:
        return math.prod(self._grid(width, height))

    @property
    def largest(self) -> tuple[int, int]:
        return 1, self.max_tokens * self.side**2

    def _prepare(self, pixels: Pixels) -> Image:
        rows, columns = self._grid(pixels.shape[1], pixels.shape[0])
        tile = resize(pixels, columns * self.side, rows * self.side, BICUBIC)
        return Image(tile[None], (self.placeholder,) * (rows * columns), np.arange(rows * columns), (rows, columns))

    def _has_layout(self, image: Image) -> bool:
        rows, columns = image.grid or (0, 0)
        sized = image.tiles.shape[1:3] == (rows * self.side, columns * self.side)
        return sized and len(image.slots) == len(image.tokens) == rows * columns

    def _grid(self, width: int, height: int) -> tuple[int, int]:
        """The float operations are those of transformers, in its order, so that borderline sizes round alike."""
        side, area = self.side, height * width
        rows, columns = round(height / side), round(width / side)
        if rows * columns < self.min_tokens:
            factor = math.sqrt(self.min_tokens * side**2 / area)
            rows, columns = math.ceil(height * factor / side), math.ceil(width * factor / side)
        if rows * columns > self.max_tokens:
            factor = math.sqrt(area / (self.max_tokens * side**2))
            rows, columns = math.floor(height / factor / side), math.floor(width / factor / side)
        # A thin strip is one token across, and is squeezed to the limit along its length.
        return min(max(rows, 1), self.max_tokens), min(max(columns, 1), self.max_tokens)


@dataclass(frozen=True, slots=True, kw_only=True)
class TileProcessor(ImageProcessor):
    """idefics3's: the image is scaled to `across` square tiles on its longer side, and a thumbnail follows them."""

    side: int  # of a tile, in pixels
    across: int
    tile_tokens: int
    encode: Callable[[str], list[int]]  # the tokenizer's

    def rows(self, width: int, height: int) -> int:
        tiles = math.prod(-(-length // self.side) for length in self._scaled(width, height))
        return self.tile_tokens * (tiles + 1 if self.across > 1 else 1)

    @property
    def largest(self) -> tuple[int, int]:
        return self.across**2 + 1 if self.across > 1 else 1, self.side**2

    def _prepare(self, pixels: Pixels) -> Image:
        side, pads = self.side, self.marker * self.tile_tokens
        width, height = self._scaled(pixels.shape[1], pixels.shape[0])
        rows, columns = -(-height // side), -(-width // side)
        pixels = resize(resize(pixels, width, height, LANCZOS), columns * side, rows * side, LANCZOS)
        tiles, text = [], ""
        if self.across > 1:
            for row, column in product(range(rows), range(columns)):
                tiles.append(pixels[row * side : (row + 1) * side, column * side : (column + 1) * side])
                text += f"<fake_token_around_image><row_{row + 1}_col_{column + 1}>{pads}"
                text += "\n" if column == columns - 1 else ""
            text += "\n"
        tiles.append(resize(pixels, side, side, LANCZOS))
        tokens = self.encode(f"{text}<fake_token_around_image><global-img>{pads}<fake_token_around_image>")
        return Image(np.stack(tiles), tuple(tokens), np.flatnonzero(np.array(tokens) == self.placeholder))

    def _has_layout(self, image: Image) -> bool:
        sized = image.tiles.shape[1:3] == (self.side, self.side)
        return sized and not image.grid and len(image.slots) == len(image.tiles) * self.tile_tokens

    def _scaled(self, width: int, height: int) -> tuple[int, int]:
        """The width and height before they are stretched to whole tiles, with the rounding of transformers."""
        longer, aspect = self.across * self.side, width / height
        shorter = int(longer / aspect if width >= height else longer * aspect)
        shorter = max(shorter + shorter % 2, 1)
        return (longer, shorter) if width >= height else (shorter, longer)
