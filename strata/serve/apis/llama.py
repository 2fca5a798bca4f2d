"""llama-server's /completion and /infill."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from functools import partial
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from strata.serve.answer import Answer, PartChange
from strata.serve.apis.openai import chosen_entry, token_entry
from strata.serve.body import Fields, Integer, Items, Number, aliased, text_as
from strata.serve.encoding import Json, sse_data
from strata.serve.errors import invalid
from strata.serve.fields import Alternatives, Biases, GenerationBody, bias_pairs, raw_prompts
from strata.serve.handler import Reply
from strata.serve.model import ServedModel
from strata.serve.request import GenerationRequest, RawPrompt
from strata.text.infill import Gap
from strata.text.stream import Piece

_STOP_TYPES = {"turn": "eos", "word": "word", "length": "limit"}


class CompletionBody(GenerationBody):
    prompt: Any
    logit_bias: Annotated[Biases, BeforeValidator(partial(bias_pairs, digits_are_text=True))] = []
    n_probs: Alternatives = aliased("n_probs", "logprobs", default=0)
    post_sampling_probs: bool = False
    return_tokens: bool = False

    def to_request(self) -> GenerationRequest:
        if self.post_sampling_probs and self.n_probs:
            raise invalid("post_sampling_probs", "is not supported. Leave it out to get the model's own logprobs.")
        max_new = self.max_new if self.max_new >= 0 else None
        return self._generation_request(self._prompts(), "prompt", max_new=max_new, logprobs=self.n_probs)

    def _prompts(self) -> Sequence[RawPrompt | Gap]:
        return raw_prompts(self.prompt)


class Completion(Reply[CompletionBody]):
    body_type: type[CompletionBody] = CompletionBody

    def __init__(self, model: ServedModel, path: str, body: bytes) -> None:
        super().__init__(model, path, body)
        self._prompt_texts: dict[int, str] = {}  # by the prompt's place in the request

    def whole(self) -> Json | list[Json]:
        replies = [self._fragment(answer, answer.pieces("content")) | self._outcome(answer) for answer in self.answers]
        return replies if len(replies) > 1 else replies[0]

    def on_progress(self, answer: Answer, report: Json) -> bytes:
        return sse_data(self._fragment(answer, []) | report)

    def on_change(self, answer: Answer, change: PartChange) -> Iterable[bytes]:
        if change.kind == "text":
            yield sse_data(self._fragment(answer, change.pieces))

    def on_finish(self, answer: Answer) -> Iterable[bytes]:
        yield sse_data(self._fragment(answer, []) | self._outcome(answer))

    def _fragment(self, answer: Answer, pieces: Sequence[Piece]) -> Json:
        fragment = {
            "index": answer.index,
            "content": "".join(piece.text for piece in pieces),
            "tokens": [piece.token for piece in pieces] if self.body.return_tokens or self.body.stream else [],
            "stop": False,
        }
        if self.body.n_probs or self.body.allowed_token_ids:
            fragment["completion_probabilities"] = [chosen_entry(answer, piece, self._token) for piece in pieces]
        return fragment

    def _token(self, token: int, logprob: float) -> Json:
        return {"id": token} | token_entry(self.model, token, logprob)

    def _prompt_text(self, answer: Answer) -> str:
        if (place := answer.index // self.body.n) not in self._prompt_texts:
            self._prompt_texts[place] = self.model.text_of(answer.prompt)
        return self._prompt_texts[place]

    def _outcome(self, answer: Answer) -> Json:
        request = answer.request
        assert request.sampling
        limits = {"n_predict": -1 if request.max_new is None else request.max_new, "stop": request.stop}
        return self.provenance() | {
            "seed": answer.seed,
            "stop": True,
            "stop_type": _STOP_TYPES[answer.ending],
            "stopping_word": answer.stop_word or "",
            "prompt": self._prompt_text(answer),
            "tokens_evaluated": len(answer.prompt),
            "tokens_cached": answer.timings.cache_n,
            "tokens_predicted": len(answer.choices),
            "truncated": False,
            "generation_settings": asdict(request.sampling) | limits | {"n_probs": self.body.n_probs},
            "timings": answer.timings.record(),
        }


def _without_infill(stages: list[str]) -> list[str]:
    return [stage for stage in stages if stage not in ("infill", "i")]


class ExtraFile(Fields):
    text: str
    filename: str = "snippet"


class InfillBody(CompletionBody):
    input_prefix: str
    input_suffix: str
    input_extra: Items[ExtraFile] = []
    prompt: str = ""  # follows the prefix
    n_indent: Annotated[Integer, Field(ge=0, le=2**16)] = 0
    # Editors always send these two. No answer may depend on the clock, and the sampler has no `infill` stage.
    t_max_predict_ms: Number = 0
    samplers: Annotated[Items[str], text_as(list), AfterValidator(_without_infill)] = []

    def to_request(self) -> GenerationRequest:
        if self.n_indent and self.stream:
            raise invalid("n_indent", "cannot be streamed. Leave out that or stream.")
        return super().to_request()

    def _prompts(self) -> Sequence[RawPrompt | Gap]:
        files = [(file.filename, file.text) for file in self.input_extra]
        return [Gap(prefix=self.input_prefix + self.prompt, suffix=self.input_suffix, files=files)]


class Infill(Completion):
    body_type = InfillBody
    body: InfillBody

    def _fragment(self, answer: Answer, pieces: Sequence[Piece]) -> Json:
        """With `n_indent`, the answer ends before the first new line that is indented less."""
        text = "".join(piece.text for piece in pieces)
        if indent := self.body.n_indent:
            outdented = re.search(rf"\r?\n[ \t]{{0,{indent - 1}}}\S", text)
            pieces = _first_characters(pieces, outdented.start()) if outdented else pieces
        return super()._fragment(answer, pieces)


def _first_characters(pieces: Sequence[Piece], count: int) -> list[Piece]:
    kept = []
    for piece in pieces:
        if count > 0:
            kept.append(piece._replace(text=piece.text[:count]))
        count -= len(piece.text)
    return kept
