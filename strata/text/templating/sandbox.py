"""Rendering of untrusted templates within limits of time and memory.

Jinja's sandbox keeps a template away from Python, but limits no resource: `'x'.ljust(10**11)`, `9 ** 9 ** 9` and
three nested loops all pass it. No list of such tricks is complete, so templates run in a child process that has limits.
"""

import json
from collections.abc import Mapping

from strata.errors import ModelError, RequestError, one_line
from strata.text.tokenizer import require_unicode
from strata.text.worker import WorkerPool

SECONDS = 5.0
MEBIBYTES = 512
WITHOUT_TEMPLATE = "Use --raw with `strata run`, or give `strata serve` a --chat-template-file that works."


class Sandbox:
    """Renders the templates of one model file."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._workers = WorkerPool("templating/render_worker.py")

    def render(self, template: str, variables: Mapping[str, object]) -> str:
        """The template's output for `variables`, which must be JSON data."""
        request = json.dumps([template, variables], ensure_ascii=False)
        require_unicode(request)
        outcome, text = self._workers.ask(request, SECONDS, MEBIBYTES)
        if outcome == "died":
            raise ModelError(
                f"The process that renders the chat template of {self._source} {text}. "
                "Try again; if it recurs, check the free memory and reinstall Strata."
            )
        if outcome == "refused":
            raise RequestError(f"The model's chat template does not accept this conversation: {one_line(text)}")
        if outcome in ("broken", "timeout"):
            raise ModelError(f"The chat template in {self._source} {one_line(text)}. {WITHOUT_TEMPLATE}")
        return text
