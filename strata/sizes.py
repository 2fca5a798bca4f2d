"""Sizes in bytes, as people write and read them."""

import re

from strata.errors import ConfigError

_SIZE = re.compile(r"(\d{1,15}(?:\.\d+)?)\s*(?:([KMGT])(I?B)?|B)", re.IGNORECASE | re.ASCII)


def parse_size(text: str, setting: str) -> int:
    """ "11GiB" and "11G" are powers of 1024, "11GB" of 1000. A number without a unit is refused."""
    if not (match := _SIZE.fullmatch(text.strip())):
        raise ConfigError(
            f"{setting} is {text!r}, which is not a size. Write a number and a unit, such as 512MiB or 4GiB."
        )
    number, prefix, suffix = match.groups()
    base = 1000 if (suffix or "").upper() == "B" else 1024
    return int(float(number) * base ** ("KMGT".index(prefix.upper()) + 1 if prefix else 0))


def format_size(size: int) -> str:
    power = min(max(abs(size).bit_length() - 1, 0) // 10, 4)
    return f"{size / 1024**power:.4g} {'KMGT'[power - 1]}iB" if power else f"{size} B"
