"""Text, templates and token ids from files and pipes, however an editor or a shell saved them."""

import json
import re
import reprlib
from pathlib import Path
from typing import BinaryIO

from strata.errors import RequestError

MOST_BYTES = 64 << 20

_VALUE = re.compile(r"[^\s,;\[\]()]+")
_TOKEN_ID = re.compile(r"0|[1-9][0-9]{0,9}")  # no leading zero, so that "1,024" is not read as two ids


def read_text(path: Path) -> str:
    """The text of a file, as `read_stream` reads it."""
    try:
        with path.open("rb") as file:
            return read_stream(file, str(path))
    except OSError as error:
        raise RequestError(f"Cannot read {path}: {error.strerror}. Give the path of a readable text file.") from None


def read_template(path: Path) -> str:
    """A chat template: the file's text, or its `chat_template` if it is a checkpoint's JSON file."""
    text = read_text(path)
    try:
        config = json.loads(text)
    except (ValueError, RecursionError) as error:
        if path.suffix.lower() == ".json":  # it would pass for Jinja, and put its keys into every prompt
            raise RequestError(f"{path} is not valid JSON ({error}). Mend it, or give a .jinja file.") from None
        config = {"chat_template": text}
    template = config.get("chat_template") if isinstance(config, dict) else None
    if not (isinstance(template, str) and template.strip()):
        raise RequestError(f"{path} does not hold one chat template. Give a file with a template in Jinja.")
    return template.rstrip() if template.rstrip().endswith("%}") else template  # blank lines would end every prompt


def read_stream(stream: BinaryIO, source: str) -> str:
    """UTF-8, UTF-16 or UTF-32 as text, with no BOM and with "\\n" for each line end. Errors name `source`."""
    data = stream.read(MOST_BYTES + 1)
    if len(data) > MOST_BYTES:
        raise RequestError(f"{source} holds more than {MOST_BYTES >> 20} MiB. Give a shorter text.")
    try:
        text = _with_newlines(data.decode(json.detect_encoding(data)))
    except UnicodeDecodeError as error:
        line = _with_newlines(error.object[: error.start].decode(error.encoding)).count("\n") + 1
        raise RequestError(
            f"{source}, line {line}: byte 0x{error.object[error.start]:02X} is not valid {error.encoding.upper()}. "
            "Save the text as UTF-8."
        ) from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise RequestError(f"{source}, line {line}: byte 0x00 is not text. Save the text as UTF-8.")
    return text


def parse_token_ids(text: str, source: str) -> list[int]:
    """The whole numbers in a text, between any whitespace, commas, semicolons and brackets."""
    ids = []
    for number, line in enumerate(text.split("\n"), start=1):
        for value in _VALUE.findall(line):
            if not _TOKEN_ID.fullmatch(value):
                raise RequestError(
                    f"{source}, line {number}: {reprlib.repr(value)} is not a token id. "
                    "Write whole numbers such as 0, 17 or 1024, with spaces or commas between them."
                )
            ids.append(int(value))
    if not ids:
        raise RequestError(f"{source} has no token ids. Write whole numbers, with spaces or commas between them.")
    return ids


def _with_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")
