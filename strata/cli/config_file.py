"""`--config`: any command's flags from a TOML file. The keys come from the commands, so a new flag needs no code."""

import difflib
import inspect
import json
import os
import re
import tomllib
from collections.abc import Collection, Mapping
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperOption

from strata.cli import pasted, terminal
from strata.cli.flags import FlagError
from strata.cli.help import Command
from strata.cli.inputs import only
from strata.errors import ConfigError, RequestError, one_line
from strata.text.files import read_text

_HELP = "Read flags from a TOML file, as in max-context = 8192. The command line wins; --no-SWITCH turns one off."
CONFIG_FLAG = inspect.Parameter(
    "config_files",
    inspect.Parameter.KEYWORD_ONLY,
    default=None,
    annotation=Annotated[list[Path] | None, typer.Option("--config", metavar="FILE", help=_HELP)],
)

# A flag or argument on the command line also overrides the keys that it cannot be used with.
_OVERRIDES = {
    "--greedy": ["--temperature"],
    "--temperature": ["--greedy"],
    "--device": ["--devices", "--split"],
    "--devices": ["--device"],
    "--raw": ["--system"],
    "--system": ["--raw"],
    "--prompt-file": ["--tokens-file"],
    "--text-file": ["--tokens-file"],
    "--tokens-file": ["--prompt-file", "--text-file", "--system"],
    "PROMPT": ["--prompt-file", "--tokens-file"],
    "MODEL": ["--model"],
    "RECEIPT": ["--length", "--max-new"],
}


class ConfigurableCommand(Command):
    """A command that takes CONFIG_FLAG. The file's values become the defaults of its other flags."""

    def make_parser(self, ctx: Any) -> Any:
        """Each switch also gets a form such as --no-json, for when the file turns it on."""
        parser = super().make_parser(ctx)
        for key, flag in _flags_of(self).items():
            if flag.is_flag:
                parser.add_option(flag, [f"--no-{key}"], flag.name, action="store_const", const=False)
        return parser

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        given, _, _ = self.make_parser(ctx).parse_args([*args])
        if (name := only("--config", given.get(CONFIG_FLAG.name))) is None or "help" in given:
            return super().parse_args(ctx, args)
        typed = [parameter for parameter in self.params if given.get(parameter.name) is not None]
        names = [flag.opts[0] if isinstance(flag, TyperOption) else flag.metavar or "" for flag in typed]
        in_force = [name for name, flag in zip(names, typed, strict=True) if given[flag.name] is not False]
        overridden = {*names, *(flag for name in in_force for flag in _OVERRIDES.get(name, ()))}
        try:
            values = ConfigFile(Path(name), ctx.parent.command.commands).values_for(ctx.info_name)
        except FlagError as error:
            raise FlagError(error.message, ctx) from None  # so that it points to this command's help
        ctx.default_map = {flag.name: value for flag, value in values.items() if flag.opts[0] not in overridden}
        try:
            return super().parse_args(ctx, args)
        except typer.BadParameter as error:
            if error.param is None or error.param.name not in ctx.default_map:
                raise
            raise FlagError(f"{name}: {error.format_message()}", ctx) from None

    def invoke(self, ctx: Any) -> Any:
        """An error about a flag that the user did not type says where it came from."""
        try:
            return super().invoke(ctx)
        except (ConfigError, RequestError, FlagError) as error:
            words = {_key(word) for word in re.findall(r"^\w+|--[\w-]+", str(error))}
            flags = _flags_of(self)
            keys = sorted(word for word in words if word in flags and flags[word].name in (ctx.default_map or ()))
            if not keys:
                raise
            (path,) = ctx.params[CONFIG_FLAG.name]
            message = f"{error} {path} sets {' and '.join(keys)}."
            raise (FlagError(message, ctx) if isinstance(error, FlagError) else type(error)(message)) from error


class ConfigFile:
    """Keys at the top are for every command that has such a flag. Those in a table such as [serve] are for one."""

    def __init__(self, path: Path, commands: Mapping[str, object]) -> None:
        self._path = path
        self._flags = {
            name: _flags_of(each) for name, each in commands.items() if isinstance(each, ConfigurableCommand)
        }
        try:
            self._top = tomllib.loads(read_text(path), parse_float=Decimal)  # a float would turn "3.10" into "3.1"
        except (ValueError, RecursionError) as error:
            raise FlagError(
                f"{path} is not valid TOML: {one_line(str(error))}. Write each flag once, as key = value, with text "
                'in straight quotes: vram = "11GiB".'
            ) from None
        self._tables = {name: self._top.pop(name) for name in self._flags if isinstance(self._top.get(name), dict)}
        self._require_known(self._top, {key for flags in self._flags.values() for key in flags}, table=None)
        for name, table in self._tables.items():
            self._require_known(table, self._flags[name], table=name)

    def values_for(self, command: str) -> dict[TyperOption, object]:
        flags = self._flags[command]
        shared = {key: value for key, value in self._top.items() if _key(key) in flags}
        if unused := [key for key in self._top if key not in shared]:
            terminal.note(f"Not for `strata {command}`, and ignored in {self._path}: {', '.join(unused)}.")
        values, own = self._values(shared, flags), self._values(self._tables.get(command, {}), flags)
        overridden = {other for flag in own if own[flag] is not False for other in _OVERRIDES.get(flag.opts[0], ())}
        return {flag: value for flag, value in values.items() if flag.opts[0] not in overridden} | own

    def _is_flag(self, key: str) -> bool:
        return any(_key(key) in flags for flags in self._flags.values())

    def _require_known(self, values: Mapping[str, object], keys: Collection[str], table: str | None) -> None:
        for key, value in values.items():
            if _key(key) in keys:
                continue
            if isinstance(value, dict) and not table:
                tables = ", ".join(f"[{name}]" for name in self._flags)
                raise FlagError(f"{self._path} has a table [{key}]. Put its keys at the top, or in one of {tables}.")
            if f"--{_key(key)}" in pasted.FLAGS and not self._is_flag(key):
                raise FlagError(
                    f"{self._path} sets {key!r}, which is another program's flag. A file takes only Strata's own, "
                    "and docs/moving.md says which to use."
                )
            close = difflib.get_close_matches(_key(key).lower(), keys, n=1, cutoff=0.7)
            advice = f"Did you mean {close[0]}?" if close else "A key is a flag's name, without the dashes before it."
            owner = f"`strata {table}` has no such flag" if table else "there is no such flag"
            raise FlagError(f"{self._path} sets {key!r}, but {owner}. {advice}")

    def _values(self, table: Mapping[str, object], flags: Mapping[str, TyperOption]) -> dict[TyperOption, object]:
        keys: dict[TyperOption, str] = {}
        for key in table:
            if (first := keys.setdefault(flags[_key(key)], key)) != key:
                raise FlagError(f"{self._path} sets both {first} and {key}, which are one flag. Keep one of them.")
        return {flag: self._as_typed(flag, key, table[key]) for flag, key in keys.items()}

    def _as_typed(self, flag: TyperOption, key: str, value: object) -> object:
        """A value as the command line would give it, so that both are parsed and checked in one way."""
        metavar = flag.metavar or "VALUE"
        if flag.is_flag:
            if not isinstance(value, bool):
                raise FlagError(f"{self._path}: {key} is a switch. Write true or false, without quotes.")
            return value
        if isinstance(value, dict) and metavar == "JSON":
            # An api-key that is added at the end of the file would otherwise be lost, and leave the server open.
            if strays := [name for name in value if self._is_flag(name)]:
                raise FlagError(
                    f"{self._path} has the flag {strays[0]} within {key}. Move it above that table. If it does "
                    f"belong there, write {key} as JSON in single quotes."
                )
            value = json.dumps(value, default=lambda other: float(other) if isinstance(other, Decimal) else str(other))
        elif isinstance(value, dict) and "=" in metavar:
            value = [f"{left}={right}" for left, right in value.items()]
        items = value if isinstance(value, list) else [value]
        if not all(type(item) in (str, int, Decimal) and "\0" not in str(item) for item in items):
            raise FlagError(f"{self._path}: {key} takes {metavar}. Write a number, or text in quotes.")
        if not items:  # an empty list of API keys must not open the server
            raise FlagError(f"{self._path}: {key} is empty. Give it a value, or leave it out.")
        words = [str(item) if metavar == "TEXT" else _with_home(str(item)) for item in items]
        return words if flag.multiple else ",".join(words)


def _flags_of(command: TyperCommand) -> dict[str, TyperOption]:
    """By key."""
    flags = [flag for flag in command.params if isinstance(flag, TyperOption) and flag.name != CONFIG_FLAG.name]
    return {_key(name): flag for flag in flags for name in flag.opts if name.startswith("--")}


def _key(name: str) -> str:
    return name.removeprefix("--").replace("_", "-")


def _with_home(word: str) -> str:
    """On a command line, the shell does this."""
    return os.path.expanduser(word) if word.startswith("~/") else word  # noqa: PTH111 (the rest stays as it is)
