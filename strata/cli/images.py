"""The images of `--image` and `/image`."""

from collections.abc import Sequence
from pathlib import Path

from strata import Engine, RequestError
from strata.engine.prompt import require_processor
from strata.errors import read_errors
from strata.vision.decode import MAX_FILE_BYTES, ImageSource
from strata.vision.image import Image


def read_image_file(path: Path) -> bytes:
    """The file's bytes, if its header is an image's."""
    with read_errors(path, RequestError), path.open("rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise RequestError(f"{path} holds more than {MAX_FILE_BYTES >> 20} MiB. Give a smaller image.")
    ImageSource(data, str(path))
    return data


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
