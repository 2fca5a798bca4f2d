"""Flags that belong together, declared once as a dataclass that any command can take as a parameter."""

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, is_dataclass
from typing import Annotated, Any

import typer

from strata.config import DEFAULT_CONTEXT, Config
from strata.errors import ConfigError
from strata.formats.locate import DEFAULT_MODEL

_DEFAULTS = Config()


def _flag(panel: str, metavar: str | None, text: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=text, rich_help_panel=panel)


_engine = functools.partial(_flag, "Engine")
_drafts = functools.partial(_flag, "Speculation")
_sampler = functools.partial(_flag, "Sampler, in its order (unset: what the model recommends)")

Parallel = Annotated[int, _engine("N", "Requests that run together.")]


@dataclass(frozen=True, slots=True, kw_only=True)
class EngineFlags:
    """The model, and `Config`'s fields."""

    model: Annotated[
        str, _engine("MODEL", "A GGUF file, owner/repo:QUANT, or a checkpoint's folder or id.", "--model", "-m")
    ] = DEFAULT_MODEL
    device: Annotated[str, _engine("NAME", "auto, cuda or cpu.")] = _DEFAULTS.device
    devices: Annotated[str | None, _engine("LIST", "Devices that share the layers, such as cuda:0,cuda:1.")] = None
    split: Annotated[
        str | None, _engine("LIST", "Their shares of the layers, such as 3,1. Unset: by their free memory.")
    ] = None
    kv: Annotated[str, _engine("FORMAT", "int8 or int16, for the KV cache. It changes the logits.")] = _DEFAULTS.kv
    max_context: Annotated[
        int | None,
        _engine(
            "N", f"Tokens of context; 0 is the model's own. Unset: up to {DEFAULT_CONTEXT}; for score, the input's."
        ),
    ] = None
    kv_pool: Annotated[
        int | None, _engine("N", "Tokens in the KV cache, which running requests share. Unset: one context.")
    ] = None
    kv_resident: Annotated[
        int | None, _engine("N", "Tokens of the KV cache in VRAM; the rest are in pinned RAM. Unset or 0: all.")
    ] = None
    prefill: Annotated[int | None, _engine("N", "The most prompt tokens in one step.")] = None
    expert_cache: Annotated[
        str, _engine("SIZE", "auto, a number of experts, or a size such as 4GiB; or one for each device.")
    ] = "auto"
    pcie_frac: Annotated[
        float, _engine("F", "The share of missed experts that the GPU fetches; the CPU computes the rest.")
    ] = _DEFAULTS.pcie_frac
    vram: Annotated[str, _engine("SIZE", "A cap on the whole use of each GPU, such as 11GiB, or auto.")] = "auto"
    vram_reserve_mib: Annotated[
        int | None, _engine("N", "Free VRAM to leave alone. Unset: 1536 if a desktop uses the card, otherwise 0.")
    ] = None
    ple_io: Annotated[str, _engine("MODE", "How the n-gram table is read: mmap, direct or ram.")] = _DEFAULTS.ple_io
    prompt_cache: Annotated[
        str, _engine("SIZE", "RAM for the prefix cache: auto, a number of checkpoints or a size; 0 is off.")
    ] = "auto"
    mtp: Annotated[str | None, _drafts("HEAD", "A draft head: a GGUF file, or a checkpoint's folder or id.")] = None
    spec: Annotated[int, _drafts("N", "A token and its drafts, up to 8; 0 or 1 is off.")] = _DEFAULTS.spec
    spec_min_p: Annotated[float, _drafts("P", "The confidence that the head needs to draft; above 1 it is off.")] = (
        _DEFAULTS.spec_min_p
    )
    spec_accept: Annotated[
        str, _drafts("RULE", "match keeps the text of plain decoding; reject only its distribution.")
    ] = _DEFAULTS.spec_accept
    spec_fixed: Annotated[bool, _drafts(None, "Always draft the whole window, paying or not.", "--spec-fixed")] = False
    suffix_draft: Annotated[int, _drafts("N", "Draft from the text itself after a repeat of N tokens; 0 is off.")] = (
        _DEFAULTS.suffix_draft
    )
    ram: Annotated[str | None, _engine("SIZE", "The RAM budget, such as 8GiB. Unset: most of what is free.")] = None
    pin: Annotated[str | None, _engine("SIZE", "A cap on pinned RAM, such as 1GiB. Unset: what is safe.")] = None
    threads: Annotated[int | None, _engine("N", "CPU threads. Unset: one for each core.")] = None

    def config(self, parallel: int = 1) -> Config:
        return Config(parallel=parallel, **{name: value for name, value in asdict(self).items() if name != "model"})


@dataclass(frozen=True, slots=True, kw_only=True)
class SamplerFlags:
    """`Sampling`'s fields, each None unless it was given."""

    logit_bias: Annotated[
        list[str] | None, _sampler("ID=BIAS", "Add -100 to 100 to a token's logit; -100 bans it. Repeatable.")
    ] = None
    repeat_penalty: Annotated[float | None, _sampler("F", "Damp the logits of recent tokens; 1 is off.")] = None
    frequency_penalty: Annotated[float | None, _sampler("F", "Subtract this for each recent use of a token.")] = None
    presence_penalty: Annotated[float | None, _sampler("F", "Subtract this once from each recent token.")] = None
    penalty_last_n: Annotated[int | None, _sampler("N", "How many of the answer's tokens are recent; -1: all.")] = None
    top_k: Annotated[int | None, _sampler("N", "Keep this many of the likeliest tokens; 0 is off.")] = None
    top_p: Annotated[float | None, _sampler("F", "Keep the likeliest tokens up to this share; 1 is off.")] = None
    min_p: Annotated[float | None, _sampler("F", "Keep tokens this likely relative to the best; 0 is off.")] = None
    temperature: Annotated[float | None, _sampler("F", "0 is greedy.", "--temperature", "--temp")] = None
    greedy: Annotated[bool, _sampler(None, "Always take the likeliest token.", "--greedy")] = False
    seed: Annotated[int | None, _sampler("N", "Repeat an answer. Unset: one is drawn and reported.")] = None

    def given(self) -> dict[str, Any]:
        """The settings that replace the model's own, by their names in `Sampling`."""
        refuse_together({"--greedy": self.greedy, "--temperature": self.temperature or None})
        settings = {name: value for name, value in asdict(self).items() if value is not None}
        if settings.pop("greedy"):
            settings["temperature"] = 0.0
        return settings | {"logit_bias": _parse_biases(self.logit_bias or [])}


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


def with_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer the fields of `command`'s dataclass parameters as flags, and gather them again for the call."""
    own = inspect.signature(command).parameters
    groups = {name: own[name].annotation for name in own if is_dataclass(own[name].annotation)}
    members = {name: inspect.signature(group).parameters for name, group in groups.items()}
    flat = [
        parameter.replace(kind=parameter.KEYWORD_ONLY)
        for name in own
        for parameter in (members[name].values() if name in groups else [own[name]])
    ]

    @functools.wraps(command)
    def gathering(**values: object) -> None:
        gathered = {name: groups[name](**{field: values.pop(field) for field in members[name]}) for name in groups}
        command(**gathered, **values)

    gathering.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    gathering.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return gathering
