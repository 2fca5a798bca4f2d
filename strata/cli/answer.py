"""One answer on the screen: its text as it comes, or a JSON object, and then a line of speeds."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

from strata import Choice, Completion, Engine, Finish, Request, Update
from strata.cli import terminal
from strata.cli.reply import ReplyReader
from strata.verify.recorder import Recorder
from strata.vision.image import Image


@dataclass(frozen=True, slots=True)
class Answerer:
    """Answers any prompt with the other settings of `request`. `raw` prompts did not go through the chat template."""

    engine: Engine
    request: Request
    as_json: bool
    list_tokens: bool
    raw: bool
    recorder: Recorder | None = None
    display: Callable[[], AbstractContextManager[Callable[[str], None]]] = terminal.writing_line

    def answer(self, prompt: list[int], images: Sequence[Image] = (), updates: list[Update] | None = None) -> None:
        """Show the answer to `prompt`. Its updates are added to `updates`, so that they outlive a Ctrl-C."""
        updates = [] if updates is None else updates
        request = replace(self.request, prompt=prompt, images=images)
        if self.recorder:
            with self.recorder.recording(prompt, request) as stream:
                self._show(prompt, stream, updates)
        else:
            self._show(prompt, self.engine.stream(request), updates)

    def _show(self, prompt: list[int], stream: Iterator[Update], updates: list[Update]) -> None:
        hits, misses = self.engine.expert_uses()
        reply = None if self.raw else ReplyReader(self.engine, self.request, prompt)
        if reply and not reply.has_channels:  # only their headers are hard to read as the model writes them
            reply = None
        texts = []
        with self.display() as show:
            for update in stream:
                updates.append(update)
                texts.append(reply.take(update) if reply else update.text)
                if not self.as_json:
                    show(texts[-1])
        completion = Completion.gather(updates)
        if self.as_json:
            terminal.write(json.dumps(self._record(prompt, completion, "".join(texts))) + "\n")
        elif self.list_tokens:
            terminal.write("".join(f"\n{self._token_line(choice)}" for choice in completion.choices) + "\n")
        all_hits, all_misses = self.engine.expert_uses()
        terminal.note(self._speeds(completion.finish, all_hits - hits, all_misses - misses))

    def _record(self, prompt: list[int], completion: Completion, text: str) -> dict[str, object]:
        return {
            "text": text,
            "token_ids": completion.token_ids,
            "logprobs": [
                self._token_record(choice.token, choice.logprob)
                | {"top_logprobs": [self._token_record(*other) for other in choice.alternatives]}
                for choice in completion.choices
            ],
            "finish_reason": completion.finish.reason,
            "timings": completion.finish.timings.record(),
            "seed": completion.finish.seed,
            "prompt_token_ids": prompt,
            "system_fingerprint": self.engine.fingerprint,
        }

    def _token_record(self, token: int, logprob: float) -> dict[str, object]:
        return {"id": token, "token": self._token_text(token), "logprob": logprob}

    def _token_line(self, choice: Choice) -> str:
        others = "  ".join(f"{self._token_text(token)!r} {logprob:.4f}" for token, logprob in choice.alternatives)
        return f"{choice.token:>6} {self._token_text(choice.token)!r:<16} {choice.logprob:>8.4f}    {others}".rstrip()

    def _token_text(self, token: int) -> str:
        """A model's head may have more rows than its tokenizer has tokens."""
        return self.engine.tokenizer.decode([token]) if token < self.engine.tokenizer.size else ""

    def _speeds(self, finish: Finish, hits: int, misses: int) -> str:
        timings, sampling = finish.timings, self.request.sampling or self.engine.sampling
        parts = [
            f"prompt {_speed(timings.prompt_n, timings.prompt_per_second)}",
            f"answer {_speed(timings.predicted_n, timings.predicted_per_second)}",
            self.engine.device,
        ]
        if timings.cache_n:
            parts[0] += f", {timings.cache_n} reused"
        if timings.draft_n:
            parts[1] += f", {timings.draft_n_accepted} of {timings.draft_n} drafts kept"
        if sampling.temperature and sampling.seed is None:
            parts.append(f"seed {finish.seed}")
        if misses:
            parts.append(f"expert cache {hits / (hits + misses):.1%} hits")
        if finish.reason == "length" and timings.predicted_n != self.request.max_new:
            parts.append(f"cut short: the context of {self.engine.plan.max_context} tokens is full")
        return " | ".join(parts)


def _speed(tokens: int, per_second: float | None) -> str:
    return f"{tokens} {'token' if tokens == 1 else 'tokens'}" + (f", {per_second:.1f}/s" if per_second else "")
