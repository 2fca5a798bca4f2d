"""Each answer's constraint, which restricts its tokens, and its parser, which splits its text."""

import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property, partial

from llguidance import LLMatcher

from strata.errors import RequestError
from strata.serve.errors import ApiError, invalid
from strata.serve.request import Conversation, GenerationRequest, Tool
from strata.text.dialect import Dialect, Thinking
from strata.text.grammar import free_calls_grammar, patterns_in, reply_grammar, without_patterns
from strata.text.guide import Guide, Restrictions
from strata.text.json_values import Schema
from strata.text.reply import LeadingBreaks, ReplyParser
from strata.text.structured.backend import GrammarBackend
from strata.text.structured.bad_words import BadWords
from strata.text.structured.lark import Signature
from strata.text.structured.lark_regex import as_regex
from strata.text.structured.patterns import anchored
from strata.text.worker import Cancelled

MAX_BAD_WORDS, LONGEST_BAD_WORD = 10_000, 256

_Compiled = tuple[str, LLMatcher]  # a grammar's source, and its matcher


class ReplyRules:
    """The rules of one generation request. Each grammar is compiled once, however many prompts and answers share it."""

    def __init__(
        self,
        request: GenerationRequest,
        dialect: Dialect,
        grammar_backend: GrammarBackend,
        cancelled: threading.Event | None,
    ) -> None:
        if len(request.bad_words) > MAX_BAD_WORDS or any(len(word) > LONGEST_BAD_WORD for word in request.bad_words):
            raise invalid(
                "bad_words", f"is too large; give {MAX_BAD_WORDS} words of {LONGEST_BAD_WORD} characters at most."
            )
        self._request = request
        self._dialect = dialect
        self._backend = grammar_backend
        self._cancelled = cancelled
        self._bad_words = BadWords(request.bad_words, grammar_backend) if request.bad_words else None
        self._restrictions: dict[tuple[int, Thinking], Restrictions] = {}  # by the id of the conversation
        self._matchers: dict[str, LLMatcher] = {}  # by their source

    def for_answer(
        self, conversation: Conversation | None, thinking: Thinking
    ) -> tuple[Guide | None, ReplyParser | None]:
        """A new constraint, if one is needed, and a new parser, unless the prompt is raw."""
        key = id(conversation), thinking
        try:
            if key not in self._restrictions:
                self._restrictions[key] = self._restrict(conversation, thinking)
            leading_breaks = self._leading_breaks
        except Cancelled:
            raise ApiError(499, "The client closed the connection.") from None
        restrictions = self._restrictions[key]
        guide = None if restrictions == Restrictions() else Guide(self._backend, self._dialect, thinking, restrictions)
        if conversation is None:
            return guide, None

        def accept_calls(count: int) -> bool:
            # The parser accepts some malformed openings that do not trigger the grammar. Such a call went
            # unconstrained, and might break a strict tool's schema.
            escaped = guide is not None and restrictions.free_calls is not None and not guide.held_to_grammar
            return not escaped and (count == 1 or conversation.many_calls)

        schemas = {tool.name: tool.parameters for tool in _callable(conversation)}
        return guide, ReplyParser(self._dialect, thinking, schemas, accept_calls, leading_breaks=leading_breaks)

    @cached_property
    def _leading_breaks(self) -> LeadingBreaks:
        request = self._request
        if not request.has_format:
            return "dropped_after_markup"
        if request.gbnf is None and request.regex is None:
            may_break = any(choice.startswith("\n") for choice in request.choices)
        else:
            _, matcher = self._compiled(self._from_gbnf or reply_grammar(self._dialect, regex=request.regex))
            may_break = matcher.validate_tokens(self._backend.exact_tokens("\n")) > 0
        return "kept" if may_break else "dropped"

    @cached_property
    def _from_gbnf(self) -> str | None:
        return None if self._request.gbnf is None else self._backend.from_gbnf(self._request.gbnf, self._cancelled)

    def _restrict(self, conversation: Conversation | None, thinking: Thinking) -> Restrictions:
        compiled, free_calls, budget = self._whole_reply(conversation, thinking), None, None
        if conversation and not compiled and (compiled := self._optional_calls(conversation)):
            free_calls = {tool.name for tool in conversation.tools}
        resumes = self._dialect.reasoning and self._dialect.reasoning.resumes_after is not None
        if conversation and (thinking in ("open", "possible") or resumes):
            budget = conversation.thinking_budget
        grammar, matcher = compiled or (None, None)
        return Restrictions(
            matcher=matcher, grammar=grammar, free_calls=free_calls, budget=budget, bad_words=self._bad_words
        )

    def _whole_reply(self, conversation: Conversation | None, thinking: Thinking) -> _Compiled | None:
        """The grammar of all that follows the reasoning, if the request gives one or forces a call."""
        request, tools = self._request, _callable(conversation) if conversation else []
        grammar = partial(reply_grammar, self._dialect, after_thought=thinking in ("open", "possible"))
        if conversation and conversation.must_call:
            if request.gbnf is not None or request.regex is not None or request.choices:
                raise invalid("tool_choice", "forces a call, which a grammar, regex or choice forbids. Keep one.")
            if not tools:
                raise invalid("tool_choice", "asks for a tool that is not in tools. Declare it.")
            many = conversation.many_calls and conversation.must_call is True
            return self._compile(partial(grammar, many_calls=many), tools)
        lead = self._dialect.calls.answer_opening if conversation else ""
        if not request.has_format:
            return None
        grammar = partial(grammar, blank_first=self._leading_breaks == "dropped")
        if (source := self._from_gbnf) is not None:
            return self._compiled(grammar(grammar=source, lead=lead) if lead else source)
        grammar = partial(grammar, schema=request.schema, regex=request.regex, choices=request.choices)
        if conversation:
            grammar = partial(grammar, many_calls=conversation.many_calls, lead=lead)
        return self._compile(grammar, tools)

    def _optional_calls(self, conversation: Conversation) -> _Compiled | None:
        """The grammar of optional calls, if anything restricts them."""
        tools = _callable(conversation)
        strict = [tool for tool in tools if _is_strict(tool)]
        if not tools or (not strict and conversation.many_calls and len(tools) == len(conversation.tools)):
            return None
        names = [tool.name for tool in tools]
        grammar = partial(free_calls_grammar, self._dialect, names, many_calls=conversation.many_calls)
        return self._compile(grammar, strict)

    def _compile(self, grammar: Callable[..., str], tools: Sequence[Tool]) -> _Compiled:
        """Compile what `grammar` writes for the signatures of `tools`.

        Agents cannot edit their tools, so what no grammar can express is left out: a pattern alone, such as one with
        a lookahead, or else the schema of a tool that is not strict.
        """
        patterns = {pattern for tool in tools for pattern in patterns_in(tool.parameters)}
        unusable = self._problems({pattern: Signature(_matching(pattern)) for pattern in patterns})
        signatures = {tool.name: _signature(tool, unusable) for tool in tools}
        source = grammar(tools=signatures)
        try:
            return self._compiled(source)
        except RequestError:
            if not (problems := self._problems(signatures)):
                raise
        for tool in tools:
            if tool.name in problems and _is_strict(tool):
                raise invalid(
                    "tools", f"has {tool.name[:100]!r}, whose calls cannot be held to it: {problems[tool.name]}"
                )
        source = grammar(tools=signatures | dict.fromkeys(problems, Signature(None)))
        return self._compiled(source)

    def _compiled(self, source: str) -> _Compiled:
        if source not in self._matchers:
            self._matchers[source] = self._backend.compile(source, self._cancelled)
        return source, self._matchers[source]

    def _problems(self, signatures: Mapping[str, Signature]) -> dict[str, str]:
        """What is wrong with each of `signatures` that does not compile."""
        grammars = [reply_grammar(self._dialect, tools={"f": signature}) for signature in signatures.values()]
        problems = self._backend.problems(grammars, self._cancelled) if grammars else []
        return {key: problem for key, problem in zip(signatures, problems, strict=True) if problem}


def _callable(conversation: Conversation) -> list[Tool]:
    """The tools that the reply may call."""
    names = conversation.allowed_tools
    if isinstance(conversation.must_call, str):
        names = [conversation.must_call]
    allowed = None if names is None else set(names)
    return [tool for tool in conversation.tools if allowed is None or tool.name in allowed]


def _is_strict(tool: Tool) -> bool:
    return tool.strict or tool.grammar is not None


def _signature(tool: Tool, unusable_patterns: Collection[str]) -> Signature:
    if tool.grammar is None:
        return Signature(without_patterns(tool.parameters, unusable_patterns))
    definition = tool.grammar.definition
    regex = as_regex(definition) if tool.grammar.syntax == "lark" else definition
    return Signature(tool.parameters, lark=definition) if regex is None else Signature(_matching(anchored(regex)))


def _matching(pattern: str) -> Schema:
    """The parameters of a custom tool whose input has to match `pattern`."""
    return {"properties": {"input": {"type": "string", "pattern": pattern}}, "required": ["input"]}
