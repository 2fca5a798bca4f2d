"""OpenAI's /v1/completions: a raw prompt, as text or token ids."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from strata.ops import Choice
from strata.serve.answer import Answer, PartChange
from strata.serve.apis.openai import ChoicesBody, ChoicesReply
from strata.serve.encoding import Json, sse_data
from strata.serve.errors import invalid
from strata.serve.fields import Alternatives, raw_prompts
from strata.serve.model import ServedModel
from strata.serve.request import GenerationRequest, RawPrompt
from strata.text.infill import Gap
from strata.text.stream import Piece, PieceStream


class CompletionsBody(ChoicesBody):
    prompt: Any
    logprobs: Alternatives | None = None
    echo: bool = False
    suffix: str = ""

    def to_request(self) -> GenerationRequest:
        options: Json = {"echo": self.echo or self.return_token_ids, "logits": self.echo and self.logprobs is not None}
        options |= self._logprob_options(self.logprobs or 0)
        if self.echo and self.max_new == 0:
            options["max_new"] = 0
        prompts = raw_prompts(self.prompt)
        return self._generation_request([*map(self._gap, prompts)] if self.suffix else prompts, "prompt", **options)

    def _gap(self, prompt: RawPrompt) -> Gap:
        if self.echo:
            raise invalid("suffix", "cannot be used with echo. Keep one of them.")
        if not all(isinstance(item, str) for item in prompt):
            raise invalid("suffix", "needs a prompt of text, and not of token ids.")
        return Gap(prefix="".join(map(str, prompt)), suffix=self.suffix)


class Completions(ChoicesReply[CompletionsBody]):
    body_type = CompletionsBody
    id_prefix = "cmpl-"
    objects = ("text_completion", "text_completion")

    def __init__(self, model: ServedModel, path: str, body: bytes) -> None:
        super().__init__(model, path, body)
        self._offsets: Counter[int] = Counter()  # characters written, by answer

    def choice(self, answer: Answer) -> Json:
        return self._fragment(answer, answer.pieces("content")) | self.prompt_logprobs(answer)

    def outcome(self, answer: Answer) -> Json:
        return super().outcome(answer) | ({"prompt_token_ids": answer.prompt} if self.body.return_token_ids else {})

    def on_progress(self, answer: Answer, report: Json) -> bytes:
        return self.chunk(answer, {"text": ""}, **report)

    def on_change(self, answer: Answer, change: PartChange) -> Iterable[bytes]:
        if change.text or (change.pieces and self.body.logprobs is not None):
            yield self.chunk(answer, self._fragment(answer, change.pieces))

    def on_finish(self, answer: Answer) -> Iterable[bytes]:
        yield sse_data(self.last_chunk(answer, self._fragment(answer, [])))

    def _fragment(self, answer: Answer, pieces: Sequence[Piece]) -> Json:
        """The next tokens of an answer, after its prompt if that is to be echoed and has not been."""
        tokens: list[tuple[int, str, Choice | None]] = []
        if self.body.echo and answer.index not in self._offsets:
            scores = dict(enumerate(answer.prompt_logprobs.choices, 1))
            tokens += [(piece.token, piece.text, scores.get(piece.position)) for piece in self._echo(answer.prompt)]
        tokens += [(piece.token, piece.text, answer.choices[piece.position]) for piece in pieces]
        offsets = [self._offsets[answer.index]]
        for _, text, _ in tokens:
            offsets.append(offsets[-1] + len(text))
        self._offsets[answer.index] = offsets.pop()
        logprobs = None
        if self.body.logprobs is not None:
            logprobs = {
                "tokens": [self._label(token) for token, _, _ in tokens],
                "token_logprobs": [choice and choice.logprob for _, _, choice in tokens],
                "top_logprobs": [choice and self._top(choice) for _, _, choice in tokens],
                "text_offset": offsets,
            }
        return {"text": "".join(text for _, text, _ in tokens), "logprobs": logprobs}

    def _echo(self, prompt: list[int]) -> Iterable[Piece]:
        """Unlike a reply, a prompt shows its control tokens."""
        tokenizer = self.model.tokenizer
        stream = PieceStream(tokenizer, end_ids=tokenizer.control_ids)
        for piece in [*(piece for token in prompt for piece in stream.push(token)), *stream.flush()]:
            yield piece._replace(text=tokenizer.decode([piece.token])) if piece.outside else piece

    def _top(self, choice: Choice) -> dict[str, float]:
        """The likeliest tokens, the named ones and the chosen one, none of them renormalised."""
        top: dict[str, float] = {}
        likeliest = choice.alternatives[: self.body.logprobs]
        for token, logprob in dict([*likeliest, *choice.named, (choice.token, choice.logprob)]).items():
            label = self._label(token)
            top[f"token_id:{token}" if label in top else label] = logprob
        return top

    def _label(self, token: int) -> str:
        if self.body.return_tokens_as_token_ids or not (data := self.model.token_bytes(token)):
            return f"token_id:{token}"
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
