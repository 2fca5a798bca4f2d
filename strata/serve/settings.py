"""The server's settings, and its limits. No limit is near what real clients send."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from strata.errors import ConfigError

MAX_BODY_BYTES = 32 << 20
MAX_BODY_VALUES = 2**19  # strings, lists and objects, each of which takes microseconds to check
MAX_HELD_BYTES = 512 << 20  # of the bodies of all open requests
SMALL_BODY_BYTES = 64 << 10  # one that is no larger is taken even then
MAX_CONNECTIONS = 8192
MAX_N = 128
MAX_ANSWERS = 512  # prompts times n
MAX_STOPS = 64
MAX_STOP_CHARACTERS = 1024
MAX_TOOLS = 2048
MAX_ALLOWED = 4096  # each is reported beside every token
BODY_SECONDS = 60.0
KEEP_ALIVE_SECONDS = 10.0
DRAIN_SECONDS = 60.0


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    """Each field is `strata serve`'s flag of the same name.

    port       0 takes any free one
    alias      the model's name in replies. None: its file's
    max_queue  answers that may wait, beyond those that run
    max_new    the cap for requests that name none
    sampling   fields of `Sampling` that replace the model's own where a request is silent
    """

    host: str = "127.0.0.1"
    port: int = 8080
    api_keys: Sequence[str] = ()
    allowed_hosts: Sequence[str] = ()
    cors_origins: Sequence[str] = ()
    alias: str | None = None
    max_queue: int = 1024
    max_new: int | None = None
    sampling: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for flag, count, least, most in (
            ("--port", self.port, 0, 65535),
            ("--max-queue", self.max_queue, 0, 2**20),
            ("--max-new", self.max_new, 1, 2**31),
        ):
            if count is not None and not least <= count <= most:
                raise ConfigError(f"{flag} is {count}; choose a whole number from {least} to {most}.")
        if not self.host:
            raise ConfigError("--host is empty. Give an address, such as 127.0.0.1, or 0.0.0.0 for every network.")
        if not all(key and key.isascii() and key.isprintable() for key in self.api_keys):
            raise ConfigError("An API key is empty or not printable ASCII. Write keys such as a1,b2.")
        for origin in self.cors_origins:
            if origin != "*" and ("://" not in origin or origin.count("/") > 2):
                raise ConfigError(f"--cors-origin is {origin!r}; write an origin such as https://example.com, or *.")
