"""What the answers to an order may be, and how they are read: each one's constraint and parser."""

import threading
from collections.abc import Sequence

from llguidance import LLMatcher

from strata.serve.faults import Fault, invalid
from strata.serve.order import Conversation, Order, Tool
from strata.text.arguments import Schema
from strata.text.bad_words import BadWords
from strata.text.child import Abandoned
from strata.text.dialect import Dialect, Thinking
from strata.text.grammar import free_calls_grammar, patterns_in, reply_grammar, without_patterns
from strata.text.guide import Guide, Restrictions
from strata.text.lark import Signature
from strata.text.lexicon import Lexicon
from strata.text.patterns import anchored
from strata.text.reply import ReplyParser

MAX_BAD_WORDS, LONGEST_BAD_WORD = 10_000, 256


class ReplyRules:
    """The rules of one order. Each grammar is compiled once, however many prompts and answers share it."""

    def __init__(self, order: Order, dialect: Dialect, lexicon: Lexicon, abandoned: threading.Event | None) -> None:
        if len(order.bad_words) > MAX_BAD_WORDS or any(len(word) > LONGEST_BAD_WORD for word in order.bad_words):
            raise invalid(
                "bad_words", f"is too large; give {MAX_BAD_WORDS} words of {LONGEST_BAD_WORD} characters at most."
            )
        self._order = order
        self._dialect = dialect
        self._lexicon = lexicon
        self._abandoned = abandoned
        self._bad_words = BadWords(order.bad_words, lexicon) if order.bad_words else None
        self._restrictions: dict[tuple[int, Thinking], Restrictions] = {}  # by the id of the order's conversation

    def for_answer(
        self, conversation: Conversation | None, thinking: Thinking
    ) -> tuple[Guide | None, ReplyParser | None]:
        """A new constraint, if one is needed, and a new parser, unless the prompt is raw."""
        key = id(conversation), thinking
        if key not in self._restrictions:
            try:
                self._restrictions[key] = self._restrict(conversation, thinking)
            except Abandoned:
                raise Fault(499, "The client closed the connection.") from None
        restrictions = self._restrictions[key]
        guide = None if restrictions == Restrictions() else Guide(self._lexicon, self._dialect, thinking, restrictions)
        if conversation is None:
            return guide, None

        def accept_calls(count: int) -> bool:
            # The parser reads some slips that start no grammar. Such a call might break a strict tool's schema.
            escaped = guide is not None and restrictions.free_calls is not None and not guide.held_to_grammar
            return not escaped and (count == 1 or conversation.many_calls)

        schemas = {tool.name: tool.parameters for tool in _callable(conversation)}
        return guide, ReplyParser(self._dialect, thinking, schemas, accept_calls)

    def _restrict(self, conversation: Conversation | None, thinking: Thinking) -> Restrictions:
        matcher = self._whole_reply(conversation, thinking)
        if conversation is None:
            return Restrictions(matcher=matcher, bad_words=self._bad_words)
        tools, free_calls = _callable(conversation), None
        if matcher is None and tools:
            limited = not conversation.many_calls or len(tools) < len(conversation.tools)
            if limited or any(map(_is_strict, tools)):
                signatures = self._signatures(list(filter(_is_strict, tools)))
                signatures = {tool.name: signatures.get(tool.name, Signature(None)) for tool in tools}
                matcher = self._compile(
                    free_calls_grammar(self._dialect, signatures, many_calls=conversation.many_calls)
                )
                free_calls = {tool.name for tool in conversation.tools}
        budget = conversation.thinking_budget if thinking in ("open", "possible") else None
        return Restrictions(matcher=matcher, free_calls=free_calls, budget=budget, bad_words=self._bad_words)

    def _whole_reply(self, conversation: Conversation | None, thinking: Thinking) -> LLMatcher | None:
        """The grammar of all that follows the reasoning, if the order gives one or forces a call."""
        order, after_thought = self._order, thinking in ("open", "possible")
        tools = _callable(conversation) if conversation else []
        if conversation and conversation.must_call:
            for field, given in (("grammar", order.gbnf), ("regex", order.regex), ("choice", order.choices or None)):
                if given is not None:
                    raise invalid(
                        "tool_choice", f"forces a call, so the answer cannot follow a {field}. Keep one of them."
                    )
            if not tools:
                raise Fault(400, "tool_choice asks for a tool that is not in tools. Declare it.", param="tool_choice")
            many = conversation.many_calls and conversation.must_call is True
            return self._compile(
                reply_grammar(
                    self._dialect, tools=self._signatures(tools), many_calls=many, after_thought=after_thought
                )
            )
        if order.gbnf is not None:
            return self._compile(self._lexicon.from_gbnf(order.gbnf, self._abandoned))
        if order.schema is None and order.regex is None and not order.choices:
            return None
        grammar = reply_grammar(
            self._dialect,
            schema=order.schema,
            regex=order.regex,
            choices=order.choices,
            tools=self._signatures(tools),
            many_calls=conversation is not None and conversation.many_calls,
            lead=self._dialect.calls.answer_opening if conversation else "",
            after_thought=after_thought,
        )
        return self._compile(grammar)

    def _signatures(self, tools: Sequence[Tool]) -> dict[str, Signature]:
        """A pattern that no grammar can express, such as one with a lookahead, is passed over."""
        patterns = sorted({pattern for tool in tools for pattern in patterns_in(tool.parameters)})
        trials = [reply_grammar(self._dialect, tools={"f": Signature(_matching(pattern))}) for pattern in patterns]
        problems = self._lexicon.problems(trials, self._abandoned) if trials else []
        unusable = {pattern for pattern, problem in zip(patterns, problems, strict=True) if problem}
        return {tool.name: _signature(tool, unusable) for tool in tools}

    def _compile(self, grammar: str) -> LLMatcher:
        return self._lexicon.compile(grammar, self._abandoned)


def _callable(conversation: Conversation) -> list[Tool]:
    """The tools that the reply may call."""
    names = conversation.allowed_tools
    if isinstance(conversation.must_call, str):
        names = [conversation.must_call]
    allowed = None if names is None else set(names)
    return [tool for tool in conversation.tools if allowed is None or tool.name in allowed]


def _is_strict(tool: Tool) -> bool:
    return tool.strict or tool.grammar is not None


def _signature(tool: Tool, unusable_patterns: set[str]) -> Signature:
    if tool.grammar is None:
        return Signature(without_patterns(tool.parameters, unusable_patterns))
    if tool.grammar.syntax == "lark":
        return Signature(tool.parameters, lark=tool.grammar.definition)
    return Signature(_matching(anchored(tool.grammar.definition)))


def _matching(pattern: str) -> Schema:
    """The parameters of a custom tool whose input has to match `pattern`."""
    return {"properties": {"input": {"type": "string", "pattern": pattern}}, "required": ["input"]}
