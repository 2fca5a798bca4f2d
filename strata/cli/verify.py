"""`strata verify`: print the table of disturbances, or replay a receipt."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from strata.cli import terminal
from strata.cli.flags import EngineFlags, FlagError, ModelFlag, refuse_together
from strata.cli.progress import showing_progress
from strata.config import Config
from strata.formats.locate import DEFAULT_MODEL

if TYPE_CHECKING:
    from strata.verify.probes import Diff
    from strata.verify.table import Row

DIFFERENT = 3  # the exit code, which no error has


def verify(
    context: typer.Context,
    receipt: Annotated[
        Path | None, typer.Argument(metavar="RECEIPT", help="Replay this file of `strata run --receipt`.")
    ] = None,
    *,
    length: Annotated[
        list[int] | None,
        typer.Option(metavar="N", min=1, help="A prompt's tokens. Repeatable. Unset: a few that suit the device."),
    ] = None,
    max_new: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="An answer's tokens. Unset: as suits the device.")
    ] = None,
    model: ModelFlag = DEFAULT_MODEL,
    config: EngineFlags,
) -> None:
    """Check that nothing changes a model's logits, or replay a receipt.

    The exit code is 3 if any bit differs.
    """
    refuse_together({"RECEIPT": receipt, "--length" if length else "--max-new": length or max_new})
    given = {name for name in context.params if getattr(context.get_parameter_source(name), "name", "") != "DEFAULT"}
    if not (_replay(receipt, model, config, given) if receipt else _tabulate(model, config, length or [], max_new)):
        raise typer.Exit(DIFFERENT)


def _tabulate(model: str, config: Config, lengths: list[int], max_new: int | None) -> bool:
    from strata.verify.table import Table

    rows = []
    with showing_progress() as loading, showing_progress("{:,}".format) as progress:
        table = Table(model, config, lengths=lengths, max_new=max_new, loading=loading, progress=progress)
        imaged = f"one of {table.image_length} with an image, " if table.image_length else ""
        terminal.write(
            f"{table.fingerprint} on {table.device}: prompts of {', '.join(map(str, table.lengths))} tokens, {imaged}"
            f"answers of {table.max_new}\n\n{_columns('Largest difference', 'logits', 'logprobs', '')}"
        )
        for row in table.rows():
            rows.append(row)
            terminal.write(_line(row))
    run, failed = sum(row.run for row in rows), sum(bool(row.differing) for row in rows)
    verdict = f"FAILED: bits differ in {failed} of {run} rows" if failed else f"No bit differs in {run} rows"
    if run < len(rows):
        verdict += f"; {len(rows) - run} not run"
    terminal.write(f"\n{verdict}.\n")
    return not failed


def _line(row: "Row") -> str:
    if not row.run:
        return _columns(row.name, "-", "-", f"not run: {row.note}")
    compared = row.logits.compared + row.logprobs.compared
    notes = [f"{row.differing:,} of {compared:,} values DIFFER" if row.differing else "", row.note]
    return _columns(row.name, _largest(row.logits), _largest(row.logprobs), "; ".join(filter(None, notes)))


def _largest(diff: "Diff") -> str:
    return f"{diff.largest:.3g}" if diff.compared else "-"


def _columns(name: str, logits: str, logprobs: str, note: str) -> str:
    return f"{name:20}{logits:>9}{logprobs:>10}   {terminal.one_line(note)}".rstrip() + "\n"


def _replay(path: Path, model: str, config: Config, given: set[str]) -> bool:
    from strata import Engine
    from strata.verify.receipt import Receipt
    from strata.verify.replay import (
        RECORDED_SETTINGS,
        find_model,
        replay,
        replay_config,
        require_encoder,
        require_numerics,
        with_encoder,
    )

    receipt = Receipt.read(path)
    require_numerics(receipt, path)
    for name in RECORDED_SETTINGS:
        asked, recorded = getattr(config, name), getattr(receipt, name)
        if name in given and asked != recorded:
            made = f"with {recorded}" if recorded else "without it"
            raise FlagError(f"--{name.replace('_', '-')} is {asked}, but {path} was made {made}. Leave it out.")
    with showing_progress() as loading, showing_progress("{:,}".format) as progress:
        config = replay_config(receipt, config)
        found = find_model(receipt, path, model if "model" in given else None, config, loading)
        with Engine(found, with_encoder(receipt, path, found, config, loading), progress=loading) as engine:
            require_encoder(engine, receipt, path, loading)
            mismatch = replay(engine, receipt, progress)

    if mismatch:
        index, difference = mismatch
        place = f" in exchange {index + 1} of {len(receipt.exchanges)}" if len(receipt.exchanges) > 1 else ""
        verdict = f"FAILED{place}: {difference}."
    else:
        rows = sum(exchange.rows for exchange in receipt.exchanges)
        chosen = sum(len(exchange.answer) for exchange in receipt.exchanges)
        drawn = f"Tokens drawn again, all the same: {chosen:,}."
        if receipt.spec_accept == "reject":
            drawn = "Tokens were taken as given, since --spec-accept reject chose them."
        verdict = f"No bit differs in {rows:,} {'row' if rows == 1 else 'rows'} of logits. {drawn}"
    terminal.write(f"Made on {terminal.one_line(receipt.device[:80])}, replayed on {engine.device}.\n{verdict}\n")
    return not mismatch
