"""OpenAI's /v1/completions: a raw prompt, as text or token ids."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from strata.ops import Choice
from strata.serve.answer import Answer, Step
from strata.serve.apis.openai import ChoicesBody, ChoicesReply
from strata.serve.fields import Alternatives, raw_prompts
from strata.serve.request import GenerationRequest
from strata.serve.wire import Json, data_frame
from strata.text.stream import Piece, PieceStream


class CompletionsBody(ChoicesBody):
    prompt: Any
    logprobs: Alternatives | None = None
    echo: bool = False

    def order(self) -> GenerationRequest:
        own = {"echo": self.echo or self.return_token_ids, "score_prompt": self.echo and self.logprobs is not None}
        return self._order(
            raw_prompts(self.prompt),
            "prompt",
            max_new=0 if self.echo and self.max_new == 0 else None,
            **own | self._scoring(self.logprobs or 0),
        )


class Completions(ChoicesReply[CompletionsBody]):
    body_type = CompletionsBody
    id_prefix = "cmpl-"
    objects = ("text_completion", "text_completion")

    def order(self) -> GenerationRequest:
        self._offsets: Counter[int] = Counter()  # characters written, by answer
        return self.body.order()

    def choice(self, answer: Answer) -> Json:
        return self._share(answer, answer.pieces("content")) | self.prompt_logprobs(answer)

    def outcome(self, answer: Answer) -> Json:
        return super().outcome(answer) | ({"prompt_token_ids": answer.prompt} if self.body.return_token_ids else {})

    def on_step(self, answer: Answer, step: Step) -> Iterable[bytes]:
        if step.text or (step.pieces and self.body.logprobs is not None):
            yield self.chunk(answer, self._share(answer, step.pieces))

    def on_finish(self, answer: Answer) -> Iterable[bytes]:
        yield data_frame(self.last_chunk(answer, self._share(answer, [])))

    def _share(self, answer: Answer, pieces: Sequence[Piece]) -> Json:
        """The next tokens of an answer, after its prompt if that is to be echoed and has not been."""
        tokens: list[tuple[int, str, Choice | None]] = []
        if self.body.echo and answer.index not in self._offsets:
            scores = dict(enumerate(answer.scores.choices, 1))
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
        if self.body.return_tokens_as_token_ids or not (spelling := self.model.spelling(token)):
            return f"token_id:{token}"
        try:
            return spelling.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)
