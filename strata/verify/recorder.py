"""Receipts of answers, taken from the logits that chose their tokens."""

import secrets
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict, replace
from itertools import takewhile
from pathlib import Path

from strata import Choice, Engine, Image, Request, RequestError, Sampling, Update, numerics
from strata.cache.identity import digest, model_bytes, model_hash
from strata.engine.prompt import Prompt
from strata.formats.atomic import unwinding_on_signals
from strata.formats.gguf import ModelFile
from strata.formats.progress import Progress
from strata.text.files import MOST_BYTES
from strata.verify.images import record_image
from strata.verify.receipt import (
    FORMAT,
    Exchange,
    Model,
    Placed,
    Receipt,
    RecordedImage,
    RecordedSampling,
    mark,
    row_hashes,
)
from strata.version import installed_version

_IMAGE_BYTES = MOST_BYTES * 3 // 4  # of a receipt's images together. The rest holds a million tokens

# Each update's row hashes and token, in one entry so that Ctrl-C cannot leave one without the other.
_Seen = list[tuple[list[str], Choice | None]]


class Recorder:
    """Keeps the receipt at `path` up to date with an engine's answers. `source` is the model as the user named it."""

    def __init__(self, engine: Engine, source: str, path: Path, progress: Progress) -> None:
        self._engine = engine
        self._path = path
        self._model = _described(engine.file, source, progress)
        self._encoder = None
        if file := engine.encoder_file:
            self._encoder = _described(file, str(engine.config.mmproj or file.paths[0].name), progress)
        self._images: dict[bytes, RecordedImage] = {}  # by digest
        self._exchanges: list[Exchange] = []
        self._last: list[tuple[int, str]] = []  # each token that the last exchange read, with its row's hash

    @contextmanager
    def recording(self, prompt: list[int], request: Request) -> Iterator[Iterator[Update]]:
        """Yield the updates of `request` for `prompt`. However the block ends, what came of them is saved."""
        sampling = request.sampling or self._engine.sampling
        if sampling.seed is None:  # an answer that is cut short would not report it
            sampling = replace(sampling, seed=secrets.randbits(32))
        engine, request = self._engine, replace(request, prompt=prompt, sampling=sampling)
        expanded = Prompt.read(request, engine.tokenizer, engine.vocabulary, engine.image_processor)
        images = self._with_images(request.images)
        seen: _Seen = []
        with unwinding_on_signals():
            try:
                with closing(self._stream(request, seen)) as updates:
                    yield updates
            finally:
                if read := _cut(expanded, sum(len(rows) for rows, _ in seen)):
                    self._images = images
                    self._add(read, sampling, seen)
                    self._receipt().write(self._path)

    def _with_images(self, images: Sequence[Image]) -> dict[bytes, RecordedImage]:
        """The receipt's images with these too. It must stay small enough to be read."""
        new = {image.digest: image for image in images if image.digest not in self._images}
        together = self._images | {key: record_image(image) for key, image in new.items()}
        if (size := sum(len(recorded.png) for recorded in together.values())) > _IMAGE_BYTES:
            raise RequestError(
                f"The images would take {size >> 20} MiB of the receipt, and the limit is {_IMAGE_BYTES >> 20}. "
                "Give fewer, lower --image-max-tokens, or leave out --receipt."
            )
        return together

    def _stream(self, request: Request, seen: _Seen) -> Generator[Update, None, None]:
        for update in self._engine.stream(replace(request, logits=True)):
            seen.append((row_hashes(update.logits), update.choice))
            if update.choice or update.finish:
                yield replace(update, logits=None)

    def _add(self, expanded: Prompt, sampling: Sampling, seen: _Seen) -> None:
        prompt, answer = expanded.tokens, [choice.token for _, choice in seen if choice]
        hashes = [row_hash for rows, _ in seen for row_hash in rows][: len(prompt + answer[:-1])]
        numbers = {key: number for number, key in enumerate(self._images)}
        read = list(zip(prompt + answer, hashes, strict=False))
        alike = takewhile(lambda pair: pair[0] == pair[1], zip(read[: len(prompt)], self._last, strict=False))
        shared = len(list(alike))
        exchange = Exchange(
            shared=shared,
            prompt=prompt[shared:],
            images=[Placed(image=numbers[image.digest], at=start) for start, image in expanded.images] or None,
            answer=answer,
            sampling=RecordedSampling(**asdict(sampling)),
            marks="".join(map(mark, hashes[shared:])),
            digest=digest(hashes[shared:]),
        )
        self._exchanges, self._last = [*self._exchanges, exchange], read

    def _receipt(self) -> Receipt:
        config, images = self._engine.config, [*self._images.values()]
        return Receipt(
            format=FORMAT,
            version=3 if images else 2 if config.rope_scale else 1,
            strata=installed_version() or "unknown",
            device=self._engine.device,
            numerics=numerics.VERSION,
            kv=config.kv,
            rope_scale=config.rope_scale,
            yarn_orig_ctx=config.yarn_orig_ctx,
            spec_accept=config.spec_accept,
            model=self._model,
            encoder=self._encoder if images else None,
            image_max_tokens=config.image_max_tokens if images else None,
            exchanges=self._exchanges,
            images=images or None,
        )


def _described(file: ModelFile, source: str, progress: Progress) -> Model:
    source = source.encode(errors="replace").decode()
    return Model(source=source, bytes=model_bytes(file.paths), hash=model_hash(file.paths, progress))


def _cut(prompt: Prompt, rows: int) -> Prompt:
    """As much of a prompt as was read. An image that was read only in part is left out, since it cannot be replayed."""
    rows = min([rows, *(start for start, image in prompt.images if start + len(image.tokens) > rows)])
    return Prompt(prompt.tokens[:rows], [(start, image) for start, image in prompt.images if start < rows])
