"""Reading a request's body, and the fields that the APIs share. Unknown keys are ignored, and null is the default."""

import contextlib
import re
import reprlib
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json

from strata import numerics
from strata.engine.sampling import BAN, Sampling
from strata.serve.faults import Fault, invalid
from strata.serve.order import Conversation, Order, RawPrompt
from strata.serve.settings import MAX_ALLOWED, MAX_BODY_VALUES, MAX_N, MAX_STOP_CHARACTERS, MAX_STOPS
from strata.serve.wire import Json

T = TypeVar("T")

_EFFORTS = {
    **dict.fromkeys(("none", "off", "minimal", "disabled", "false"), "off"),
    **{"low": "low", "medium": "medium"},
    **dict.fromkeys(("high", "xhigh", "max", "maximum"), "high"),
}
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_MEDIA = {"image", "image_url", "input_image", "input_audio", "audio", "video", "video_url", "file", "input_file"}


def _refusing(*kinds: type, wanted: str) -> BeforeValidator:
    def check(value: object) -> object:
        if isinstance(value, kinds):
            raise ValueError(f"give {wanted}")
        return value

    return BeforeValidator(check)


def text_as(convert: Callable[[str], object]) -> BeforeValidator:
    """For a field that may be a string in place of its full form."""
    return BeforeValidator(lambda value: convert(value) if isinstance(value, str) else value)


def decoded(text: str) -> object:
    """Some clients encode a list as JSON twice."""
    with contextlib.suppress(ValueError):
        return from_json(text, allow_inf_nan=False)
    return text


def effort_of(word: object) -> str:
    if (effort := _EFFORTS.get(str(word).lower())) is None:
        raise ValueError("choose none, low, medium or high")
    return effort


def _biases(given: object) -> object:
    if isinstance(given, dict):
        given = list(given.items())
    if not isinstance(given, list) or not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in given):
        raise ValueError('give {"id": bias} or [[id, bias]]')
    return [(token, BAN if bias is False else bias) for token, bias in given]


Whole = Annotated[int, _refusing(bool, float, wanted="a whole number")]
Number = Annotated[float, _refusing(bool, wanted="a number"), Field(allow_inf_nan=False)]
Cap = Annotated[Whole, Field(ge=-1, lt=2**63)]
Alternatives = Annotated[Whole, Field(ge=0, le=numerics.MAX_ALTERNATIVES)]
Effort = Annotated[str, BeforeValidator(effort_of)]
Items = Annotated[list[T], Field(fail_fast=True)]


def also(*names: str, default: object = None) -> Any:
    """A field with several names, of which the first that is given counts."""
    return Field(default, validation_alias=AliasChoices(*names))


def _check_values(body: bytes) -> None:
    """A body of millions of tiny messages would take minutes and gigabytes to read, and slow every stream meanwhile."""
    if len(body) > MAX_BODY_VALUES:
        bare, strings = _STRING.subn(b"", body, MAX_BODY_VALUES + 1)
        if strings + bare.count(b"[") + bare.count(b"{") > MAX_BODY_VALUES:
            raise Fault(413, f"The body has over {MAX_BODY_VALUES:,} strings, lists and objects. Send fewer.")


class Fields(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: object) -> object:
        return {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else given

    @classmethod
    def read(cls, body: bytes) -> Self:
        _check_values(body)
        try:
            given = from_json(body, allow_inf_nan=False)
        except ValueError as error:
            problem = "is nested over 200 levels deep" if "recursion" in str(error) else f"is not valid JSON ({error})"
            raise Fault(400, f"The body {problem}. Send one JSON object, in UTF-8.") from None
        if not isinstance(given, dict):
            raise Fault(400, f"The body is {reprlib.repr(given)}. Send a JSON object.")
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            first = error.errors(include_url=False)[0]
        place = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in first["loc"])[1:200]
        if first["type"] == "missing":
            raise invalid(place, "is missing. Add it.")
        advice = "give an object" if first["type"] == "model_type" else first["msg"].removeprefix("Value error, ")
        raise invalid(place, f"is {reprlib.repr(first['input'])}; {advice[0].lower()}{advice[1:]}.")


class Generation(Fields):
    """What every route that generates accepts."""

    stream: bool = False
    n: Annotated[Whole, Field(ge=1, le=MAX_N)] = also("n", "n_cmpl", default=1)
    max_new: Cap = also("max_completion_tokens", "max_output_tokens", "n_predict", "max_tokens", default=-1)
    stop: Annotated[
        Items[Annotated[str, Field(max_length=MAX_STOP_CHARACTERS)]],
        Field(max_length=MAX_STOPS),
        text_as(lambda text: [text]),
    ] = also("stop", "stop_sequences", default=[])
    ignore_eos: bool = False
    cache_prompt: bool = True
    allowed_token_ids: Annotated[Items[Whole], Field(max_length=MAX_ALLOWED)] = []
    json_schema: Json | None = None
    grammar: str = ""

    logit_bias: Annotated[Items[tuple[Whole, Number]], BeforeValidator(_biases)] = []
    repeat_penalty: Number | None = also("repetition_penalty", "repeat_penalty")
    frequency_penalty: Number | None = None
    presence_penalty: Number | None = None
    penalty_last_n: Whole | None = also("penalty_last_n", "repeat_last_n")
    top_k: Whole | None = None
    top_p: Number | None = None
    min_p: Number | None = None
    temperature: Number | None = None
    seed: Whole | None = None

    def _order(self, prompts: Sequence[RawPrompt | Conversation], prompt_field: str, **own: Any) -> Order:
        """An order from the shared fields, where an API's `own` values that are not None replace theirs."""
        shared = {
            "n": self.n,
            "max_new": self.max_new if self.max_new > 0 else None,
            "sampling": self._sampling(),
            "stop": [stop for stop in self.stop if stop],
            "ignore_eos": self.ignore_eos,
            "allowed": list(dict.fromkeys(self.allowed_token_ids)),
            "cache_prompt": self.cache_prompt,
            "schema": self.json_schema,
            "gbnf": self.grammar or None,
        }
        settings: Json = shared | {name: value for name, value in own.items() if value is not None}
        return Order(prompts=prompts, prompt_field=prompt_field, **settings)

    def _sampling(self) -> Json:
        given = {name: value for name in Sampling.__slots__ if (value := getattr(self, name)) is not None}
        biases = dict(given.pop("logit_bias"))
        if len(biases) < len(self.logit_bias):
            raise invalid("logit_bias", "names a token twice. Give each one bias.")
        for name in given.keys() & {"temperature", "top_k"}:
            given[name] = max(given[name], 0)
        if given.get("seed", 0) < 0:
            given["seed"] = None
        return given | ({"logit_bias": biases} if biases else {})


class Reasoning(Fields):
    effort: Effort | None = None


class Conversing(Generation):
    """What every route with a chat template accepts."""

    reasoning_effort: Effort | None = None
    reasoning: Reasoning = Reasoning()
    thinking_budget: Cap = also(
        "reasoning_budget_tokens", "thinking_token_budget", "thinking_budget", "thinking_budget_tokens", default=-1
    )
    chat_template_kwargs: Json = {}

    def _conversation(self, **own: Any) -> Conversation:
        """The shared fields that were given replace an API's `own`."""
        shared = {
            "effort": self.reasoning_effort or self.reasoning.effort,
            "thinking_budget": self.thinking_budget if self.thinking_budget >= 0 else None,
            "variables": self.chat_template_kwargs,
        }
        own |= {name: value for name, value in shared.items() if value is not None}
        return Conversation(**own)


class Format(Fields):
    """OpenAI's `response_format` and its flatter relatives."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    given: Json | None = also("schema")
    json_schema: Json = {}

    def wanted(self) -> Json | None:
        schema = self.json_schema.get("schema", self.given)
        if self.type == "text":
            return None
        if schema is None and self.type == "json_object":
            return {"type": "object"}
        if not isinstance(schema, dict):
            raise Fault(400, "The format json_schema has no schema. Give one, as an object.", param="schema")
        return schema


class Block(Fields):
    """A part of a message."""

    type: str = "text"
    text: str = also("text", "refusal", default="")

    def words(self) -> str:
        """The model is told of media that it is not shown, so that it can say so."""
        return f"[{self.type} left out: only text can be read]" if self.type in _MEDIA else self.text


def as_blocks(text: str) -> list[Json]:
    return [{"text": text}]


Content = Annotated[Items[Block], text_as(as_blocks)]


def words_of(blocks: Iterable[Block], separator: str = "\n") -> str:
    return separator.join(filter(None, (block.words() for block in blocks)))


def raw_prompts(given: object) -> list[RawPrompt]:
    """Text, a list of ids that may hold text too, or a list of those."""
    batch = isinstance(given, list) and given and not any(type(item) is int for item in given)
    prompts = [
        [one] if isinstance(one, str) else one for one in (given if isinstance(given, list) and batch else [given])
    ]
    if not all(isinstance(prompt, list) and {*map(type, prompt)} <= {str, int} for prompt in prompts):
        raise invalid("prompt", f"is {reprlib.repr(given)}; give text, a list of token ids, or a list of either.")
    return prompts  # type: ignore[return-value]
