"""`strata score`: a text's perplexity, and its logits."""

import decimal
import json
import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, BinaryIO

import typer

from strata.cli import terminal
from strata.cli.flags import EngineFlags, FlagError, ModelFlag, refuse_together
from strata.cli.inputs import name_of, only, text_of, token_ids_of
from strata.cli.progress import showing_progress
from strata.errors import ConfigError, RequestError, write_errors
from strata.formats.atomic import rewriting
from strata.formats.locate import DEFAULT_MODEL, locate

if TYPE_CHECKING:
    from strata import Engine


def score(
    *,
    text_files: Annotated[
        list[Path] | None, typer.Option("--text-file", metavar="FILE", help="Score this text, with no template.")
    ] = None,
    tokens_files: Annotated[
        list[Path] | None, typer.Option("--tokens-file", metavar="FILE", help="Score these token ids.")
    ] = None,
    logits: Annotated[
        Path | None, typer.Option(metavar="OUT.npy", help="Save the logits as f32: row i follows token i.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object, with every digit.")] = False,
    model: ModelFlag = DEFAULT_MODEL,
    config: EngineFlags,
) -> None:
    """Print a text's perplexity, read in one context."""
    text_file, tokens_file = only("--text-file", text_files), only("--tokens-file", tokens_files)
    refuse_together({"--text-file": text_file, "--tokens-file": tokens_file})
    if not (source := text_file or tokens_file):
        raise FlagError("There is nothing to score. Give --text-file or --tokens-file, where - is standard input.")
    given = text_of(source) if text_file else token_ids_of(source)

    from strata import Engine
    from strata.engine.preflight import preflight
    from strata.formats.gguf import ModelFile
    from strata.models import read_network
    from strata.models.yarn import with_rope_scale
    from strata.text.tokenizer import Tokenizer

    with _saving(logits) if logits else nullcontext() as out, showing_progress() as progress:
        least = replace(config, max_context=config.max_context or 2)  # the input's length is not known yet
        file = ModelFile.open(locate(model, progress, partial(preflight, config=least, progress=progress)))
        longest = read_network(with_rope_scale(file, config)).trained_context
        ids = Tokenizer(file.metadata).encode(given, add_bos=True) if isinstance(given, str) else given
        if not 2 <= len(ids) <= longest:
            raise RequestError(
                f"{name_of(source)} has {len(ids)} {'token' if len(ids) == 1 else 'tokens'}, "
                f"and this model can score 2 to {longest}. Give a {'longer' if len(ids) < 2 else 'shorter'} one."
            )
        config = replace(config, max_context=config.max_context or len(ids))
        with Engine(file.paths[0], config, progress=progress) as engine:
            logprobs = _logprobs(engine, ids, out)

    nll = -math.fsum(logprobs) / len(logprobs)
    perplexity = float(decimal.Context(traps=[]).exp(decimal.Decimal(nll)))  # math.exp's last bit depends on libm
    if as_json:
        record = {
            "perplexity": perplexity if math.isfinite(perplexity) else None,
            "nll": nll,
            "tokens": len(ids),
            "system_fingerprint": engine.fingerprint,
        }
        terminal.write(json.dumps(record) + "\n")
    else:
        terminal.write(f"perplexity {perplexity:.4f} over {len(ids)} tokens ({nll:.4f} nats a token)\n")


def _logprobs(engine: "Engine", ids: list[int], out: BinaryIO | None) -> list[float]:
    """The log-probability of each token but the first. Logits go to `out`, as a .npy file, a step at a time."""
    from numpy.lib.format import write_array_header_1_0

    from strata import Request
    from strata.cpu.sampling import log_softmax

    if out:
        write_array_header_1_0(out, {"descr": "<f4", "fortran_order": False, "shape": (len(ids), engine.vocabulary)})
    logprobs: list[float] = []
    with showing_progress("{:,}".format) as progress:
        for update in engine.stream(Request(prompt=ids, max_new=0, logits=True, cache_prompt=False)):
            assert update.logits is not None
            if out:
                out.write(update.logits.astype("<f4", order="C", copy=False).data)
            following = ids[len(logprobs) + 1 :]
            logprobs += [float(log_softmax(row)[token]) for row, token in zip(update.logits, following, strict=False)]
            progress("Scoring", len(logprobs) + 1, len(ids))
    return logprobs


@contextmanager
def _saving(path: Path) -> Iterator[BinaryIO]:
    """A file that becomes `path` once it is whole."""
    with write_errors(path):
        if path.exists() and not (path.is_file() and path.suffix == ".npy"):
            raise ConfigError(f"{path} exists and is not a .npy file. Give --logits another name.")
        with rewriting(path) as scratch, scratch.open("wb") as file:
            yield file
