"""Prompts and token ids from files and pipes, however an editor or a shell saved them."""

import codecs
import re
import reprlib
from pathlib import Path

from strata.errors import RequestError

_VALUE = re.compile(r"[^\s,;\[\]()]+")
_TOKEN_ID = re.compile(r"0|[1-9][0-9]{0,9}")  # no leading zero, so that "1,024" is not read as two ids


def read_text(path: Path) -> str:
    """The text of a file, as `decode_text` reads it."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise RequestError(f"Cannot read {path}: {error.strerror}. Give the path of a readable text file.") from None
    return decode_text(data, str(path))


def decode_text(data: bytes, source: str) -> str:
    """UTF-8 or UTF-16 as text, with no BOM and with "\\n" for each line end. Errors call the data `source`."""
    encoding = _encoding(data)
    try:
        text = _tidy(data.decode(encoding))
    except UnicodeDecodeError as error:
        line = _tidy(data[: error.start].decode(encoding)).count("\n") + 1
        raise RequestError(
            f"{source}, line {line}: byte 0x{data[error.start]:02X} is not valid {encoding}. Save the text as UTF-8."
        ) from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise RequestError(f"{source}, line {line}: byte 0x00 is not text. Save the text as UTF-8.")
    if not text.strip():
        raise RequestError(f"{source} is empty. Put the prompt in it.")
    return text


def read_token_ids(path: Path) -> list[int]:
    """The whole numbers in a file, between any whitespace, commas, semicolons and brackets."""
    ids = []
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        for value in _VALUE.findall(line):
            if not _TOKEN_ID.fullmatch(value):
                raise RequestError(
                    f"{path}, line {number}: {reprlib.repr(value)} is not a token id. "
                    "Write whole numbers such as 0, 17 or 1024, with spaces or commas between them."
                )
            ids.append(int(value))
    if not ids:
        raise RequestError(f"{path} has no token ids. Write whole numbers, with spaces or commas between them.")
    return ids


def _encoding(data: bytes) -> str:
    """UTF-16 shows itself by a BOM, or by a zero high byte in most characters. UTF-8 text has no zero bytes."""
    if data.startswith(codecs.BOM_UTF16_LE):
        return "UTF-16LE"
    if data.startswith(codecs.BOM_UTF16_BE):
        return "UTF-16BE"
    for encoding, high_bytes in (("UTF-16LE", data[1::2]), ("UTF-16BE", data[::2])):
        if 2 * high_bytes.count(0) > len(high_bytes):
            return encoding
    return "UTF-8"


def _tidy(text: str) -> str:
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
