"""What OpenAI's completions and chat completions have in common."""

from abc import abstractmethod
from collections.abc import Callable, Iterable
from typing import ClassVar, TypeVar

from strata.ops import Choice
from strata.serve.answer import Answer
from strata.serve.body import Fields
from strata.serve.encoding import Json, sse_data
from strata.serve.errors import invalid
from strata.serve.fields import Alternatives, GenerationBody
from strata.serve.handler import Reply
from strata.serve.model import ServedModel
from strata.text.stream import Piece

FINISH_REASONS = {"turn": "stop", "word": "stop", "calls": "tool_calls", "length": "length"}


class StreamOptions(Fields):
    include_usage: bool = False


class ChoicesBody(GenerationBody):
    stream_options: StreamOptions = StreamOptions()
    prompt_logprobs: Alternatives | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    def _logprob_options(self, alternatives: int) -> Json:
        """The options that list `alternatives` beside each token, and that serve `prompt_logprobs` too."""
        if self.prompt_logprobs is None:
            return {"logprobs": alternatives}
        if self.stream:
            raise invalid("prompt_logprobs", "cannot be streamed. Leave out that or stream.")
        return {"logprobs": max(alternatives, self.prompt_logprobs), "logits": True, "echo": True}


def token_entry(model: ServedModel, token: int, logprob: float) -> Json:
    data = model.token_bytes(token)
    return {"token": data.decode(errors="replace"), "logprob": logprob, "bytes": list(data)}


def chosen_entry(answer: Answer, piece: Piece, entry: Callable[[int, float], Json]) -> Json:
    """A chosen token with its alternatives and the allowed tokens, each of which `entry` describes."""
    choice = answer.choices[piece.position]
    top = [entry(*other) for other in dict([*choice.alternatives, *choice.named]).items()]
    return entry(choice.token, choice.logprob) | {"token": piece.text, "top_logprobs": top}


Body = TypeVar("Body", bound=ChoicesBody)


class ChoicesReply(Reply[Body]):
    """A reply with a list of `choices`. Its `timings` are the first one's."""

    objects: ClassVar[tuple[str, str]]  # the `object` of a whole reply, and of a chunk

    @abstractmethod
    def choice(self, answer: Answer) -> Json:
        """The keys of a finished answer's choice that depend on the route."""

    def whole(self) -> Json:
        choices = [self.choice(answer) | self.outcome(answer) for answer in self.answers]
        return self.envelope(choices) | {"usage": self._usage(), "timings": self.answers[0].timings.record()}

    def on_end(self) -> Iterable[bytes]:
        if self.body.stream_options.include_usage:
            yield sse_data(self.envelope([]) | {"usage": self._usage(), "timings": self.answers[0].timings.record()})
        yield b"data: [DONE]\n\n"

    def envelope(self, choices: list[Json]) -> Json:
        kind = self.objects[1 if self.body.stream else 0]
        return {"id": self.id, "object": kind, "created": self.created, **self.provenance(), "choices": choices}

    def chunk(self, answer: Answer, keys: Json, **beside: object) -> bytes:
        choice = {"index": answer.index, "logprobs": None, "finish_reason": None, **keys}
        return sse_data(self.envelope([choice]) | beside)

    def last_chunk(self, answer: Answer, keys: Json) -> Json:
        choice = {"logprobs": None, **keys, **self.outcome(answer)}
        return self.envelope([choice]) | {"timings": answer.timings.record()}

    def outcome(self, answer: Answer) -> Json:
        keys: Json = {"index": answer.index, "finish_reason": FINISH_REASONS[answer.ending], "seed": answer.seed}
        if self.body.return_token_ids:
            keys["token_ids"] = [choice.token for choice in answer.choices]
        return keys

    def prompt_logprobs(self, answer: Answer) -> Json:
        """As in vLLM: for each token of the prompt but the first, it and the likeliest ones, by id."""
        if (count := self.body.prompt_logprobs) is None:
            return {}
        scores = [choice and self._ranked(choice, count) for choice in answer.prompt_logprobs.choices]
        return {"prompt_logprobs": [None, *scores]}

    def _ranked(self, choice: Choice, count: int) -> Json:
        ranks = {token: rank for rank, (token, _) in enumerate(choice.alternatives, 1)}
        return {
            str(token): {
                "logprob": logprob,
                "rank": ranks.get(token),
                "decoded_token": self.model.token_bytes(token).decode(errors="replace"),
            }
            for token, logprob in [(choice.token, choice.logprob), *choice.alternatives[:count]]
        }

    def _usage(self) -> Json:
        firsts = self.answers[:: self.body.n]
        prompt = sum(len(answer.prompt) for answer in firsts)
        completion = sum(len(answer.choices) for answer in self.answers)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(answer.timings.cache_n for answer in firsts)},
        }
