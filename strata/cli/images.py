"""The images of `--image` and `/image`."""

from collections.abc import Sequence

from strata import Engine
from strata.engine.prompt import require_processor
from strata.vision.image import Image


class ImageReader:
    """Decodes the images of one prompt after another. Those that the last one had are not decoded again."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._decoded: dict[bytes, Image] = {}

    def read(self, files: Sequence[bytes]) -> list[Image]:
        if not files:
            return []
        processor = require_processor(self._engine.image_processor)
        new = [file for file in files if file not in self._decoded]
        known = self._decoded | dict(zip(new, processor.read(new, self._engine.plan.max_context), strict=True))
        self._decoded = {file: known[file] for file in files}
        return [known[file] for file in files]
