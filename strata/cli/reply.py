"""A chat model's reply, with its reasoning told apart from its answer."""

from strata import Engine, Request, Update
from strata.text.dialect import Dialect
from strata.text.parsing.pending import Event
from strata.text.reply import ReplyParser
from strata.text.stream import Piece, PieceStream


class ReplyReader:
    """Parses the reply to a prompt that the chat template wrote, and keeps its `reasoning` and its `content`."""

    def __init__(self, engine: Engine, request: Request, prompt: list[int]) -> None:
        tokenizer = engine.tokenizer
        dialect = Dialect.of(engine.template.source, tokenizer)
        self.reasoning = ""
        self.content = ""
        self.has_channels = bool(dialect.reasoning and dialect.reasoning.labels)
        self._in_reasoning = False
        self._parser = ReplyParser(dialect, dialect.thinking_after(prompt, tokenizer), {})
        stops, end_ids = request.end_strings(tokenizer.stop_strings), request.end_ids(tokenizer.stop_ids)
        self._stream = PieceStream(tokenizer, stops, end_ids)

    def take(self, update: Update) -> str:
        """The text that an update adds, with <think> tags in place of the model's own markup."""
        text = self._parse(self._stream.push(update.choice.token)) if update.choice else ""
        return text + self.flush() if update.finish else text

    def flush(self) -> str:
        """End the reply, and return the text that was held back."""
        return self._parse(self._stream.flush()) + "".join(map(self._keep, self._parser.flush()))

    def _parse(self, pieces: list[Piece]) -> str:
        return "".join(self._keep(event) for piece in pieces for event in self._parser.push(piece))

    def _keep(self, event: Event) -> str:
        is_reasoning = event.kind == "reasoning"
        if is_reasoning:
            self.reasoning += event.text
        else:
            self.content += event.text
        if not event.text or is_reasoning == self._in_reasoning:
            return event.text
        self._in_reasoning = is_reasoning
        return ("<think>\n" if is_reasoning else "\n</think>\n\n") + event.text
