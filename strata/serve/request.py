"""The one request model. Every API is translated into it, and nothing below it knows which was called."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, Literal

from strata.engine.requests import Request
from strata.text.infill import Gap
from strata.text.json_values import Schema
from strata.vision.image import Image

RawPrompt = Sequence[str | int]  # token ids, and text in which control tokens may be spelled out


@dataclass(frozen=True, slots=True, kw_only=True)
class ToolGrammar:
    """What a custom tool's free text must match."""

    syntax: Literal["lark", "regex"]
    definition: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Tool:
    """A function. A custom tool, which takes free text, is a function with one string parameter, `input`.

    strict   its arguments must fit `parameters`, even where the call is optional
    grammar  of a custom tool's `input`, which must match it in every call
    """

    name: str
    description: str = ""
    parameters: Schema = field(default_factory=dict)
    strict: bool = False
    grammar: ToolGrammar | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Call:
    """A call in an earlier turn. `arguments` is as the client sent it: a mapping, or JSON that may be cut short."""

    id: str
    name: str
    arguments: object


@dataclass(slots=True, eq=False)
class Attachment:
    """A part of a message that is not text. `ImageReader` gives it its `image`, or else the `reason` for a note.

    kind    what the client calls it
    source  of an image, as the client sent it: a data: URL, base64, or anything else. None if it is no image
    """

    kind: str
    source: str | None = None
    image: Image | None = None
    reason: str = "only text can be read"

    def __str__(self) -> str:
        """The note, by which the model can say that something was left out."""
        return f"[{self.kind[:64]} left out: {self.reason}]"


Parts = Sequence[str | Attachment]


def joined(parts: Iterable[str | Attachment]) -> str:
    """The parts' texts on lines of their own, with a note in place of each attachment."""
    return "\n".join(filter(None, map(str, parts)))


@dataclass(slots=True, kw_only=True)
class Turn:
    role: Literal["system", "user", "assistant", "tool"]
    content: Parts = ()
    name: str = ""  # of the speaker, or of the tool
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)
    call_id: str = ""  # of the call that a tool's turn answers

    @property
    def text(self) -> str:
        return joined(self.content)

    @property
    def attachments(self) -> list[Attachment]:
        return [part for part in self.content if isinstance(part, Attachment)]


@dataclass(frozen=True, slots=True, kw_only=True)
class Conversation:
    """A prompt that goes through the chat template, and whose reply is parsed.

    notes          lines for the end of the system message, for fields that can only reach the model as text
    must_call      True: some tool; a name: that tool
    allowed_tools  the names that may be called, though the prompt shows all `tools`. None: all of them
    ending         "answer" opens the assistant's turn, "continue" goes on with the last turn, and "none" does neither
    effort         "off", "low", "medium" or "high". None leaves it to the template
    variables      for the template; they override `effort`
    """

    turns: Sequence[Turn]
    notes: Sequence[str] = ()
    tools: Sequence[Tool] = ()
    must_call: bool | str = False
    allowed_tools: Sequence[str] | None = None
    many_calls: bool = True
    ending: Literal["answer", "continue", "none"] = "answer"
    effort: str | None = None
    thinking_budget: int | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)
    attachments: Sequence[Attachment] = field(init=False)  # of all turns

    def __post_init__(self) -> None:
        object.__setattr__(self, "attachments", [attachment for turn in self.turns for attachment in turn.attachments])

    def new_question(self) -> Turn | None:
        """The user's turn that is to be answered now, which its sender can still edit.

        There is none within a tool loop, where agents put a result's attachments in a user's turn after it.
        """
        turns = self._dialogue()
        roles = [turn.role for turn in turns[-2:]]
        return turns[-1] if roles[-1:] == ["user"] and "tool" not in roles else None

    def new_results(self) -> list[Turn]:
        """The tools' results that it ends with. Once anything follows them, they are history."""
        return [*takewhile(lambda turn: turn.role == "tool", reversed(self._dialogue()))][::-1]

    def is_first_request(self) -> bool:
        return all(turn.role == "user" for turn in self._dialogue())

    def _dialogue(self) -> list[Turn]:
        """Without system turns, and without the start of an answer that is to be continued."""
        turns = [turn for turn in self.turns if turn.role != "system"]
        if turns and turns[-1].role == "assistant" and not turns[-1].calls:
            turns.pop()
        return turns


@dataclass(frozen=True, slots=True, kw_only=True)
class GenerationRequest:
    """`n` answers to each of `prompts`.

    prompt_field  what the API calls the prompt, for errors
    options       what each answer's `Request` starts from. Its `logits` asks for the prompt's log-probabilities
    sampling      the fields of `Sampling` that the client gave
    text_biases   logit biases for every token of a text
    add_bos       whether raw text gets the special tokens that the model's file asks for
    echo          the reply repeats the prompt's tokens for each answer
    schema, gbnf  what the answer must be: JSON of this schema, or a sentence of this grammar
    regex         or text that matches this as a whole
    choices       or one of these strings. At most one of these four is given
    bad_words     strings that the answer must not contain
    extra_keys    the body's keys that the route has no field for
    """

    prompts: Sequence[RawPrompt | Gap | Conversation]
    prompt_field: str
    n: int = 1
    options: Request = field(default_factory=lambda: Request(prompt=""))
    sampling: Mapping[str, Any] = field(default_factory=dict)
    text_biases: Sequence[tuple[str, float]] = ()
    add_bos: bool = True
    echo: bool = False
    schema: Schema | None = None
    gbnf: str | None = None
    regex: str | None = None
    choices: Sequence[str] = ()
    bad_words: Sequence[str] = ()
    extra_keys: Collection[str] = ()

    @property
    def conversation(self) -> Conversation | None:
        """A conversation is always a request's only prompt."""
        return self.prompts[0] if isinstance(self.prompts[0], Conversation) else None

    @property
    def has_format(self) -> bool:
        return bool(self.choices) or (self.schema, self.gbnf, self.regex) != (None, None, None)
