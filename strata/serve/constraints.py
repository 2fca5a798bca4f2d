"""What a reply may be, and how it is read: each answer's constraint and parser."""

from collections.abc import Callable
from functools import partial

from strata.serve.faults import Fault, invalid
from strata.serve.order import Conversation, Order
from strata.text.arguments import Schema
from strata.text.dialect import Dialect, Thinking
from strata.text.grammar import from_gbnf, reply_grammar
from strata.text.guide import Guide, Lexicon
from strata.text.reply import ReplyParser


class ReplyRules:
    """Safe to share between threads."""

    def __init__(self, dialect: Dialect, lexicon: Lexicon) -> None:
        self._dialect = dialect
        self._lexicon = lexicon

    def guides(self, order: Order, conversation: Conversation, thinking: Thinking) -> Callable[[], Guide | None]:
        """A maker of constraints, since each answer needs its own."""
        grammar = self._grammar(order, conversation, thinking)
        budget = conversation.thinking_budget if thinking in ("open", "possible") else None
        one_call = bool(conversation.tools) and not conversation.many_calls
        if grammar is None and budget is None and not one_call:
            return lambda: None
        matcher = None if grammar is None else self._lexicon.compile(grammar)
        return partial(Guide, self._lexicon, self._dialect, thinking, matcher=matcher, budget=budget, one_call=one_call)

    def _grammar(self, order: Order, conversation: Conversation, thinking: Thinking) -> str | None:
        tools, schema = _schemas(conversation), order.schema
        if order.gbnf is not None:
            if schema is not None or conversation.must_call:
                raise invalid("grammar", "cannot be used with a schema or a forced tool. Keep one of them.")
            return from_gbnf(order.gbnf)
        if conversation.must_call:
            schema = None
            tools = {name: tools[name] for name in tools if conversation.must_call in (True, name)}
            if not tools:
                raise Fault(400, "tool_choice asks for a tool that is not in tools. Declare it.", param="tool_choice")
        elif schema is None:
            return None
        many = conversation.many_calls and not isinstance(conversation.must_call, str)
        return reply_grammar(
            self._dialect, schema, tools, many_calls=many, after_thought=thinking in ("open", "possible")
        )

    def parser(self, conversation: Conversation, thinking: Thinking) -> ReplyParser:
        return ReplyParser(self._dialect, thinking, _schemas(conversation), 2**31 if conversation.many_calls else 1)


def _schemas(conversation: Conversation) -> dict[str, Schema]:
    return {tool.name: tool.parameters for tool in conversation.tools}
