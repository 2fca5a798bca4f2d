"""The fields that the APIs share."""
# ruff: noqa: RUF012  (pydantic copies a field's default)

import reprlib
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, StrictStr, create_model

from strata import numerics
from strata.engine.requests import Request
from strata.engine.sampling import BAN, Sampling
from strata.serve.body import Body, Fields, Integer, Items, Number, aliased, text_as
from strata.serve.config import MAX_ALLOWED, MAX_N, MAX_STOP_CHARACTERS, MAX_STOPS
from strata.serve.encoding import Json
from strata.serve.errors import invalid
from strata.serve.formats import Choices, Format, FormatField, Schema, StructuredOutputs, single_format
from strata.serve.request import Conversation, GenerationRequest, RawPrompt
from strata.serve.unsupported import refuse_unsupported
from strata.settings import settings_of
from strata.text.infill import Gap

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
# llama-server's other names for stages. None marks a stage that Strata lacks, whose settings it refuses anyway.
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


TokenLimit = Annotated[Integer, Field(ge=-1, lt=2**63)]
Alternatives = Annotated[Integer, Field(ge=0, le=numerics.MAX_ALTERNATIVES)]
Effort = Annotated[str, BeforeValidator(effort_of)]
Verbosity = Annotated[list[str], BeforeValidator(_verbosity)]  # as notes for the model
Biases = Items[tuple[StrictStr | int, Number]]
TokenIds = Annotated[Items[Integer], Field(max_length=MAX_ALLOWED)]
Stops = Annotated[Items[Annotated[str, Field(max_length=MAX_STOP_CHARACTERS)]], Field(max_length=MAX_STOPS)]

# Every sampling setting is a field of the APIs. Only its type is checked here; `Sampling` checks its range.
_JSON_TYPES: dict[object, object] = {int: Integer | None, int | None: Integer | None, float: Number | None}
_SAMPLING_FIELDS: Json = {member.name: (_JSON_TYPES[member.type], None) for member, _ in settings_of(Sampling)}
_SamplingBody = create_model("SamplingBody", __base__=Body, **_SAMPLING_FIELDS)


class GenerationBody(_SamplingBody, Body):  # type: ignore[misc,valid-type]
    """What every route that generates accepts."""

    stream: bool = False
    return_progress: bool = False
    n: Annotated[Integer, Field(ge=1, le=MAX_N)] = aliased("n", "n_cmpl", default=1)
    max_new: TokenLimit = aliased(
        "max_completion_tokens", "max_output_tokens", "n_predict", "max_tokens", "max_new_tokens", default=-1
    )
    min_tokens: Integer = 0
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
    repeat_penalty: Number | None = aliased("repetition_penalty", "repeat_penalty")
    penalty_last_n: Integer | None = aliased("penalty_last_n", "repeat_last_n")
    samplers: Annotated[Items[str], text_as(list)] = []

    @abstractmethod
    def to_request(self) -> GenerationRequest: ...

    @classmethod
    def _check_keys(cls, given: Json) -> None:
        refuse_unsupported(given, cls.known_keys())

    def _formats(self) -> Iterator[FormatField]:
        yield self.response_format.requested("response_format")
        yield from self.structured_outputs.requested()
        yield FormatField("json_schema", "schema", self.json_schema)
        yield FormatField("grammar", "gbnf", self.grammar or None)
        yield FormatField("guided_json", "schema", self.guided_json)
        yield FormatField("guided_grammar", "gbnf", self.guided_grammar or None)
        yield FormatField("guided_regex", "regex", self.guided_regex or None)
        yield FormatField("guided_choice", "choices", self.guided_choice)

    def _generation_request(
        self,
        prompts: Sequence[RawPrompt | Gap | Conversation],
        prompt_field: str,
        *,
        echo: bool = False,
        **options: Any,
    ) -> GenerationRequest:
        """Translate the shared fields. `options` are the fields of `Request` that only the calling API sets."""
        stops = [stop for stop in dict.fromkeys(self.stop + self.stop_sequences) if stop]
        if self.min_tokens > 0 and (not self.ignore_eos or stops or self.stop_token_ids):
            raise invalid("min_tokens", "is not supported. Use ignore_eos, without stops, for an answer of max_tokens.")
        options.setdefault("max_new", self.max_new if self.max_new > 0 else None)
        return GenerationRequest(
            prompts=prompts,
            prompt_field=prompt_field,
            n=self.n,
            options=Request(
                prompt="",
                stop=stops,
                stop_ids=self.stop_token_ids,
                ignore_eos=self.ignore_eos,
                progress=self.stream and self.return_progress,
                allowed=list(dict.fromkeys(self.allowed_token_ids)),
                cache_prompt=self.cache_prompt,
                cache_salt=self.cache_salt,
                **options,
            ),
            sampling=self._sampling(),
            text_biases=[(token, bias) for token, bias in self.logit_bias if isinstance(token, str)],
            add_bos=self.add_special_tokens,
            echo=echo,
            bad_words=[word for word in self.bad_words if word],
            extra_keys=self._extra_keys,
            **single_format(self._formats()),
        )

    def _sampling(self) -> Json:
        """The fields of `Sampling` that were given. As in llama-server, a negative value turns some of them off."""
        given = {name: value for name in _SAMPLING_FIELDS if (value := getattr(self, name)) is not None}
        pairs = [(token, bias) for token, bias in self.logit_bias if isinstance(token, int)]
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
    """OpenAI's `reasoning`, with OpenRouter's `enabled` and `max_tokens`."""

    effort: Effort | None = None
    enabled: bool | None = None
    max_tokens: TokenLimit = -1


class Thinking(Fields):
    """Anthropic's `thinking`."""

    type: str = "disabled"
    budget_tokens: TokenLimit = -1

    def effort(self) -> str | None:
        if self.type == "disabled":
            return "off"
        budget = self.budget_tokens
        return None if budget < 0 else "low" if budget < 2048 else "medium" if budget < 8192 else "high"


class ConversationBody(GenerationBody):
    """What every route with a chat template accepts."""

    reasoning_effort: Effort | None = None
    reasoning: Reasoning = Reasoning()
    thinking: Thinking | None = None
    enable_thinking: bool | None = None
    thinking_budget: TokenLimit = aliased(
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

    def _conversation(self, *, effort: str | None = None, notes: Sequence[str] = (), **fields: Any) -> Conversation:
        """`effort` comes from a field that only the calling API has, and the shared fields override it."""
        thinking = self.thinking or Thinking(type="unset")
        budgets = (self.thinking_budget, self.reasoning.max_tokens, thinking.budget_tokens)
        enabled = self.reasoning.enabled if self.enable_thinking is None else self.enable_thinking
        effort = self.reasoning_effort or self.reasoning.effort or effort or thinking.effort()
        if enabled is None and effort is None and thinking.type in ("enabled", "adaptive"):
            enabled = True
        variables = {"enable_thinking": enabled, "documents": self.documents or None}
        return Conversation(
            effort=effort,
            thinking_budget=next((budget for budget in budgets if budget >= 0), None),
            notes=[*notes, *self.verbosity, *self.response_format.notes()],
            variables=variables | self.chat_template_kwargs,
            **fields,
        )


def raw_prompts(given: Any) -> list[RawPrompt]:
    """Text, a list of ids that may hold text too, or a list of those."""
    is_batch = isinstance(given, list) and given and not any(type(item) is int for item in given)
    prompts = [[one] if isinstance(one, str) else one for one in (given if is_batch else [given])]
    if not all(isinstance(prompt, list) and {*map(type, prompt)} <= {str, int} for prompt in prompts):
        raise invalid("prompt", f"is {reprlib.repr(given)}; give text, a list of token ids, or a list of either.")
    return prompts
