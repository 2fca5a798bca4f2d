"""The fields that the APIs share."""
# ruff: noqa: RUF012  (pydantic copies a field's default)

import reprlib
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import fields
from functools import partial
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, StrictStr

from strata import numerics
from strata.engine.sampling import BAN, Sampling
from strata.serve.body import Body, Fields, Items, Number, Whole, also, text_as
from strata.serve.config import MAX_ALLOWED, MAX_N, MAX_STOP_CHARACTERS, MAX_STOPS
from strata.serve.errors import invalid
from strata.serve.formats import Choices, Format, Schema, StructuredOutputs, Wanted, the_format
from strata.serve.request import Conversation, GenerationRequest, RawPrompt
from strata.serve.unread import refuse_unsupported
from strata.serve.wire import Json

_EFFORTS = {
    **dict.fromkeys(("none", "off", "minimal", "disabled", "false"), "off"),
    **{"low": "low", "medium": "medium"},
    **dict.fromkeys(("high", "xhigh", "max", "maximum"), "high"),
}
_VERBOSITY_NOTES = {"low": ["Keep your answers brief."], "medium": [], "high": ["Answer in full detail."]}
# The sampler's stages in their order, each with the settings that turn it off.
_STAGES: dict[str, Json] = {
    "penalties": {"repeat_penalty": 1.0, "frequency_penalty": 0.0, "presence_penalty": 0.0},
    "top_k": {"top_k": 0},
    "top_p": {"top_p": 1.0},
    "min_p": {"min_p": 0.0},
    "temperature": {"temperature": 1.0},
}
# llama-server's other names for stages. Those that map to None do nothing without a setting that is refused.
_STAGE_NAMES: dict[str, str | None] = {
    **{"e": "penalties", "k": "top_k", "p": "top_p", "nucleus": "top_p", "m": "min_p"},
    **{"t": "temperature", "temp": "temperature"},
    **dict.fromkeys(("d", "dry", "s", "top_n_sigma", "x", "xtc", "a", "adaptive_p", "tfs_z")),
    **dict.fromkeys(("y", "typ", "typ_p", "typical", "typical_p")),
}


def effort_of(word: object) -> str:
    if (effort := _EFFORTS.get(str(word).lower())) is None:
        raise ValueError("choose none, low, medium or high")
    return effort


def _verbosity(word: object) -> list[str]:
    if (notes := _VERBOSITY_NOTES.get(str(word))) is None:
        raise ValueError("choose low, medium or high")
    return notes


def bias_pairs(given: object, *, digits_are_text: bool) -> list[tuple[object, object]]:
    """Pairs of an id or a text, and its bias. An object's keys are always strings, so there digits are an id."""
    if isinstance(given, dict):
        given, digits_are_text = [*map(list, given.items())], False
    if not isinstance(given, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in given):
        raise ValueError('give {"id": bias} or [[id, bias]]')
    pairs = []
    for token, bias in given:
        if type(token) not in (int, str):
            raise ValueError("name each token by a whole number or by text")
        if isinstance(token, str) and not digits_are_text and token.removeprefix("-").isdecimal():
            token = int(token)
        pairs.append((token, BAN if bias is False else bias))
    return pairs


Cap = Annotated[Whole, Field(ge=-1, lt=2**63)]
Alternatives = Annotated[Whole, Field(ge=0, le=numerics.MAX_ALTERNATIVES)]
Effort = Annotated[str, BeforeValidator(effort_of)]
Verbosity = Annotated[list[str], BeforeValidator(_verbosity)]  # as notes for the model
Biases = Items[tuple[StrictStr | int, Number]]
TokenIds = Annotated[Items[Whole], Field(max_length=MAX_ALLOWED)]
Stops = Annotated[Items[Annotated[str, Field(max_length=MAX_STOP_CHARACTERS)]], Field(max_length=MAX_STOPS)]


class Generation(Body):
    """What every route that generates accepts."""

    stream: bool = False
    n: Annotated[Whole, Field(ge=1, le=MAX_N)] = also("n", "n_cmpl", default=1)
    max_new: Cap = also(
        "max_completion_tokens", "max_output_tokens", "n_predict", "max_tokens", "max_new_tokens", default=-1
    )
    min_tokens: Whole = 0
    stop: Annotated[Stops, text_as(lambda text: [text])] = []
    stop_sequences: Annotated[Stops, text_as(lambda text: [text])] = []
    stop_token_ids: TokenIds = []
    ignore_eos: bool = False
    add_special_tokens: bool = True  # to raw text
    cache_prompt: bool = True
    cache_salt: str = ""
    allowed_token_ids: TokenIds = []
    bad_words: Items[str] = []

    response_format: Format = Format()
    structured_outputs: StructuredOutputs = StructuredOutputs()
    json_schema: Schema | None = None
    grammar: str = ""
    guided_json: Schema | None = None
    guided_grammar: str = ""
    guided_regex: str = ""
    guided_choice: Choices | None = None

    logit_bias: Annotated[Biases, BeforeValidator(partial(bias_pairs, digits_are_text=False))] = []
    repeat_penalty: Number | None = also("repetition_penalty", "repeat_penalty")
    frequency_penalty: Number | None = None
    presence_penalty: Number | None = None
    penalty_last_n: Whole | None = also("penalty_last_n", "repeat_last_n")
    top_k: Whole | None = None
    top_p: Number | None = None
    min_p: Number | None = None
    temperature: Number | None = None
    seed: Whole | None = None
    samplers: Annotated[Items[str], text_as(list)] = []

    @classmethod
    def _check_keys(cls, given: Json) -> None:
        refuse_unsupported(given, cls.known_keys())

    def _formats(self) -> Iterator[Wanted]:
        yield self.response_format.wanted("response_format")
        yield from self.structured_outputs.wanted()
        yield Wanted("json_schema", "schema", self.json_schema)
        yield Wanted("grammar", "gbnf", self.grammar or None)
        yield Wanted("guided_json", "schema", self.guided_json)
        yield Wanted("guided_grammar", "gbnf", self.guided_grammar or None)
        yield Wanted("guided_regex", "regex", self.guided_regex or None)
        yield Wanted("guided_choice", "choices", self.guided_choice)

    def _order(self, prompts: Sequence[RawPrompt | Conversation], prompt_field: str, **own: Any) -> GenerationRequest:
        """An order from the shared fields, where an API's `own` values that are not None replace theirs."""
        stops = [stop for stop in dict.fromkeys(self.stop + self.stop_sequences) if stop]
        if self.min_tokens > 0 and (not self.ignore_eos or stops or self.stop_token_ids):
            raise invalid("min_tokens", "is not supported. Use ignore_eos, without stops, for an answer of max_tokens.")
        shared = {
            "n": self.n,
            "max_new": self.max_new if self.max_new > 0 else None,
            "sampling": self._sampling(),
            "text_biases": [(token, bias) for token, bias in self.logit_bias if isinstance(token, str)],
            "stop": stops,
            "stop_ids": self.stop_token_ids,
            "ignore_eos": self.ignore_eos,
            "allowed": list(dict.fromkeys(self.allowed_token_ids)),
            "bad_words": [word for word in self.bad_words if word],
            "cache_prompt": self.cache_prompt,
            "add_bos": self.add_special_tokens,
            "cache_salt": self.cache_salt,
            "unread_keys": self._unread_keys,
            **the_format(self._formats()),
        }
        settings: Json = shared | {name: value for name, value in own.items() if value is not None}
        return GenerationRequest(prompts=prompts, prompt_field=prompt_field, **settings)

    def _sampling(self) -> Json:
        given = {
            name: value
            for name in (member.name for member in fields(Sampling))
            if (value := getattr(self, name)) is not None
        }
        pairs = [(token, bias) for token, bias in given.pop("logit_bias") if isinstance(token, int)]
        if len(biases := dict(pairs)) < len(pairs):
            raise invalid("logit_bias", "names a token twice. Give each one bias.")
        for name in given.keys() & {"temperature", "top_k"}:
            given[name] = max(given[name], 0)
        if given.get("seed", 0) < 0:
            given["seed"] = None
        return given | self._stages_left_out() | ({"logit_bias": biases} if biases else {})

    def _stages_left_out(self) -> Json:
        """The settings that turn off each stage that `samplers` does not list."""
        if not self.samplers:
            return {}
        names = (name.lower().replace("-", "_") for name in self.samplers)
        listed = [stage for name in names if (stage := _STAGE_NAMES.get(name, name)) is not None]
        if listed != [stage for stage in _STAGES if stage in listed]:
            raise invalid("samplers", f"is {reprlib.repr(self.samplers)}; keep to the order {', '.join(_STAGES)}.")
        return {name: value for stage in _STAGES if stage not in listed for name, value in _STAGES[stage].items()}


class Reasoning(Fields):
    """OpenAI's, and OpenRouter's `enabled` and `max_tokens`."""

    effort: Effort | None = None
    enabled: bool | None = None
    max_tokens: Cap = -1


class Thinking(Fields):
    """Anthropic's."""

    type: str = "disabled"
    budget_tokens: Cap = -1

    def effort(self) -> str | None:
        if self.type == "disabled":
            return "off"
        budget = self.budget_tokens
        return None if budget < 0 else "low" if budget < 2048 else "medium" if budget < 8192 else "high"


class Conversing(Generation):
    """What every route with a chat template accepts."""

    reasoning_effort: Effort | None = None
    reasoning: Reasoning = Reasoning()
    thinking: Thinking | None = None
    enable_thinking: bool | None = None
    thinking_budget: Cap = also(
        "reasoning_budget_tokens", "thinking_token_budget", "thinking_budget", "thinking_budget_tokens", default=-1
    )
    verbosity: Verbosity = []
    documents: Items[Json] = []
    chat_template_kwargs: Json = {}

    @abstractmethod
    def conversation(self) -> Conversation: ...

    def _resends_broken_text(self) -> bool:
        conversation = self.conversation()
        question = conversation.new_question()
        has_history = any(turn.role == "assistant" for turn in conversation.turns)
        return has_history and not (question and "\N{REPLACEMENT CHARACTER}" in question.text)

    def _conversation(self, *, effort: str | None = None, notes: Sequence[str] = (), **own: Any) -> Conversation:
        """`effort` is the API's own, which the shared fields override."""
        thinking = self.thinking or Thinking(type="unsaid")
        budgets = (self.thinking_budget, self.reasoning.max_tokens, thinking.budget_tokens)
        enabled = self.reasoning.enabled if self.enable_thinking is None else self.enable_thinking
        variables = {"enable_thinking": enabled, "documents": self.documents or None}
        return Conversation(
            effort=self.reasoning_effort or self.reasoning.effort or effort or thinking.effort(),
            thinking_budget=next((budget for budget in budgets if budget >= 0), None),
            notes=[*notes, *self.verbosity, *self.response_format.notes()],
            variables=variables | self.chat_template_kwargs,
            **own,
        )


def raw_prompts(given: object) -> list[RawPrompt]:
    """Text, a list of ids that may hold text too, or a list of those."""
    batch = isinstance(given, list) and given and not any(type(item) is int for item in given)
    prompts = [
        [one] if isinstance(one, str) else one for one in (given if isinstance(given, list) and batch else [given])
    ]
    if not all(isinstance(prompt, list) and {*map(type, prompt)} <= {str, int} for prompt in prompts):
        raise invalid("prompt", f"is {reprlib.repr(given)}; give text, a list of token ids, or a list of either.")
    return prompts  # type: ignore[return-value]
