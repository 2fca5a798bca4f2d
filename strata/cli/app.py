"""The commands under one name, and the one place where a failure becomes a line and an exit code."""

import logging
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated

import typer

from strata.cli import pasted, terminal
from strata.cli.bench import bench
from strata.cli.config_file import CONFIG_FLAG, ConfigurableCommand
from strata.cli.convert import convert
from strata.cli.flags import with_flag_groups
from strata.cli.help import Command, Group
from strata.cli.info import info
from strata.cli.models import list_models, pull, rm
from strata.cli.run import run
from strata.cli.score import score
from strata.cli.serve import serve
from strata.cli.verify import verify
from strata.errors import StrataError
from strata.version import installed_version

COMMANDS = (run, serve, score, bench, verify, info, pull)  # each takes --config

_EXTRA_ARGUMENT_HINTS = {
    "strata run": "A prompt goes in quotes, and a model after -m.",
    **dict.fromkeys(("strata serve", "strata score", "strata bench"), "A model goes after -m."),
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command line, by default the process's own, and return its exit code."""
    arguments = sys.argv[1:] if arguments is None else arguments
    terminal.tolerate_any_locale()
    try:
        with _brief_warnings():
            return int(make_app()(_translated(arguments) or ["--help"], prog_name="strata", standalone_mode=False) or 0)
    except typer.TyperException as error:
        context = getattr(error, "ctx", None)
        command = context.command_path if context else "strata"
        problem = error.format_message()
        if not problem.endswith((".", "?")):
            problem += "."
        if "unexpected extra argument" in problem and command in _EXTRA_ARGUMENT_HINTS:
            problem += f" {_EXTRA_ARGUMENT_HINTS[command]}"
        return _fail(f"{problem} See `{command} --help`.", code=2)
    except StrataError as error:
        return _fail(str(error))
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        return _fail(f"{place}{error.strerror or error}. Check the paths, their permissions and the free space.")
    except MemoryError:
        return _fail("Out of memory. Close other programs, or lower --ram, --kv-pool, --max-context or --prefill.")
    except (KeyboardInterrupt, typer.Abort):
        return 130


def _translated(arguments: Sequence[str]) -> list[str]:
    """Translate a pasted command line for `serve`. The C++ Strata has a `--serve` flag in place of that command."""
    if arguments and arguments[0].startswith("-") and "--serve" in arguments:
        arguments = ["serve", *(argument for argument in arguments if argument != "--serve")]
    if not arguments or arguments[0] != "serve":
        return list(arguments)
    translated, dropped = pasted.translate(arguments[1:], os.environ)
    if dropped:
        terminal.note(f"Not needed here, and ignored: {', '.join(dropped)}.")
    return ["serve", *translated]


@contextmanager
def _brief_warnings() -> Iterator[None]:
    """Show each Python warning as one line, and hide logged ones: the Hub's client logs two lines for every retry."""
    disabled = logging.root.manager.disable
    logging.disable(max(disabled, logging.WARNING))
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: terminal.note(f"warning: {message}")
            yield
    finally:
        logging.disable(disabled)


def make_app() -> typer.Typer:
    app = typer.Typer(
        cls=Group,
        add_completion=False,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_strata)
    for command in COMMANDS:
        app.command(cls=ConfigurableCommand)(with_flag_groups(command, CONFIG_FLAG))
    app.command("list", cls=Command)(list_models)
    app.command(cls=Command)(rm)
    app.command(cls=Command)(convert)
    return app


def _print_version(wanted: bool) -> None:
    if wanted:
        terminal.write(f"strata {installed_version() or '(not installed; running from its source tree)'}\n")
        raise typer.Exit


def _strata(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """An LLM engine for quantized mixture-of-experts models, with the same logits on every device."""


def _fail(message: str, code: int = 1) -> int:
    terminal.abandon_broken_output()
    terminal.note(f"error: {message}")
    return code
