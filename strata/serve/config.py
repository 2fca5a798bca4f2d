"""The server's settings, and its limits. No limit is near what real clients send."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from strata.config import MAX_REPLICAS
from strata.errors import ConfigError
from strata.settings import check_settings, setting

MAX_BODY_BYTES = 32 << 20
MAX_BODY_VALUES = 2**19  # strings, lists and objects, each of which takes microseconds to check
MAX_HELD_BYTES = 512 << 20  # of the bodies of all open requests
MAX_HELD_IMAGE_BYTES = 1 << 30  # of the decoded images of all open requests
IMAGE_CACHE_BYTES = 128 << 20  # of decoded images that may be sent again
SMALL_BODY_BYTES = 64 << 10  # a body up to this size is accepted even when MAX_HELD_BYTES is reached
MAX_CONNECTIONS = 8192
MAX_N = 128
MAX_ANSWERS = 512  # prompts times n
MAX_INPUTS = 2048  # to embed or to rerank, in one request
MAX_INPUT_TOKENS = 2**20  # of all those inputs, unless the context is longer
QUEUED_INPUTS = 256  # of one request, at a time
MAX_STOPS = 64
MAX_STOP_CHARACTERS = 1024
MAX_TOOLS = 2048
MAX_ALLOWED = 4096  # each is reported beside every token
BODY_SECONDS = 60.0
KEEP_ALIVE_SECONDS = 10.0
DRAIN_SECONDS = 60.0


@dataclass(frozen=True, slots=True, kw_only=True)
class ServerConfig:
    """The fields without a flag of their own are read from flags by `strata serve`.

    sampling            the fields of `Sampling` that replace the model's own where a request leaves them out
    chat_template       replaces the model's own
    template_variables  apply where a request does not set them
    """

    host: str = setting("127.0.0.1", "ADDRESS", "Listen here; 0.0.0.0 is every network.")
    port: int = setting(8080, "N", "0 takes any free one.", (0, 65535))
    allowed_hosts: Sequence[str] = setting(
        (), "NAME", "Without a key, answer to this name too. Repeatable.", flags=["--allowed-host"]
    )
    cors_origins: Sequence[str] = setting(
        (), "ORIGIN", "Let this site's pages call the server. Repeatable.", flags=["--cors-origin"]
    )
    alias: str | None = setting(None, "NAME", "The model's name in replies. Unset: its file's.")
    max_queue: int = setting(1024, "N", "Answers that may wait, beyond those that run.", (0, 2**20))
    max_new: int | None = setting(None, "N", "The most tokens in an answer, if its request sets no limit.", (1, 2**31))
    reasoning_budget: int = setting(
        -1, "N", "The most tokens of reasoning, if a request sets no limit; 0 is off, and -1 no limit.", (-1, 2**31)
    )
    sleep_idle: float | None = setting(
        None, "SECONDS", "Give the VRAM back after so long without a request. Unset: never.", (0, 2**22)
    )
    replicas: int | None = setting(
        None, "N", "Run so many copies of the model on Ray, here or at --ray-address.", (1, MAX_REPLICAS)
    )
    api_keys: Sequence[str] = ()
    sampling: Mapping[str, Any] = field(default_factory=dict)
    chat_template: str | None = None
    template_variables: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        check_settings(self, ConfigError, by_flag=True)
        object.__setattr__(self, "cors_origins", [origin.removesuffix("/") for origin in self.cors_origins])
        if not self.host:
            raise ConfigError("--host is empty. Give an address, such as 127.0.0.1, or 0.0.0.0 for every network.")
        if not all(key and key.isascii() and key.isprintable() for key in self.api_keys):
            raise ConfigError("An API key is empty or not printable ASCII. Write keys such as a1,b2.")
        object.__setattr__(self, "allowed_hosts", [*map(_allowed_host, self.allowed_hosts)])
        for origin in self.cors_origins:
            if origin != "*" and ("://" not in origin or origin.count("/") > 2):
                raise ConfigError(f"--cors-origin is {origin!r}; write an origin such as https://example.com, or *.")


def host_name(authority: str) -> str:
    """The name or address in a `Host` header, without its port. Empty if the header is malformed."""
    match = re.fullmatch(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+))(?::\d+)?", authority)
    return match[1] or match[2] if match else ""


def _allowed_host(typed: str) -> str:
    """It may have the scheme and the port that it has in an address bar, or be an IPv6 address without brackets."""
    authority = re.sub("^https?://", "", typed.lower()).removesuffix("/")
    if not (name := host_name(authority) or host_name(f"[{authority}]")):
        raise ConfigError(
            f"--allowed-host is {typed!r}; write one name, such as box.lan, and repeat the flag for more."
        )
    return name
