"""llama-server's routes: /completion, /tokenize, /detokenize and /apply-template."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict
from functools import partial
from typing import Annotated, Any

from pydantic import BeforeValidator

from strata.serve.answer import Answer, PartChange
from strata.serve.apis.chat import ChatBody
from strata.serve.apis.openai import chosen_entry, token_entry
from strata.serve.body import Body, Integer, Items, aliased
from strata.serve.encoding import Json, sse_data
from strata.serve.errors import invalid
from strata.serve.fields import Alternatives, Biases, GenerationBody, bias_pairs, raw_prompts
from strata.serve.handler import Reply
from strata.serve.model import ServedModel
from strata.serve.request import GenerationRequest
from strata.text.stream import Piece

MAX_PIECES_BYTES = 2**20  # of the text for /tokenize to list the pieces of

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
        return self._generation_request(raw_prompts(self.prompt), "prompt", max_new=max_new, logprobs=self.n_probs)


class Completion(Reply[CompletionBody]):
    body_type = CompletionBody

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
            self._prompt_texts[place] = _text(self.model, answer.prompt)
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


class TokenizeBody(Body):
    content: str = aliased("content", "prompt", default="")
    add_special: bool = aliased("add_special", "add_special_tokens", default=False)
    parse_special: bool = True
    with_pieces: bool = False
    messages: Any = None  # as in vLLM: a chat, in place of the text


class DetokenizeBody(Body):
    tokens: Items[Integer] = []


def tokenize(model: ServedModel, body: bytes) -> Json:
    given = TokenizeBody.read(body)
    if given.with_pieces and len(given.content.encode()) > MAX_PIECES_BYTES:
        raise invalid("with_pieces", f"takes a text of {MAX_PIECES_BYTES:,} bytes at most. Send it in parts.")
    if given.messages is None:
        model.check_size(len(given.content), "content")
        ids = model.tokenizer.encode(given.content, special=given.parse_special, add_bos=given.add_special)
    else:
        ids = model.encode(ChatBody.read(body).conversation()).ids
    if not given.with_pieces:
        return {"tokens": ids}
    entries = {token: {"id": token, "piece": _piece(model.token_bytes(token))} for token in set(ids)}
    return {"tokens": [entries[token] for token in ids]}


def detokenize(model: ServedModel, body: bytes) -> Json:
    ids = DetokenizeBody.read(body).tokens
    model.check_size(len(ids), "tokens")
    model.check_ids("tokens", ids)
    return dict.fromkeys(("content", "prompt"), _text(model, ids))  # llama-server's key, and vLLM's


def apply_template(model: ServedModel, body: bytes) -> Json:
    return {"prompt": model.render(ChatBody.read(body).conversation())}


def _text(model: ServedModel, ids: Iterable[int]) -> str:
    return b"".join(map(model.token_bytes, ids)).decode(errors="replace")


def _piece(data: bytes) -> str | list[int]:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return list(data)
