"""The table of routes."""

from collections.abc import Awaitable, Callable
from importlib import resources

from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from strata.serve.apis import chat, completions, llama, messages, responses
from strata.serve.apis.about import About
from strata.serve.bridge import Bridge
from strata.serve.config import ServerConfig
from strata.serve.errors import Fault
from strata.serve.guard import Guard
from strata.serve.handler import Handler
from strata.serve.listener import Listener
from strata.serve.model import ServedModel
from strata.serve.wire import json_response
from strata.serve.workers import Workers

Endpoint = Callable[[Request], Awaitable[Response]]

_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "Cache-Control": "no-cache",
}


def make_app(
    model: ServedModel,
    bridge: Bridge,
    workers: Workers,
    listener: Listener,
    config: ServerConfig,
    log: Callable[[str], None],
) -> ASGIApp:
    about = About(model, bridge)
    posts: dict[str, Endpoint | Handler] = {
        "/v1/completions": Handler(completions.Completions, model, bridge, workers),
        "/v1/chat/completions /chat/completions": Handler(chat.Chat, model, bridge, workers),
        "/v1/messages": Handler(messages.Messages, model, bridge, workers),
        "/v1/responses /responses": Handler(responses.Responses, model, bridge, workers),
        "/completion /completions": Handler(llama.Completion, model, bridge, workers),
        "/v1/messages/count_tokens": _lookup(messages.count_tokens, model, workers),
        "/tokenize": _lookup(llama.tokenize, model, workers),
        "/detokenize": _lookup(llama.detokenize, model, workers),
        "/apply-template": _lookup(llama.apply_template, model, workers),
    }
    gets: dict[str, Endpoint] = {
        "/v1/models /models": about.models,
        "/v1/models/{id:path}": about.model,
        "/health /v1/health /api/health": about.health,
        "/props": about.props,
        "/tokenizer_info": about.tokenizer_info,
        "/status /v1/status": about.status,
        "/metrics /metrics/prometheus": about.metrics,
        "/": _page("index.html", "text/html"),
        "/page/page.css": _page("page.css", "text/css"),
        "/page/page.js": _page("page.js", "text/javascript"),
    }
    absent = {
        "/v1/responses/{rest:path}": Fault(404, "Responses are not stored. Keep the reply, and send it back as input."),
        "/slots/{id}": Fault(501, "Slots cannot be saved or restored. The prompt cache lasts as long as the server."),
    }
    router = Router(
        [
            *(Route(path, posts[paths], methods=["POST"]) for paths in posts for path in paths.split()),
            *(Route(path, gets[paths]) for paths in gets for path in paths.split()),
            *(Route(path, _refusing(fault), methods=["GET", "POST", "DELETE"]) for path, fault in absent.items()),
        ],
        redirect_slashes=False,
    )

    async def routed(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await router(scope | {"app": router}, receive, send)  # type: ignore[operator]
        except HTTPException as error:
            call = f"{scope['method']} {scope['path'][:200]!r}"
            allowed = (error.headers or {}).get("Allow")
            remedy = f"That path takes {allowed}" if allowed else "Strata's docs/server.md lists them"
            raise Fault(error.status_code, f"There is no route {call}. {remedy}.") from None

    app = Guard(routed, listener, config, log)
    if not config.cors_origins:
        return app
    return CORSMiddleware(app, config.cors_origins, allow_methods=["GET", "POST"], allow_headers=["*"])


def _lookup(function: Callable[[ServedModel, bytes], object], model: ServedModel, workers: Workers) -> Endpoint:
    """A route that needs the tokenizer or the template, but not the engine."""

    async def endpoint(request: Request) -> Response:
        body = await request.body()
        return await workers.run("text", len(body), lambda: json_response(function(model, body)))

    return endpoint


def _page(name: str, media_type: str) -> Endpoint:
    content = resources.files("strata.serve").joinpath("page", name).read_bytes()

    async def endpoint(request: Request) -> Response:
        return Response(content, headers=_PAGE_HEADERS, media_type=media_type)

    return endpoint


def _refusing(fault: Fault) -> Endpoint:
    async def endpoint(request: Request) -> Response:
        return fault.response(request.url.path)

    return endpoint
