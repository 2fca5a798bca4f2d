"""An image in a receipt: the resized pixels that the encoder read, so that a replay needs no decoder to agree."""

import base64
import io

import numpy as np
from PIL import Image as Pillow
from PIL import PngImagePlugin

from strata import Image, RequestError
from strata.verify.receipt import RecordedImage
from strata.vision.decode import DAMAGE, MAX_PIXELS
from strata.vision.processor import ImageProcessor


def record_image(image: Image) -> RecordedImage:
    count, _, width, _ = image.tiles.shape
    Pillow.fromarray(image.tiles.reshape(-1, width, 3)).save(file := io.BytesIO(), "PNG")
    png = base64.b64encode(file.getvalue()).decode()
    return RecordedImage(tokens=len(image.tokens), grid=image.grid, tiles=count, png=png)


def restore_image(recorded: RecordedImage, tokens: list[int], processor: ImageProcessor) -> Image:
    """The image whose ids in a prompt are `tokens`."""
    try:
        png = PngImagePlugin.PngImageFile(io.BytesIO(base64.b64decode(recorded.png, validate=True)))
        if png.mode != "RGB" or png.width * png.height > MAX_PIXELS:
            raise ValueError
        tiles = np.asarray(png).reshape(recorded.tiles, -1, png.width, 3)
    except DAMAGE:
        raise RequestError("An image in the receipt is damaged. Get another copy of the receipt.") from None
    image = Image(tiles, tuple(tokens), np.flatnonzero(np.array(tokens) == processor.placeholder), recorded.grid)
    if not processor.fits(image):
        raise RequestError("An image in the receipt does not fit its tokens. Get another copy of the receipt.")
    return image
