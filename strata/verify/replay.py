"""Run a receipt's exchanges again, and find the first token that differs."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from strata import Config, Engine, ModelError, Request, RequestError, numerics
from strata.cache.identity import digest, last_seen, model_bytes, model_hash
from strata.engine.preflight import preflight
from strata.formats.gguf import ModelFile
from strata.formats.locate import locate
from strata.formats.progress import Progress, tally
from strata.verify.receipt import FullExchange, Receipt, mark, row_hashes

RECORDED_SETTINGS = ("kv", "rope_scale", "yarn_orig_ctx")  # those that change the logits


def require_numerics(receipt: Receipt, path: Path) -> None:
    if receipt.numerics != numerics.VERSION:
        raise RequestError(
            f"{path} was made with numerics version {receipt.numerics}, and this release has {numerics.VERSION}, "
            f"which rounds differently. Verify it with the release that made it, {receipt.strata[:40]!r}."
        )


def find_model(receipt: Receipt, path: Path, given: str | None, config: Config, progress: Progress) -> Path:
    """The model that the user has `given`, or else a GGUF file on disk. A receipt never causes a download."""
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
    """`config` with the receipt's RECORDED_SETTINGS, and with room for its tokens."""
    longest = max(exchange.rows + 1 if exchange.answer else exchange.rows for exchange in receipt.exchanges)
    context = max(config.max_context or 0, longest)
    pool = max(config.kv_pool, context) if config.kv_pool else None
    recorded = {name: getattr(receipt, name) for name in RECORDED_SETTINGS}
    return replace(config, **recorded, spec_accept="match", max_context=context, kv_pool=pool)


def replay(engine: Engine, receipt: Receipt, progress: Progress) -> tuple[int, str] | None:
    """The index of the first exchange that differs, and a description of how. None if every bit agrees."""
    advance = tally(progress, "Replaying", sum(exchange.rows for exchange in receipt.exchanges))
    for index, full in enumerate(receipt.full_exchanges()):
        if difference := _first_difference(engine, full, _request(receipt, full), advance):
            return index, difference
    return None


def _request(receipt: Receipt, full: FullExchange) -> Request:
    """Under `reject` the tokens depend on the drafter too, so they are read as given and not drawn again."""
    answer = full.exchange.answer
    request = Request(prompt=full.prompt + answer[:-1], max_new=0, ignore_eos=True, logits=True, cache_prompt=False)
    if receipt.spec_accept == "reject":
        return request
    return replace(request, prompt=full.prompt, max_new=len(answer), sampling=full.exchange.sampling.sampling())


def _first_difference(engine: Engine, full: FullExchange, request: Request, advance: Callable[[int], None]) -> str:
    """Empty if there is none."""
    tokens = full.prompt + full.exchange.answer
    hashes: list[str] = []

    def named(token: int) -> str:
        return f"id {token} {engine.tokenizer.decode([token])!r}" if token < engine.tokenizer.size else f"id {token}"

    def token_at(position: int) -> str:
        part = "prompt" if position < len(full.prompt) else "answer"
        return f"token {position} ({named(tokens[position])}, in the {part})"

    for update in engine.stream(request):
        for position, row_hash in enumerate(rows := row_hashes(update.logits), len(hashes)):
            if mark(row_hash) != full.marks[position]:
                return f"the logits first differ after {token_at(position)}"
        hashes += rows
        if (choice := update.choice) and choice.token != tokens[len(hashes)]:
            return f"the logits agree up to {token_at(len(hashes))}, but here the sampler chose {named(choice.token)}"
        advance(len(rows))
    if digest(hashes[full.exchange.shared :]) != full.exchange.digest:
        return "every token's mark agrees, but the digest does not. The receipt may have been edited"
    return ""
