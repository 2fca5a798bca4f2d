"""Errors as HTTP responses, each in the shape of the API that was called."""

from typing import Any

from starlette.responses import Response

from strata.errors import RequestError, StrataError, UnavailableError
from strata.serve.encoding import json_response

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    501: "not_supported_error",
    503: "unavailable_error",
}
_ANTHROPIC_TYPES = _TYPES | {413: "request_too_large", 500: "api_error", 501: "api_error", 503: "overloaded_error"}
_OPENAI_PATHS = ("/v1/", "/chat/", "/responses", "/models")
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}


class ApiError(StrataError):
    """An error with its HTTP status. `param` is the field that caused it, and `code` a name for programs to match."""

    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code
        self.anthropic_message = message
        self.figures: dict[str, int] = {}  # more keys, for programs to read

    @staticmethod
    def of(error: BaseException) -> "ApiError":
        if isinstance(error, ApiError):
            return error
        if isinstance(error, UnavailableError):
            return ApiError(503, str(error))
        if isinstance(error, StrataError):
            return ApiError(400 if isinstance(error, RequestError) else 500, str(error))
        return ApiError(500, f"The server failed with {type(error).__name__}. Its log has the details; try again.")

    def body(self, path: str) -> dict[str, Any]:
        if path.startswith("/v1/messages"):
            kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
            return {"type": "error", "error": {"type": kind, "message": self.anthropic_message}}
        if path.startswith("/api/"):
            return {"error": str(self)}
        kind = _TYPES.get(self.status, "server_error" if self.status >= 500 else "invalid_request_error")
        code = self.code if path.startswith(_OPENAI_PATHS) else self.status  # llama-server's is the status
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": code, **self.figures}}

    def response(self, path: str) -> Response:
        return json_response(self.body(path), self.status, _HEADERS.get(self.status))


class ContextOverflow(ApiError):
    """Agents match these exact phrases to decide that they must shorten their history."""

    def __init__(self, tokens: int, cap: int | None, context: int, param: str, *, about: bool = False) -> None:
        answer = "" if tokens > context else f" with an answer of {cap} tokens" if cap else " with its answer"
        super().__init__(
            400,
            f"The prompt of {'about ' if about else ''}{tokens} tokens{answer} exceeds the context window "
            f"of {context}. A request that exceeds the available context size is not cut: shorten it, "
            "or start the server with a larger --max-context.",
            param=param,
            code="context_length_exceeded",
        )
        self.figures = {"n_prompt_tokens": tokens, "n_ctx": context}
        lead = f"input length and `max_tokens` exceed context limit: {tokens} + {cap or 1} > {context}"
        if tokens > context:
            lead = f"prompt is too long: {tokens} tokens > {context} maximum"
        self.anthropic_message = f"{lead}. {self}"


def invalid(param: str, problem: str) -> ApiError:
    return ApiError(400, f"{param} {problem}", param=param)
