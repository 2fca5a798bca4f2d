"""Declaring a setting once, as a dataclass field. Its check, its flag and its help all follow from that.

pydantic is imported at the first check, so that `strata --help` stays quick.
"""

import math
import reprlib
from collections.abc import Sequence
from dataclasses import Field, dataclass, field, fields
from functools import cache
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args, get_origin

from strata.errors import StrataError

if TYPE_CHECKING:
    from pydantic import TypeAdapter

Bounds = tuple[float, float]  # both ends are allowed

_TYPE_NAMES = {
    bool: "True or False",
    int: "a whole number",
    float: "a number",
    str: "a string",
    Sequence[str]: "a list of strings",
    Path: "a Path",
    type(None): "None",
}


@dataclass(frozen=True, slots=True)
class Setting:
    metavar: str | None  # stands for the value in the help. A switch has none
    help: str
    bounds: Bounds | None = None
    flags: Sequence[str] = ()  # its names on the command line, if they are not the field's
    panel: str | None = None  # its heading in the help, if that is not its class's


def setting(default: object, metavar: str | None, help: str, bounds: Bounds | None = None, **details: Any) -> Any:
    return field(default=default, metadata={Setting: Setting(metavar, help, bounds, **details)})


@cache
def settings_of(owner: type) -> list[tuple[Field[Any], Setting]]:
    return [(member, member.metadata[Setting]) for member in fields(owner) if Setting in member.metadata]


def flags_of(name: str, declared: Setting) -> Sequence[str]:
    return declared.flags or [f"--{name.replace('_', '-')}"]


def check_settings(instance: Any, error: type[StrataError], *, by_flag: bool) -> None:
    """Check a frozen dataclass from its `__post_init__`. An error names the setting by its flag or by its field."""
    for member, declared in settings_of(instance.__class__):
        if (value := getattr(instance, member.name)) is not member.default:
            name = flags_of(member.name, declared)[0] if by_flag else member.name
            object.__setattr__(instance, member.name, checked(name, value, member.type, declared.bounds, error))


def checked(name: str, value: object, kind: Any, bounds: Bounds | None, error: type[StrataError]) -> Any:
    """`value` as a plain value of the type `kind`. Nothing is parsed: "1" and True are not numbers."""
    if not isinstance(value, int) and isinstance(value, Integral):  # one of numpy's
        value = int(value)
    try:
        return _validator(kind, bounds).validate_python(value, strict=True)
    except ValueError:  # pydantic's own text does not say what to do
        raise error(f"{name} is {reprlib.repr(value)}; {_advice(kind, bounds)}.") from None


@cache
def _validator(kind: Any, bounds: Bounds | None) -> "TypeAdapter[Any]":
    import pydantic

    return pydantic.TypeAdapter(Annotated[kind, pydantic.Field(ge=bounds[0], le=bounds[1])] if bounds else kind)


def _advice(kind: Any, bounds: Bounds | None) -> str:
    if get_origin(kind) is Literal:
        return f"choose one of {', '.join(get_args(kind))}"
    names = [_TYPE_NAMES[member] for member in ([kind] if kind in _TYPE_NAMES else get_args(kind))]
    if not bounds:
        return f"give {' or '.join(names)}"
    least, most = bounds
    return f"choose {names[0]} from {least} {'up' if most == math.inf else f'to {most}'}"
