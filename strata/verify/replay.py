"""Run a receipt's exchanges again, and find the first token that differs."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from strata import Config, Engine, Image, ModelError, Request, RequestError, numerics
from strata.cache.identity import digest, last_seen, model_bytes, model_hash
from strata.engine.preflight import preflight
from strata.formats.gguf import ModelFile
from strata.formats.locate import locate
from strata.formats.progress import Progress, tally
from strata.verify.images import restore_image
from strata.verify.receipt import FullExchange, Model, Receipt, mark, row_hashes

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
    if given is not None:
        located = locate(given, progress, partial(preflight, config=config, progress=progress))
        if not _is(wanted, shards := ModelFile.open(located).paths, progress):
            raise ModelError(f"{given} is not the model that {path} was made with. Give -m a copy of {_named(wanted)}.")
        return shards[0]
    if not (found := _search(wanted, [Path(), path.parent], progress)):
        raise ModelError(f"{path} was made with the model {_named(wanted)}, which was not found here. Name it with -m.")
    return found


def with_encoder(receipt: Receipt, path: Path, model: Path, config: Config, progress: Progress) -> Config:
    """`config` with the vision encoder that the receipt needs, if the user has named none and the model holds none."""
    if not (wanted := receipt.encoder) or wanted.hash == receipt.model.hash or config.mmproj or config.vision:
        return config
    if not (found := _search(wanted, [Path(), path.parent, model.parent], progress)):
        raise ModelError(
            f"{path} was made with the vision encoder {_named(wanted)}, which was not found here. "
            "Name it with --mmproj, or pass --vision."
        )
    return replace(config, mmproj=found)


def require_encoder(engine: Engine, receipt: Receipt, path: Path, progress: Progress) -> None:
    if (wanted := receipt.encoder) and not (engine.encoder_file and _is(wanted, engine.encoder_file.paths, progress)):
        raise ModelError(f"{path} was made with another vision encoder. Give --mmproj a copy of {_named(wanted)}.")


def replay_config(receipt: Receipt, config: Config) -> Config:
    """`config` with the receipt's RECORDED_SETTINGS, and with room for its tokens."""
    longest = max(exchange.rows + 1 if exchange.answer else exchange.rows for exchange in receipt.exchanges)
    context = max(config.max_context or 0, longest)
    pool = max(config.kv_pool, context) if config.kv_pool else None
    recorded = {name: getattr(receipt, name) for name in RECORDED_SETTINGS}
    if receipt.images:  # they are resized already, and the memory plan must have room for them
        recorded |= {"image_min_tokens": None, "image_max_tokens": receipt.image_max_tokens}
    return replace(config, **recorded, spec_accept="match", max_context=context, kv_pool=pool)


def replay(engine: Engine, receipt: Receipt, progress: Progress) -> tuple[int, str] | None:
    """The index of the first exchange that differs, and a description of how. None if every bit agrees."""
    advance = tally(progress, "Replaying", sum(exchange.rows for exchange in receipt.exchanges))
    for index, full in enumerate(receipt.full_exchanges()):
        request, drawn = _request(engine, receipt, full), receipt.spec_accept == "match"
        if difference := _first_difference(engine, full, request, advance, drawn=drawn):
            return index, difference
    return None


def _named(model: Model) -> str:
    return f"{model.source[:200]!r} ({model.bytes:,} bytes, hash {model.hash[:12]})"


def _is(wanted: Model, shards: Sequence[Path], progress: Progress) -> bool:
    return model_bytes(shards) == wanted.bytes and model_hash(shards, progress) == wanted.hash


def _search(wanted: Model, folders: Sequence[Path], progress: Progress) -> Path | None:
    """Among the files that have been hashed before, and then at the recorded path from each of the folders."""
    for candidate in (*last_seen(wanted.hash), *(folder / wanted.source for folder in folders)):
        with suppress(ModelError, ValueError):  # a path may hold NUL
            if _is(wanted, shards := ModelFile.open(candidate).paths, progress):
                return shards[0]
    return None


def _request(engine: Engine, receipt: Receipt, full: FullExchange) -> Request:
    """Under `reject` the tokens depend on the drafter too, so they are read as given and not drawn again."""
    answer, (prompt, images) = full.exchange.answer, _with_placeholders(engine, receipt, full)
    return Request(
        prompt=prompt,
        images=images,
        answered=answer[:-1] if receipt.spec_accept == "reject" else (),
        max_new=len(answer),
        sampling=full.exchange.sampling.sampling(),
        ignore_eos=True,
        logits=True,
        cache_prompt=False,
    )


def _with_placeholders(engine: Engine, receipt: Receipt, full: FullExchange) -> tuple[list[int], list[Image]]:
    """The prompt as it was sent, with one token in place of each image's, and the images."""
    prompt: list[int] = []
    images, done = [], 0
    for placed in full.exchange.images or ():
        assert receipt.images and engine.image_processor
        recorded = receipt.images[placed.image]
        prompt += [*full.prompt[done : placed.at], engine.image_processor.placeholder]
        done = placed.at + recorded.tokens
        images.append(restore_image(recorded, full.prompt[placed.at : done], engine.image_processor))
    return prompt + full.prompt[done:], images


def _first_difference(
    engine: Engine, full: FullExchange, request: Request, advance: Callable[[int], None], *, drawn: bool
) -> str:
    """Empty if there is none. Choices are compared only if they are `drawn` as they were."""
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
        if drawn and (choice := update.choice) and choice.token != tokens[len(hashes)]:
            return f"the logits agree up to {token_at(len(hashes))}, but here the sampler chose {named(choice.token)}"
        advance(len(rows))
    if digest(hashes[full.exchange.shared :]) != full.exchange.digest:
        return "every token's mark agrees, but the digest does not. The receipt may have been edited"
    return ""
