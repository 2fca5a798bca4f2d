"""The text or token ids that a command is given, from its arguments, its files and standard input."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

from strata.cli import stdin
from strata.cli.flags import FlagError
from strata.errors import RequestError
from strata.text.files import parse_token_ids, read_text

T = TypeVar("T")

STDIN = Path("-")
_LEADING_BLANK_LINES = re.compile(r"\A\s*\n")


def only(flag: str, values: Sequence[T] | None) -> T | None:
    """The one value of a flag that carries input. Keeping the last of several, as other flags do, would lose text."""
    if values and len(values) > 1:
        raise FlagError(f"{flag} is given {len(values)} times. Put it all in one.")
    return values[0] if values else None


def trimmed(text: str) -> str:
    """`text` less the blank lines around it. The first line keeps its indentation."""
    return _LEADING_BLANK_LINES.sub("", text).rstrip()


def name_of(path: Path) -> str:
    return stdin.NAME if path == STDIN else str(path)


def text_of(path: Path) -> str:
    text = stdin.read() if stdin.is_named(path) else read_text(path)
    if not text.strip():
        raise RequestError(f"{name_of(path)} is empty. Put the prompt in it.")
    return text


def token_ids_of(path: Path) -> list[int]:
    return parse_token_ids(text_of(path), name_of(path))


def read_prompt(prompt: str | None, file: Path | None, *, raw: bool) -> str | None:
    """What is piped in, and then the prompt. None if the user is at a terminal and has given none."""
    if prompt is None and file is None and stdin.is_terminal():
        return None
    if file is None and prompt in (None, "-"):
        file = STDIN
    if file and stdin.is_named(file):
        piped, text = "", text_of(file)
    else:
        text = text_of(file) if file else prompt or ""
        piped = stdin.read_if_piped()

    whole = piped + text if raw else "\n\n".join(filter(None, map(trimmed, (piped, text))))
    if not whole:
        raise RequestError("The prompt is empty. Write one, or leave it out to chat at a terminal.")
    return whole


def read_prompt_ids(file: Path) -> list[int]:
    ids = token_ids_of(file)
    if not stdin.is_named(file) and stdin.read_if_piped().strip():
        raise FlagError("--tokens-file and text on standard input cannot be used together. Keep one of them.")
    return ids
