"""The commands' flags, made from the settings' declarations."""

import functools
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Annotated, Any, NamedTuple

import typer

from strata.config import Config, SamplingSettings
from strata.errors import ConfigError
from strata.settings import Setting, flags_of, settings_of

# The type that typer parses a setting as. Any other stays a string, and the setting's own check explains a bad one.
_PARSED_AS = {bool: bool, int: int, int | None: int, float: float, float | None: float, Sequence[str]: list[str]}
_SAMPLER_PANEL = "Sampler, in its order (unset: what the model recommends)"


class FlagGroup(NamedTuple):
    """In a parameter's annotation: the command takes `flags`, and the parameter is what `gather` makes of them."""

    flags: Sequence[inspect.Parameter]
    gather: Callable[..., object]


def flag_group(
    owner: type, panel: str, *, only: Collection[str] = (), without: Collection[str] = (), **defaults: object
) -> FlagGroup:
    """A flag for each setting of the dataclass `owner`, or `only` for some. `defaults` replace the declared ones."""
    flags = [
        _flag(member.name, member.type, defaults.get(member.name, member.default), declared, panel)
        for member, declared in settings_of(owner)
        if member.name not in without and (member.name in only or not only)
    ]
    return FlagGroup(flags, functools.partial(owner, **defaults))


def _flag(name: str, kind: Any, default: object, declared: Setting, panel: str) -> inspect.Parameter:
    option = typer.Option(
        *flags_of(name, declared), metavar=declared.metavar, help=declared.help, rich_help_panel=declared.panel or panel
    )
    annotation = Annotated[_PARSED_AS.get(kind, str), option]  # type: ignore[valid-type]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _sampler_flags() -> FlagGroup:
    """Each flag defaults to None, so that the model's recommendation applies unless it is given."""
    bias = Setting("ID=BIAS", "Add -100 to 100 to a token's logit; -100 bans it. Repeatable.")
    flags = [
        _flag("logit_bias", Sequence[str], None, bias, _SAMPLER_PANEL),
        *(flag.replace(default=None) for flag in flag_group(SamplingSettings, _SAMPLER_PANEL).flags),
        _flag("greedy", bool, False, Setting(None, "Always take the likeliest token."), _SAMPLER_PANEL),
    ]
    return FlagGroup(flags, _given_sampling)


def _given_sampling(logit_bias: list[str] | None, greedy: bool, **values: object) -> dict[str, Any]:
    refuse_together({"--greedy": greedy, "--temperature": values["temperature"] or None})
    given = {name: value for name, value in values.items() if value is not None}
    if greedy:
        given["temperature"] = 0.0
    return given | {"logit_bias": _parse_biases(logit_bias or [])}


def _parse_biases(pairs: list[str]) -> dict[int, float]:
    biases: dict[int, float] = {}
    for pair in pairs:
        left, _, right = pair.partition("=")
        try:
            token, bias = int(left), float(right)
        except ValueError:
            raise ConfigError(f"--logit-bias is {pair!r}; write a token id and a bias, such as 17=-2.5.") from None
        if token in biases:
            raise ConfigError(f"--logit-bias names the token {token} twice. Give it one bias.")
        biases[token] = bias
    return biases


class FlagError(typer.BadParameter):
    """Flags that parse one by one but make no sense as a whole."""

    def format_message(self) -> str:
        return self.message


def refuse_together(flags: Mapping[str, object]) -> None:
    """Allow at most one of `flags` to be given, that is, neither None nor False."""
    given = [name for name, value in flags.items() if value is not None and value is not False]
    if len(given) > 1:
        raise FlagError(f"{' and '.join(given)} cannot be used together. Keep one of them.")


def with_flag_groups(command: Callable[..., None], *extra: inspect.Parameter) -> Callable[..., None]:
    """Show typer the flags of `command`'s groups as parameters of their own, and gather them again for the call.

    The `extra` flags are parsed too, but the command is not given them.
    """
    groups: dict[str, FlagGroup] = {}
    flat: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(command).parameters.items():
        match getattr(parameter.annotation, "__metadata__", None):
            case [FlagGroup() as group]:
                groups[name] = group
                flat += group.flags
            case _:
                flat.append(parameter.replace(kind=parameter.KEYWORD_ONLY))
    flat += extra

    @functools.wraps(command)
    def gathering(**values: object) -> None:
        for flag in extra:
            del values[flag.name]
        for name, group in groups.items():
            values[name] = group.gather(**{flag.name: values.pop(flag.name) for flag in group.flags})
        command(**values)

    gathering.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    gathering.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return gathering


_MODEL_HELP = "A GGUF file, owner/repo:QUANT, or a Hugging Face checkpoint's folder or id."

ModelFlag = Annotated[str, typer.Option("--model", "-m", metavar="MODEL", help=_MODEL_HELP, rich_help_panel="Engine")]
EngineFlags = Annotated[Config, flag_group(Config, "Engine", without=["parallel", "pooling"], parallel=1)]
SamplerFlags = Annotated[dict[str, Any], _sampler_flags()]  # the fields of `Sampling` that were given
