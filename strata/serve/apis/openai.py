"""What OpenAI's completions and chat completions have in common."""

from abc import abstractmethod
from collections.abc import Iterable
from typing import ClassVar, TypeVar

from strata.ops import Choice
from strata.serve.answer import Answer
from strata.serve.body import Fields
from strata.serve.errors import invalid
from strata.serve.fields import Alternatives, Generation
from strata.serve.handler import Reply
from strata.serve.model import ServedModel
from strata.serve.wire import Json, data_frame

FINISH_REASONS = {"turn": "stop", "word": "stop", "calls": "tool_calls", "length": "length"}


class StreamOptions(Fields):
    include_usage: bool = False


class ChoicesBody(Generation):
    stream_options: StreamOptions = StreamOptions()
    prompt_logprobs: Alternatives | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    def _scoring(self, alternatives: int) -> Json:
        """The fields of an order that lists `alternatives` beside each token, and meets `prompt_logprobs` too."""
        if self.prompt_logprobs is None:
            return {"logprobs": alternatives}
        if self.stream:
            raise invalid("prompt_logprobs", "cannot be streamed. Leave out that or stream.")
        return {"logprobs": max(alternatives, self.prompt_logprobs), "score_prompt": True, "echo": True}


def token_entry(model: ServedModel, token: int, logprob: float) -> Json:
    spelling = model.spelling(token)
    return {"token": spelling.decode(errors="replace"), "logprob": logprob, "bytes": list(spelling)}


Body = TypeVar("Body", bound=ChoicesBody)


class ChoicesReply(Reply[Body]):
    """A reply with a list of `choices`. Its `timings` are the first one's."""

    objects: ClassVar[tuple[str, str]]  # what a whole reply and a chunk are called

    @abstractmethod
    def choice(self, answer: Answer) -> Json:
        """A whole answer's own keys."""

    def whole(self) -> Json:
        choices = [self.choice(answer) | self.outcome(answer) for answer in self.answers]
        return self.envelope(choices) | {"usage": self._usage(), "timings": self.answers[0].timings.record()}

    def on_end(self) -> Iterable[bytes]:
        if self.body.stream_options.include_usage:
            yield data_frame(self.envelope([]) | {"usage": self._usage(), "timings": self.answers[0].timings.record()})
        yield b"data: [DONE]\n\n"

    def envelope(self, choices: list[Json]) -> Json:
        kind = self.objects[self.body.stream]
        return {"id": self.id, "object": kind, "created": self.created, **self.provenance(), "choices": choices}

    def chunk(self, answer: Answer, keys: Json) -> bytes:
        return data_frame(self.envelope([{"index": answer.index, "logprobs": None, "finish_reason": None, **keys}]))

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
        scores = [choice and self._ranked(choice, count) for choice in answer.scores.choices]
        return {"prompt_logprobs": [None, *scores]}

    def _ranked(self, choice: Choice, count: int) -> Json:
        ranks = {token: rank for rank, (token, _) in enumerate(choice.alternatives, 1)}
        return {
            str(token): {
                "logprob": logprob,
                "rank": ranks.get(token),
                "decoded_token": self.model.spelling(token).decode(errors="replace"),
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
