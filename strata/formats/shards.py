"""The names of a split GGUF model: model-00001-of-00003.gguf and its siblings."""

import re

_SHARD = re.compile(r"(?P<stem>.*)-(?P<number>[0-9]{5})-of-(?P<count>[0-9]{5})(?P<suffix>\.gguf)", re.IGNORECASE)


def shard_names(name: str) -> list[str]:
    """Every shard of the model that `name` belongs to, in order. For an unsplit file, just `name`."""
    match = _SHARD.fullmatch(name)
    if not match or not 1 <= int(match["number"]) <= int(match["count"]):
        return [name]
    stem, count, suffix = match.group("stem", "count", "suffix")
    return [f"{stem}-{number:05}-of-{count}{suffix}" for number in range(1, int(count) + 1)]


def model_stem(name: str) -> str:
    """A GGUF file's name without its shard number and extension."""
    match = _SHARD.fullmatch(name)
    return match["stem"] if match else name[: -len(".gguf")]
