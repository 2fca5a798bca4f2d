"""`strata serve`: from flags to a server, and from signals to its end."""

import ctypes
import functools
import json
import os
import re
import reprlib
import resource
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from strata.cli import terminal
from strata.cli.flags import ModelFlag, SamplerFlags, flag_group
from strata.cli.progress import showing_progress
from strata.config import Config
from strata.errors import ConfigError, StrataError
from strata.formats.locate import DEFAULT_MODEL, locate
from strata.formats.progress import Progress
from strata.serve.config import ServerConfig
from strata.text.files import read_template, read_text

if TYPE_CHECKING:
    from strata import Engine
    from strata.formats.gguf import ModelFile
    from strata.serve.server import Server

_KEY_VARIABLES = ("STRATA_API_KEY", "LLAMA_API_KEY")
_KEY_FILE_VARIABLE = "LLAMA_ARG_API_KEY_FILE"
_COMMENT = re.compile(r"(^|\s)#.*")  # in a file of keys. A key itself may hold a #
_M_ARENA_MAX = -8  # from malloc.h
SWITCH_SECONDS = 0.0005  # the longest that the engine waits for the GIL; the default is ten times that

_server: Any = functools.partial(typer.Option, rich_help_panel="Server")


def serve(
    *,
    server_config: Annotated[ServerConfig, flag_group(ServerConfig, "Server")],
    api_key: Annotated[
        list[str] | None, _server(metavar="KEYS", help="Require one of these, such as a1,b2. Unset: $STRATA_API_KEY.")
    ] = None,
    api_key_file: Annotated[Path | None, _server(metavar="FILE", help="A file of keys, one on each line.")] = None,
    chat_template_file: Annotated[
        Path | None, _server(metavar="FILE", help="A Jinja template to use in place of the model's.")
    ] = None,
    chat_template_kwargs: Annotated[
        list[str] | None, _server(metavar="JSON", help="The template's variables, where a request leaves them out.")
    ] = None,
    sampling: SamplerFlags,
    model: ModelFlag = DEFAULT_MODEL,
    config: Annotated[Config, flag_group(Config, "Engine")],
) -> None:
    """Serve the APIs of OpenAI, Anthropic, llama-server and Ollama, and a chat page.

    The sampler's flags apply where a request leaves them out.
    """
    server_config = replace(
        server_config,
        api_keys=_api_keys(api_key or [], api_key_file),
        sampling=sampling,
        chat_template=read_template(chat_template_file) if chat_template_file else None,
        template_variables=_template_variables(chat_template_kwargs or []),
    )

    from strata import Sampling
    from strata.serve.guard import is_loopback
    from strata.serve.listener import bind
    from strata.serve.server import Server

    Sampling(**sampling)  # to check them before any download
    _limit_malloc_arenas()
    with (
        bind(server_config) as listener,
        showing_progress() as progress,
        _open(model, config, server_config, progress) as engine,
    ):
        if not (server_config.api_keys or is_loopback(server_config.host)):
            terminal.note("warning: Anyone who can reach this machine can use the server. Consider --api-key.")
        if engine.plan.on_gpu and config.pcie_frac < 1:
            terminal.note("warning: --pcie-frac below 1 is much slower here, and the numbers are the same without it.")
        _allow_many_connections()
        server = Server(engine, server_config, listener, _log)
        with _handling_signals(server):
            server.run()


def _open(model: str, config: Config, server_config: ServerConfig, progress: Progress) -> "Engine":
    from strata import Cluster, Engine
    from strata.cluster.connection import require_ray
    from strata.cluster.engine import without_devices

    if not (replicas := server_config.replicas):
        if config.ray_address and not config.spans_machines:
            raise ConfigError("--ray-address has no effect here. Add --replicas N, or a device with @ to --devices.")
        return Engine(_fetch(model, config, server_config, progress), config, progress=progress)
    require_ray("--replicas")
    _fetch(model, without_devices(config), server_config, progress)
    # Each machine finds the model by its name, since the paths of their caches may differ.
    return Cluster(model, config, replicas=replicas, progress=progress, log=_log, scores_prompts=True)


def _fetch(model: str, config: Config, server_config: ServerConfig, progress: Progress) -> Path:
    """A model without a working chat template still serves completions, so that gets a warning before its download."""
    from strata.engine.preflight import preflight
    from strata.serve.prompts import default_variables
    from strata.text.dialect import Dialect

    def check(header_only: "ModelFile") -> None:
        checked = preflight(header_only, config, progress)
        template = checked.template
        if server_config.chat_template:
            template = template.replaced(server_config.chat_template, "--chat-template-file")
        variables = default_variables(server_config, Dialect.of(template.source, checked.tokenizer))
        try:
            template.encode([{"role": "user", "content": "Hello"}], **variables)
        except StrataError as error:
            if server_config.chat_template:
                raise
            terminal.note(f"warning: Chats will fail, and only raw prompts be served. {error}")

    return locate(model, progress, check)


def _template_variables(objects: list[str]) -> dict[str, Any]:
    """Of several objects that set one variable, the later wins."""
    variables: dict[str, Any] = {}
    for text in objects:
        try:
            variables = {**variables, **json.loads(text)}
        except (ValueError, TypeError, RecursionError):
            raise ConfigError(
                f"--chat-template-kwargs is {reprlib.repr(text)}; write a JSON object within single quotes, "
                """such as '{"enable_thinking": false}'."""
            ) from None
    return variables


def _api_keys(lists: list[str], file: Path | None) -> list[str]:
    """From the flags, or else the environment. A source that is given and holds no key must not open the server."""
    sources = [("--api-key", text) for text in lists]
    if not (sources or file):
        sources = [(name, os.environ[name]) for name in _KEY_VARIABLES if name in os.environ][:1]
        if (path := os.environ.get(_KEY_FILE_VARIABLE)) is not None:
            file = Path(path)
    keys = []
    for source, text in sources:
        keys += [key.strip() for key in text.split(",")]
        if not all(keys):
            raise ConfigError(f"{source} has a key that is empty. Write keys such as a1,b2, or leave it out for none.")
    if file:
        lines = [_COMMENT.sub("", line).strip() for line in read_text(file).splitlines()]
        for number, line in enumerate(lines, start=1):
            if odd := re.search("[^ -~]", line):
                raise ConfigError(
                    f"{file}, line {number}: the key has the character {odd[0]!a}. Write it in printable ASCII."
                )
        if not (listed := [*filter(None, lines)]):
            raise ConfigError(f"{file} holds no API key. Write one on each line.")
        keys += listed
    return keys


def _allow_many_connections() -> None:
    """The usual limit of 1,024 open files is less than a full queue needs."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2**16 if hard < 0 else min(hard, 2**16)), hard))


def _limit_malloc_arenas() -> None:
    """glibc reserves 64 MiB of addresses for each thread's heap, which alone would use up a `ulimit -v` of some GB."""
    if resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY:
        with suppress(AttributeError):  # another C library
            ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 4)


@contextmanager
def _handling_signals(server: "Server") -> Iterator[None]:
    """The first signal drains the server. A second, or one during the load, ends it at once, with its exit code."""

    def end(number: int, _: object) -> None:
        if not server.serving:
            raise SystemExit(128 + number)
        server.drain()

    handlers = {number: signal.signal(number, end) for number in (signal.SIGINT, signal.SIGTERM)}
    interval = sys.getswitchinterval()
    sys.setswitchinterval(SWITCH_SECONDS)
    try:
        yield
    finally:
        sys.setswitchinterval(interval)
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _log(text: str) -> None:
    with suppress(OSError):  # whoever read the log has gone, but the clients have not
        for line in text.splitlines():
            terminal.note(line)
