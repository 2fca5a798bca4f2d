"""Receipts of answers, taken from the logits that chose their tokens."""

import secrets
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, replace
from itertools import takewhile
from pathlib import Path

from strata import Choice, Engine, Request, Sampling, Update, numerics
from strata.cache.identity import digest, model_bytes, model_hash
from strata.formats.atomic import unwinding_on_signals
from strata.formats.progress import Progress
from strata.verify.receipt import FORMAT, VERSION, Exchange, Model, Receipt, RecordedSampling, mark, row_hashes
from strata.version import installed_version

# Each update's row hashes and token, in one entry so that Ctrl-C cannot leave one without the other.
_Seen = list[tuple[list[str], Choice | None]]


class Recorder:
    """Keeps the receipt at `path` up to date with an engine's answers. `source` is the model as the user named it."""

    def __init__(self, engine: Engine, source: str, path: Path, progress: Progress) -> None:
        self._engine = engine
        self._path = path
        self._model = Model(
            source=source.encode(errors="replace").decode(),
            bytes=model_bytes(engine.file.paths),
            hash=model_hash(engine.file.paths, progress),
        )
        self._exchanges: list[Exchange] = []
        self._last: list[tuple[int, str]] = []  # each token that the last exchange read, with its row's hash

    @contextmanager
    def recording(self, prompt: list[int], request: Request) -> Iterator[Iterator[Update]]:
        """Yield the updates of `request` for `prompt`. However the block ends, what came of them is saved."""
        sampling = request.sampling or self._engine.sampling
        if sampling.seed is None:  # an answer that is cut short would not report it
            sampling = replace(sampling, seed=secrets.randbits(32))
        seen: _Seen = []
        with unwinding_on_signals():
            try:
                with closing(self._stream(replace(request, prompt=prompt, sampling=sampling), seen)) as updates:
                    yield updates
            finally:
                if seen:
                    self._add(prompt, sampling, seen)
                    self._receipt().write(self._path)

    def _stream(self, request: Request, seen: _Seen) -> Generator[Update, None, None]:
        for update in self._engine.stream(replace(request, logits=True)):
            seen.append((row_hashes(update.logits), update.choice))
            if update.choice or update.finish:
                yield replace(update, logits=None)

    def _add(self, prompt: list[int], sampling: Sampling, seen: _Seen) -> None:
        hashes = [row_hash for rows, _ in seen for row_hash in rows]
        prompt, answer = prompt[: len(hashes)], [choice.token for _, choice in seen if choice]
        read = list(zip(prompt + answer, hashes, strict=False))
        alike = takewhile(lambda pair: pair[0] == pair[1], zip(read[: len(prompt)], self._last, strict=False))
        shared = len(list(alike))
        exchange = Exchange(
            shared=shared,
            prompt=prompt[shared:],
            answer=answer,
            sampling=RecordedSampling(**asdict(sampling)),
            marks="".join(map(mark, hashes[shared:])),
            digest=digest(hashes[shared:]),
        )
        self._exchanges, self._last = [*self._exchanges, exchange], read

    def _receipt(self) -> Receipt:
        config = self._engine.config
        return Receipt(
            format=FORMAT,
            version=VERSION if config.rope_scale else 1,
            strata=installed_version() or "unknown",
            device=self._engine.device,
            numerics=numerics.VERSION,
            kv=config.kv,
            rope_scale=config.rope_scale,
            yarn_orig_ctx=config.yarn_orig_ctx,
            spec_accept=config.spec_accept,
            model=self._model,
            exchanges=self._exchanges,
        )
