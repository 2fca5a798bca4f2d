"""What goes into the engine and what comes out."""

import reprlib
from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Literal, NoReturn, Protocol, get_args, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from strata import numerics
from strata.engine.sampling import Sampling
from strata.errors import RequestError, StrataError
from strata.ops import Choice
from strata.settings import checked
from strata.vision.image import Image

FinishReason = Literal["stop", "length", "cancelled", "error"]
Pooling = Literal["last", "mean", "first"]


@runtime_checkable
class Constraint(Protocol):
    """Restricts one request's tokens, as a grammar does. A RequestError from either method fails that request alone."""

    def masks(self, drafts: Sequence[int]) -> list[NDArray[np.int32] | None]:
        """The mask for the next token, and one after each draft, up to the first mask that forbids its draft.

        A mask has bit i % 32 of word i // 32 set if id i is allowed; None allows all. This changes no state.
        """

    def accept(self, token: int) -> None:
        """Take in the token that was chosen."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Request:
    """A prompt and how to answer it.

    prompt      token ids, or text to encode with no template, in which control tokens may be spelled out
    images      from `Engine.read_image`: one for each of the prompt's image placeholders, in order
    answered    the tokens of an answer that was cut short. It goes on after them, and `max_new` counts them
    max_new     None, or more than fits, means until the context is full; 0 only runs the prefill
    sampling    None takes the model's recommendation
    stop        strings that end the answer and are left out of it
    stop_ids    tokens that end the answer as the end of a turn does, even with `ignore_eos`
    ignore_eos  go on past the tokens that end a turn
    logprobs    how many of the likeliest tokens to report beside each chosen one
    logits      report the logits after every token, of the prompt and of the answer
    progress    report how much of the prompt has been read, after each step that reads some
    allowed     the only ids that may be chosen. Each choice then names them all, with their log-probabilities
    cache_prompt  whether the prefix cache is read and written
    cache_salt  requests with different salts share no cached prefix
    pooling     in place of an answer, report the last or the first of the prompt's hidden rows, or their mean
    """

    prompt: str | Sequence[int]
    images: Sequence[Image] = ()
    answered: Sequence[int] = ()
    max_new: int | None = None
    sampling: Sampling | None = None
    stop: Sequence[str] = ()
    stop_ids: Sequence[int] = ()
    ignore_eos: bool = False
    logprobs: int = 0
    logits: bool = False
    progress: bool = False
    allowed: Sequence[int] = ()
    constraint: Constraint | None = None
    cache_prompt: bool = True
    cache_salt: str = ""
    pooling: Pooling | None = None

    def __post_init__(self) -> None:
        checked("max_new", self.max_new, int | None, (0, 2**63 - 1), RequestError)
        checked("logprobs", self.logprobs, int, (0, numerics.MAX_ALTERNATIVES), RequestError)
        if not (isinstance(self.prompt, str) or _is_list(self.prompt)) or isinstance(self.prompt, Set):
            refuse("prompt", self.prompt, "text or a list of token ids")
        if not (_is_list(self.stop) and all(isinstance(stop, str) and stop for stop in self.stop)):
            refuse("stop", self.stop, "a list of strings, none of them empty")
        if not (isinstance(self.images, list | tuple) and all(isinstance(image, Image) for image in self.images)):
            refuse("images", self.images, "a list of strata.Image, which `engine.read_image` makes")
        for name in ("answered", "stop_ids", "allowed"):
            if not _is_list(ids := getattr(self, name)):
                refuse(name, ids, "a list of token ids")
        for name, kinds, expected in (
            ("sampling", Sampling | None, "a strata.Sampling"),
            ("constraint", Constraint | None, "a strata.Constraint, which has `masks` and `accept`"),
            ("cache_salt", str, "a string"),
            *((flag, int | np.bool_, "True or False") for flag in ("ignore_eos", "logits", "progress", "cache_prompt")),
        ):
            if not isinstance(value := getattr(self, name), kinds):
                refuse(name, value, expected)
        if self.pooling is not None and not (isinstance(self.pooling, str) and self.pooling in get_args(Pooling)):
            refuse("pooling", self.pooling, '"last", "mean" or "first"')
        if self.pooling and self.max_new:
            raise RequestError("A request with pooling gets no answer. Leave out max_new.")

    def end_ids(self, turn_ends: Iterable[int]) -> frozenset[int]:
        """Every token that ends the answer, given those that end the model's turn."""
        return frozenset(self.stop_ids).union(() if self.ignore_eos else turn_ends)

    def end_strings(self, turn_ends: Sequence[str]) -> Sequence[str]:
        """Every string that ends the answer, given those that end the model's turn."""
        return self.stop if self.ignore_eos else [*self.stop, *turn_ends]


@dataclass(frozen=True, slots=True, kw_only=True)
class Timings:
    """`prompt_ms` is the prefill, from the first step to the first chosen token, and `predicted_ms` the decoding.

    The prompt is `cache_n` tokens that were reused, and `prompt_n` that were computed. Drafts were verified in
    `draft_rounds` steps, and `accepted_by_position` counts the accepted ones by their place in the window.
    """

    prompt_n: int
    prompt_ms: float
    predicted_n: int
    predicted_ms: float
    cache_n: int = 0
    draft_n: int = 0
    draft_n_accepted: int = 0
    draft_rounds: int = 0
    accepted_by_position: tuple[int, ...] = ()

    def record(self) -> dict[str, float | None]:
        """The timings as JSON, with llama-server's keys."""
        record: dict[str, float | None] = {"cache_n": self.cache_n}
        for phase, count, milliseconds, per_second in (
            ("prompt", self.prompt_n, self.prompt_ms, self.prompt_per_second),
            ("predicted", self.predicted_n, self.predicted_ms, self.predicted_per_second),
        ):
            record |= {
                f"{phase}_n": count,
                f"{phase}_ms": milliseconds,
                f"{phase}_per_token_ms": per_second and 1000 / per_second,
                f"{phase}_per_second": per_second,
            }
        return record | ({"draft_n": self.draft_n, "draft_n_accepted": self.draft_n_accepted} if self.draft_n else {})

    @property
    def prompt_per_second(self) -> float | None:
        return 1000 * self.prompt_n / self.prompt_ms if self.prompt_ms else None

    @property
    def predicted_per_second(self) -> float | None:
        """Leaves out the first token, which the prefill yields."""
        return 1000 * (self.predicted_n - 1) / self.predicted_ms if self.predicted_n > 1 and self.predicted_ms else None


@dataclass(frozen=True, slots=True, kw_only=True)
class PromptProgress:
    """`processed` of the prompt's `total` tokens are read, `cache` of them from the prefix cache, after `time_ms`."""

    total: int
    cache: int = 0
    processed: int = 0
    time_ms: int = 0


@dataclass(frozen=True, slots=True, kw_only=True)
class Finish:
    reason: FinishReason
    seed: int
    timings: Timings
    error: StrataError | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Update:
    """One request's new output, with one token at most. Its last update, and only that, has a `finish`."""

    request_id: int
    choice: Choice | None = None
    text: str = ""
    logits: NDArray[np.float32] | None = None  # the next rows of [tokens, vocabulary]
    pooled: NDArray[np.float32] | None = None  # [width], in the last update of a request with `pooling`
    progress: PromptProgress | None = None
    finish: Finish | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Completion:
    """A whole answer. A token that ends the turn is the last of `choices`, and is not in `text`."""

    text: str
    choices: tuple[Choice, ...]
    logits: NDArray[np.float32] | None
    pooled: NDArray[np.float32] | None = None
    finish: Finish

    @property
    def token_ids(self) -> list[int]:
        return [choice.token for choice in self.choices]

    @classmethod
    def gather(cls, updates: Iterable[Update]) -> "Completion":
        """Join all of one request's updates."""
        seen = list(updates)
        logits = [update.logits for update in seen if update.logits is not None]
        assert seen[-1].finish is not None
        return cls(
            text="".join(update.text for update in seen),
            choices=tuple(update.choice for update in seen if update.choice is not None),
            logits=np.concatenate(logits) if logits else None,
            pooled=seen[-1].pooled,
            finish=seen[-1].finish,
        )


def refuse(name: str, value: object, expected: str) -> NoReturn:
    """Raise the error for a value of the wrong type."""
    raise RequestError(f"{name} is {' '.join(reprlib.repr(value).split())}; give {expected}.")


def _is_list(value: object) -> bool:
    """Tuples, ranges and one-dimensional arrays count as lists."""
    if isinstance(value, str | bytes | bytearray | Mapping):
        return False
    return isinstance(value, Collection) and getattr(value, "ndim", 1) == 1
