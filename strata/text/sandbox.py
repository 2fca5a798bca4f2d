"""Rendering of untrusted templates within limits of time and memory.

Jinja's sandbox keeps a template away from Python, but not from the machine: `'x'.ljust(10**11)`, `9 ** 9 ** 9` and
three nested loops all pass it. No list of such tricks is complete, so templates run in a child process that has limits.
"""

import contextlib
import json
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Mapping
from pathlib import Path

from strata.errors import ModelError, RequestError, one_line
from strata.text.tokenizer import require_unicode

SECONDS = 5.0
MEBIBYTES = 512


class Sandbox:
    """Renders the templates of one model file. The process starts on first use, and again if it has ended."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._lock = threading.Lock()
        self._renderer: _Renderer | None = None

    def render(self, template: str, variables: Mapping[str, object]) -> str:
        """The template's output for `variables`, which must be JSON data. Threads take turns."""
        request = json.dumps([template, variables], ensure_ascii=False)
        require_unicode(request)
        with self._lock:
            # A renderer is kept only once its call is over, so an interrupted call leaves no stale reply behind.
            renderer, self._renderer = self._renderer, None
            if renderer is None or not renderer.running:
                renderer = _Renderer()
            outcome, text = renderer.ask(request)
            self._renderer = renderer
        if outcome == "died":
            raise ModelError(
                f"The process that renders the chat template of {self._source} {text}. "
                "Try again; if it recurs, check the free memory and reinstall Strata, or use --raw."
            )
        if outcome == "refused":
            raise RequestError(f"The model's chat template does not accept this conversation: {one_line(text)}")
        if outcome == "broken":
            raise ModelError(
                f"The chat template in {self._source} {one_line(text)}. "
                "Use --raw to send a prompt without it, or use another file."
            )
        return text


class _Renderer:
    """A running `renderer.py`, which ends with this object."""

    def __init__(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", Path(__file__).with_name("renderer.py"), str(SECONDS), str(MEBIBYTES)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C at the terminal is for the parent
        )
        weakref.finalize(self, _end, self._process)

    @property
    def running(self) -> bool:
        return self._process.poll() is None

    def ask(self, request: str) -> tuple[str, str]:
        """Send a line, and return the reply's outcome and text. If the process ends first, they say why."""
        assert self._process.stdin and self._process.stdout
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(request.encode() + b"\n")
            self._process.stdin.flush()
        reply: bytes = self._process.stdout.readline()
        if reply.endswith(b"\n"):
            outcome, text = json.loads(reply)
            return outcome, text
        code = self._process.wait()
        if code == -signal.SIGALRM:
            return "broken", f"did not finish within {SECONDS:g} seconds"
        return "died", f"was ended by signal {-code}" if code < 0 else f"exited with code {code}"


def _end(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    process.communicate()
