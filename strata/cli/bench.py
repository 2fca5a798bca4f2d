"""`strata bench`: from flags to cases, and from their speeds to a table."""

import itertools
import json
import secrets
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

from strata.cli import terminal
from strata.cli.flags import EngineFlags, FlagError, ModelFlag
from strata.cli.progress import showing_progress
from strata.config import DEFAULT_CONTEXT
from strata.errors import ConfigError
from strata.formats.locate import DEFAULT_MODEL
from strata.numerics import PAGE_TOKENS

if TYPE_CHECKING:
    from strata import Engine
    from strata.cli.speed import Case


class _Row(NamedTuple):
    """`tokens` is a prompt's length, or the depth at which decoding starts."""

    kind: str
    tokens: int
    streams: int = 1

    def __str__(self) -> str:
        if self.kind == "prompt":
            return f"Prompt of {self.tokens:,}"
        return f"Decode at depth {self.tokens:,}" if self.streams == 1 else f"{self.streams} streams, in all"


_STREAMS = 4
_CPU_ROWS = (_Row("prompt", 64), _Row("decode", 1), _Row("decode", 1, _STREAMS))
_GPU_ROWS = (_Row("prompt", 512), _Row("prompt", 4096), _Row("decode", 1), _Row("decode", 4096), _CPU_ROWS[-1])
_CPU_ANSWER, _GPU_ANSWER = 8, 128


def bench(
    *,
    prompts: Annotated[str | None, typer.Option(metavar="N,...", help="Prefill prompts of these lengths.")] = None,
    depths: Annotated[str | None, typer.Option(metavar="N,...", help="Decode after this many tokens.")] = None,
    streams: Annotated[str | None, typer.Option(metavar="N,...", help="Decode this many answers at once.")] = None,
    max_new: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help=f"Tokens to decode. Unset: {_GPU_ANSWER}, or {_CPU_ANSWER} on a CPU."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object instead of the table.")] = False,
    model: ModelFlag = DEFAULT_MODEL,
    config: EngineFlags,
) -> None:
    """Measure a model's speed on random tokens.

    With none of --prompts, --depths and --streams, it measures a few of each that suit the device.
    """
    rows = [
        *(_Row("prompt", length) for length in _counts("--prompts", prompts, 2**24)),
        *(_Row("decode", depth) for depth in _counts("--depths", depths, 2**24)),
        *(_Row("decode", 1, count) for count in _counts("--streams", streams, 256)),
    ]
    config = replace(config, parallel=max((row.streams for row in rows), default=_STREAMS))

    from strata import Engine

    cases = [_case(row, max_new or _GPU_ANSWER) for row in rows]
    if config.max_context is None and cases:
        if (longest := max(case.length for case in cases)) > DEFAULT_CONTEXT:
            config = replace(config, max_context=longest)
        if config.kv_pool is None and config.parallel > 1:
            config = replace(config, kv_pool=max(DEFAULT_CONTEXT, *(case.pool_tokens for case in cases)))
    with showing_progress() as progress, Engine(model, config, progress=progress) as engine:
        all_gpu = all(stage.plan.on_gpu for stage in engine.stages)
        usual, answer = (_GPU_ROWS, _GPU_ANSWER) if all_gpu else (_CPU_ROWS, _CPU_ANSWER)
        answer = max_new or answer
        rows = rows or [row for row in usual if not _why_not(engine, row, answer)] or [*usual]
        for row in rows:
            if reason := _why_not(engine, row, answer):
                raise ConfigError(reason)
        engine.load()
        records = _measure(engine, [*dict.fromkeys(rows)], answer)

    if as_json:
        about = {"model": model, "device": engine.device, "system_fingerprint": engine.fingerprint}
        results = [row._asdict() | record for row, record in records.items()]
        terminal.write(json.dumps(about | {"max_new": answer, "results": results}) + "\n")
    else:
        terminal.write(f"{'On ' + engine.device:31} {'tokens/s':>10}{'expert hits':>13}\n")
        for row, record in records.items():
            hits = f"{record['hit_rate']:.1%}" if engine.plan.expert_count and record["hit_rate"] is not None else "-"
            terminal.write(f"{row!s:32}{record['tokens_per_second']:10,.1f}{hits:>13}\n")


def _counts(flag: str, text: str | None, most: int) -> list[int]:
    try:
        counts = [] if text is None else [int(word) for word in text.split(",")]
    except ValueError:
        counts = [0]
    if not all(1 <= count <= most for count in counts):
        raise FlagError(f"{flag} is {text!r}; give whole numbers from 1 to {most}, with commas between them.")
    return counts


def _case(row: _Row, answer: int) -> "Case":
    from strata.cli.speed import Case

    return Case(row.tokens, answer if row.kind == "decode" else 0, row.streams)


def _why_not(engine: "Engine", row: _Row, answer: int) -> str | None:
    """Why the engine would cut this row's answers short, or make its streams wait."""
    case, context, pool = _case(row, answer), engine.plan.max_context, engine.plan.capacity.pages * PAGE_TOKENS
    if case.length > context:
        return f"'{row}' needs a context of {case.length} tokens, not {context}. Measure less, or raise --max-context."
    if case.pool_tokens > pool:
        return f"'{row}' needs a KV pool of {case.pool_tokens} tokens, not {pool}. Measure less, or raise --kv-pool."
    if row.streams > (most := engine.plan.capacity.step_rows):
        return f"{row.streams} streams do not fit in a step of {most} tokens. Measure fewer, or raise --prefill."
    return None


def _measure(engine: "Engine", rows: list[_Row], answer: int) -> dict[_Row, dict[str, Any]]:
    """Where a prompt row is as long as a decode row's depth, one run measures both."""
    from strata.cli.speed import measure

    decoded = [row._replace(kind="decode") for row in rows]
    sources = {row: other if other in rows else row for row, other in zip(rows, decoded, strict=True)}
    runs, speeds = dict.fromkeys(sources.values()), {}
    seeds = itertools.count(secrets.randbits(32))  # new tokens, since the expert cache remembers the last run's
    with showing_progress(str) as progress:
        for done, row in enumerate(runs):
            progress(str(row), done, len(runs))
            prompt, decode = measure(engine, _case(row, answer), seeds)
            speeds[row] = {"prompt": prompt, "decode": decode}
    records = {row: asdict(speed) for row in rows if (speed := speeds[sources[row]][row.kind])}
    if all(stage.plan.on_gpu and stage.plan.capacity.expert_bytes >= stage.plan.all_experts for stage in engine.stages):
        return {row: record | {"hit_rate": 1} for row, record in records.items()}  # nothing can miss
    return records
