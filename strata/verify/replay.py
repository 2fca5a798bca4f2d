"""Run a receipt's exchanges again, and find the first token that differs."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from strata import Config, Engine, ModelError, Request, RequestError, numerics
from strata.engine.preflight import preflight
from strata.formats.gguf import ModelFile
from strata.formats.locate import locate
from strata.formats.progress import Progress, tally
from strata.verify.identity import last_seen, model_bytes, model_hash
from strata.verify.receipt import Receipt, Unfolded, digest, mark, row_hashes


@dataclass(frozen=True, slots=True)
class Difference:
    """`position` counts from 0 through the prompt and on through the answer.

    With `chosen`, the same logits gave that token in place of `token`. Without, the logits after `token` differ.
    """

    position: int
    token: int
    in_answer: bool
    chosen: int | None = None


@dataclass(frozen=True, slots=True)
class Mismatch:
    """Of the exchange at this index. With no `first`, all its marks agree and its digest does not."""

    exchange: int
    first: Difference | None


def require_numerics(receipt: Receipt, path: Path) -> None:
    if receipt.numerics != numerics.VERSION:
        raise RequestError(
            f"{path} was made with numerics version {receipt.numerics}, and this release has {numerics.VERSION}, "
            f"which rounds differently. Verify it with the release that made it, {receipt.strata[:40]!r}."
        )


def find_model(receipt: Receipt, path: Path, given: str | None, config: Config, progress: Progress) -> Path:
    """The model that the user has `given`, or else a GGUF file on disk. What a receipt names is never fetched."""
    wanted = receipt.model

    def is_wanted(shards: Sequence[Path]) -> bool:
        return model_bytes(shards) == wanted.bytes and model_hash(shards, progress) == wanted.hash

    named = f"{wanted.source[:200]!r} ({wanted.bytes:,} bytes, hash {wanted.hash[:12]})"
    if given is not None:
        located = locate(given, progress, partial(preflight, config=config, progress=progress))
        if not is_wanted(shards := ModelFile.open(located).paths):
            raise ModelError(f"{given} is not the model that {path} was made with. Give -m a copy of {named}.")
        return shards[0]
    for candidate in (*last_seen(wanted.hash), Path(wanted.source), path.parent / wanted.source):
        with suppress(ModelError, ValueError):  # a path may hold NUL
            if is_wanted(shards := ModelFile.open(candidate).paths):
                return shards[0]
    raise ModelError(f"{path} was made with the model {named}, which was not found here. Name it with -m.")


def replay_config(receipt: Receipt, config: Config) -> Config:
    """The receipt's KV format and room for its tokens. All else is this machine's to choose."""
    longest = max(own.rows + bool(own.answer) for own in receipt.exchanges)
    return replace(config, kv=receipt.kv, spec_accept="match", max_context=max(config.max_context or 0, longest))


def replay(engine: Engine, receipt: Receipt, progress: Progress) -> Mismatch | None:
    advance = tally(progress, "Replaying", sum(own.rows for own in receipt.exchanges))
    for index, whole in enumerate(receipt.unfolded()):
        hashes: list[str] = []
        if first := _first_difference(engine, whole, _request(receipt, whole), hashes, advance):
            return Mismatch(index, first)
        if digest(hashes[whole.exchange.shared :]) != whole.exchange.digest:
            return Mismatch(index, None)
    return None


def _request(receipt: Receipt, whole: Unfolded) -> Request:
    """Under `reject` the tokens depend on the drafter too, so they are read as given and not drawn again."""
    answer = whole.exchange.answer
    request = Request(prompt=whole.prompt + answer[:-1], max_new=0, ignore_eos=True, logits=True, cache_prompt=False)
    if receipt.spec_accept == "reject":
        return request
    return replace(request, prompt=whole.prompt, max_new=len(answer), sampling=whole.exchange.sampling.sampling())


def _first_difference(
    engine: Engine, whole: Unfolded, request: Request, hashes: list[str], advance: Callable[[int], None]
) -> Difference | None:
    """Fills `hashes` as far as the rows agree."""
    tokens = whole.prompt + whole.exchange.answer
    for update in engine.stream(request):
        for position, own in enumerate(rows := row_hashes(update.logits), len(hashes)):
            if mark(own) != whole.marks[position]:
                return Difference(position, tokens[position], position >= len(whole.prompt))
        hashes += rows
        if update.choice and update.choice.token != tokens[len(hashes)]:
            return Difference(len(hashes), tokens[len(hashes)], True, update.choice.token)
        advance(len(rows))
    return None
