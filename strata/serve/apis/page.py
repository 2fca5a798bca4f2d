"""The chat page's files, and the route that renders its Markdown."""

import json
from functools import partial
from importlib import resources
from pathlib import Path

from starlette.requests import Request
from starlette.responses import Response

from strata.serve.body import Body
from strata.serve.config import MAX_BODY_BYTES
from strata.serve.errors import invalid
from strata.serve.workers import Workers
from strata.text.worker import Cancelled, WorkerPool

MAX_MARKDOWN_CHARACTERS = 2**18
MARKDOWN_SECONDS = 10.0
_MARKDOWN_MEBIBYTES = 1024

_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'self'",
    "img-src 'self' data:",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",  # so that no string can become HTML
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "Cache-Control": "no-cache",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "X-DNS-Prefetch-Control": "off",  # or the browser would look up the hosts of a reply's links
}


def files() -> dict[str, Response]:
    """The response to each of the page's paths."""
    responses = {}
    for file in resources.files("strata.serve").joinpath("page").iterdir():
        if media_type := _MEDIA_TYPES.get(Path(file.name).suffix):
            path = "/" if file.name == "index.html" else f"/page/{file.name}"
            responses[path] = Response(file.read_bytes(), headers=_HEADERS, media_type=media_type)
    return responses


class MarkdownBody(Body):
    text: str


class Markdown:
    """Renders in a child process, which does not share the engine's GIL and is ended if a lexer hangs."""

    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        self._pool = WorkerPool(str(Path(__file__).parents[1] / "markdown_worker.py"))

    async def render(self, request: Request) -> Response:
        # The lane of the largest work has one thread, so all pages together take one core at most.
        return await self._workers.run("markdown", MAX_BODY_BYTES, partial(self._render, request, await request.body()))

    def _render(self, request: Request, body: bytes) -> Response:
        text = MarkdownBody.read(body).text
        if len(text) > MAX_MARKDOWN_CHARACTERS:
            raise invalid("text", f"has {len(text):,} characters; give {MAX_MARKDOWN_CHARACTERS:,} at most.")
        try:
            outcome, result = self._pool.ask(
                json.dumps(text), MARKDOWN_SECONDS, _MARKDOWN_MEBIBYTES, request.scope["cancelled"]
            )
        except Cancelled:
            return Response(status_code=499)
        if outcome != "tree":
            raise invalid("text", f"cannot be rendered: the renderer {result}. Show it as it is.")
        return Response(result, media_type="application/json")
