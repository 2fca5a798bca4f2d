"""`strata convert`: a safetensors checkpoint to a GGUF file."""

from pathlib import Path
from typing import Annotated

import typer

from strata.cli import terminal
from strata.cli.progress import showing_progress
from strata.formats.locate import locate_checkpoint


def convert(
    checkpoint: Annotated[str, typer.Argument(metavar="CHECKPOINT", help="A checkpoint's folder, or owner/repo.")],
    out: Annotated[
        str, typer.Argument(metavar="OUT", help="The file to write, or a folder to write NAME-Q8_0.gguf in.")
    ] = ".",
) -> None:
    """Convert a safetensors checkpoint to a Q8_0 GGUF file, and print its path."""
    from strata.convert.checkpoint import convert as write_gguf
    from strata.convert.writer import check_output

    source = Path(checkpoint).absolute()
    path = Path(out)
    if out.endswith("/") or path.is_dir():
        path /= f"{(source.parent if source.is_file() else source).resolve().name}-Q8_0.gguf"
    check_output(path)  # before any download
    with showing_progress() as progress:
        write_gguf(locate_checkpoint(checkpoint, progress, out=path), path, progress)
    terminal.write(f"{path}\n")
