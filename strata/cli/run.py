"""`strata run`: from flags to a request."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from strata.cli.flags import EngineFlags, FlagError, ModelFlag, SamplerFlags, refuse_together
from strata.cli.inputs import only, read_prompt, read_prompt_ids
from strata.cli.progress import showing_progress
from strata.errors import ModelError
from strata.formats.locate import DEFAULT_MODEL, locate

if TYPE_CHECKING:
    from strata.formats.gguf import ModelFile


def run(
    prompt: Annotated[
        str | None,
        typer.Argument(metavar="PROMPT", help="Piped text goes before it. With neither, a chat starts."),
    ] = None,
    *,
    prompt_files: Annotated[
        list[Path] | None, typer.Option("--prompt-file", metavar="FILE", help="Read the prompt from a file.")
    ] = None,
    tokens_files: Annotated[
        list[Path] | None, typer.Option("--tokens-file", metavar="FILE", help="Continue these raw token ids.")
    ] = None,
    systems: Annotated[list[str] | None, typer.Option("--system", metavar="TEXT", help="A system message.")] = None,
    image_paths: Annotated[
        list[Path] | None, typer.Option("--image", metavar="FILE", help="Show the model this image. Repeatable.")
    ] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the prompt as it is, with no chat template.")] = False,
    max_new: Annotated[
        int | None, typer.Option(metavar="N", help="The most tokens to write. Unset: no limit but the context.")
    ] = None,
    stop: Annotated[list[str] | None, typer.Option(metavar="TEXT", help="End before this text. Repeatable.")] = None,
    ignore_eos: Annotated[bool, typer.Option("--ignore-eos", help="Go on past the end of the turn.")] = False,
    logprobs: Annotated[
        int | None, typer.Option(metavar="N", help="List each token's log-probability and the N likeliest tokens.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object when the answer is whole.")] = False,
    receipt: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Save a receipt that `strata verify` can replay anywhere.")
    ] = None,
    history: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Keep what is typed in a chat here, for later chats.")
    ] = None,
    sampling: SamplerFlags,
    model: ModelFlag = DEFAULT_MODEL,
    config: EngineFlags,
) -> None:
    """Answer a prompt, or chat.

    The answer streams to stdout, and a line of speeds follows on stderr.
    """
    prompt_file, tokens_file = only("--prompt-file", prompt_files), only("--tokens-file", tokens_files)
    system = only("--system", systems)
    refuse_together({"PROMPT": prompt, "--prompt-file": prompt_file, "--tokens-file": tokens_file})
    refuse_together({"--system": system, "--tokens-file" if tokens_file else "--raw": tokens_file or raw})
    names_model = prompt and prompt.endswith(".gguf") and os.path.isfile(prompt)  # noqa: PTH113 (is_file can raise)
    if names_model and not raw and model == DEFAULT_MODEL:
        raise FlagError(f"The prompt {prompt!r} is a model's file. A model goes after -m.")

    from strata import Engine, Request, Sampling
    from strata.cli.answer import Answerer
    from strata.cli.chat.conversation import Conversation
    from strata.cli.images import ImageReader
    from strata.engine.preflight import preflight
    from strata.verify.receipt import require_writable
    from strata.verify.recorder import Recorder
    from strata.vision.decode import read_image_file

    request = Request(
        prompt="",
        max_new=max_new,
        sampling=Sampling(**sampling),  # to check them before any download
        stop=stop or (),
        ignore_eos=ignore_eos,
        logprobs=logprobs or 0,
    )
    given = read_prompt_ids(tokens_file) if tokens_file else read_prompt(prompt, prompt_file, raw=raw)
    if given is None and (raw or as_json):
        raise FlagError(f"{'--raw' if raw else '--json'} is not for a chat. Give a prompt, a file or a pipe.")
    image_files = [read_image_file(path) for path in image_paths or ()]
    if image_files:
        config = replace(config, vision=True)
    opening = Conversation(system=system)
    if receipt:
        require_writable(receipt)

    def check(header_only: "ModelFile") -> None:
        """Before a download, the chat template is tried too, if it will be needed."""
        checked = preflight(header_only, config, progress)
        checked.retrieval.require_output_head()
        if not (raw or tokens_file):
            checked.template.encode(opening.messages(str(given or "Hello")))

    with (
        _requiring_encoder() if image_files else nullcontext(),
        showing_progress() as progress,
        Engine(locate(model, progress, check), config, progress=progress) as engine,
    ):
        engine.retrieval.require_output_head()
        request = replace(request, sampling=replace(engine.sampling, **sampling))
        recorder = Recorder(engine, model, receipt, progress) if receipt else None
        answerer = Answerer(
            engine,
            request,
            as_json=as_json,
            list_tokens=logprobs is not None,
            raw=raw or bool(tokens_file),
            recorder=recorder,
        )
        if given is None:
            from strata.cli.chat.session import Chat

            Chat(answerer, opening, image_files, history).run()
            return
        images = ImageReader(engine).read(image_files)
        if isinstance(given, list):
            answerer.answer(given, images)
        elif raw:
            answerer.answer(engine.tokenizer.encode(given, add_bos=True), images)
        else:
            answerer.answer(engine.template.encode(opening.messages(given, image_files)), images)


@contextmanager
def _requiring_encoder() -> Iterator[None]:
    """`--vision` goes on without an encoder, but `--image` cannot."""
    from strata.engine.preflight import NoEncoderWarning

    try:
        with warnings.catch_warnings(action="error", category=NoEncoderWarning):
            yield
    except NoEncoderWarning as warning:
        raise ModelError(f"--image cannot be used. {warning.args[0]}") from None
