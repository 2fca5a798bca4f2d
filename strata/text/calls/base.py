"""What a call format provides."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from strata.text.calls.cursor import Cursor
from strata.text.json_values import Value
from strata.text.structured.lark import Lark, Signature


class WrittenCall(NamedTuple):
    """A call as the model wrote it, before its name is checked and its arguments are typed."""

    name: str
    arguments: Mapping[str, Value]
    bare: bool = False  # each value is text without quotes, whatever its type
    code: str | None = None  # in place of arguments: the text of the tool's one parameter


class CallFormat(ABC):
    """One way of writing calls: how it is read, constrained and shown.

    openings        the tags with which calls can start
    inner_tags      all other tags. A tag that belongs to no call shows that a call is damaged
    line_openings   ordinary text that may also start calls, at the start of a line
    prompt_ending   markup that the prompt has already written for the reply
    answer_opening  what the reply then writes before plain text
    """

    openings: tuple[str, ...]
    inner_tags: tuple[str, ...] = ()
    line_openings: tuple[str, ...] = ()
    prompt_ending = ""
    answer_opening = ""

    @property
    def tags(self) -> tuple[str, ...]:
        return self.openings + self.inner_tags

    @property
    def trigger(self) -> re.Pattern[str]:
        """The text from which a free call is constrained. A group `name` must hold the name of a tool."""
        return re.compile("|".join(map(re.escape, self.openings)))

    @abstractmethod
    def read(self, cursor: Cursor) -> list[WrittenCall]:
        """The calls that start at an opening. Raises Malformed or Incomplete."""

    @abstractmethod
    def grammar(self, lark: Lark, tools: Mapping[str, Signature], *, many: bool, free: bool) -> str:
        """One call, or `many`. If `free`, the model began it by itself, with any text that `trigger` matches."""

    @abstractmethod
    def write(self, calls: Sequence[Mapping[str, Any]]) -> str:
        """Calls, each with a `name` and `arguments`, as text for a prompt."""
