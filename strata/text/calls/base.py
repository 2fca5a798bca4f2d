"""The interface of a tool call format, and of the reasoning that goes with it."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from strata.text.calls.cursor import Cursor
from strata.text.json_values import Value
from strata.text.structured.lark import Lark, Signature

Tools = Mapping[str, Signature]
PastCalls = Sequence[Mapping[str, Any]]  # each has a `name` and `arguments`
Variables = dict[str, Any]  # a chat template's: `messages`, `tools`, `add_generation_prompt` and any others


@dataclass(frozen=True, slots=True, kw_only=True)
class ReasoningFormat:
    """How a model sets its reasoning apart: the marker `open`, any label, the reasoning, and the marker `close`.

    labels         if `open` opens other things too, the texts after it that mean reasoning. The first is the usual one
    resumes_after  the text after which more reasoning may open. None if there is at most one block, at the start
    padding        the whitespace on both sides of the reasoning, within its markers
    bridge         markup that the model writes after `close`
    gap            the whitespace between that and the answer
    skipped        how a prompt ends that has turned reasoning off, if `close` alone does not tell
    """

    open: str
    close: str
    labels: tuple[str, ...] = ()
    resumes_after: str | None = None
    padding: str = "\n"
    bridge: str = ""
    gap: str = "\n\n"
    skipped: str | None = None

    @property
    def opening(self) -> str:
        return self.open + (self.labels[0] if self.labels else "")


class WrittenCall(NamedTuple):
    """A call as the model wrote it, before its name is checked and its arguments are typed."""

    name: str
    arguments: Mapping[str, Value]
    bare: bool = False  # each value is text without quotes, whatever its type
    code: str | None = None  # in place of arguments: the text of the tool's one parameter


class CallFormat(ABC):
    """One way of writing calls: how it is parsed, constrained, and written into a prompt.

    openings        the tags with which calls can start
    inner_tags      all other tags. A tag that belongs to no call shows that a call is malformed
    line_openings   ordinary text that may also start calls, at the start of a line
    prompt_ending   markup that the prompt has already written for the reply
    answer_opening  what the reply then writes before plain text
    frames_text     some tags only frame plain text, so they are read even if the request has no tools
    quotable        the model also writes its markers to quote them, so they do not count in Markdown code
    reasoning       the formats of reasoning to look for in the vocabulary
    """

    openings: tuple[str, ...]
    inner_tags: tuple[str, ...] = ()
    line_openings: tuple[str, ...] = ()
    prompt_ending = ""
    answer_opening = ""
    frames_text = False
    quotable = True
    reasoning: tuple[ReasoningFormat, ...] = (
        ReasoningFormat(open="<think>", close="</think>"),
        ReasoningFormat(open="[THINK]", close="[/THINK]"),
    )

    @property
    def tags(self) -> tuple[str, ...]:
        return self.openings + self.inner_tags

    @property
    def trigger(self) -> re.Pattern[str]:
        """The text that starts a lazy grammar. If it has a group `name`, that must match the name of a tool."""
        return re.compile("|".join(map(re.escape, self.openings)))

    @cached_property
    def any_tag(self) -> re.Pattern[str]:
        return re.compile("|".join(map(re.escape, self.tags + self.line_openings)))

    @cached_property
    def final_tag(self) -> re.Pattern[str]:
        """Matches a whole tag, such as </function> or <function=name>, at the end of a text without whitespace."""
        whole = [re.escape(tag.replace(" ", "")) + ("[^<>]*>" if tag.endswith("=") else "") for tag in self.tags]
        return re.compile(f"(?:{'|'.join(whole)})$")

    @cached_property
    def _tag_prefixes(self) -> list[str]:
        prefixes = {tag[:length] for tag in self.tags + self.line_openings for length in range(1, len(tag))}
        return sorted(prefixes, key=len, reverse=True)

    def partial_tag_start(self, text: str, start: int) -> int:
        """Where an unfinished tag begins at the end of `text[start:]`, or else the text's length."""
        return len(text) - len(next((prefix for prefix in self._tag_prefixes if text.endswith(prefix, start)), ""))

    def prompt(self, render: Callable[[Variables], str], variables: Variables) -> str:
        """The chat template's output. A format overrides this to make up for quirks of its publisher's template."""
        return render(variables)

    @abstractmethod
    def read(self, cursor: Cursor) -> list[WrittenCall]:
        """The calls that start at an opening. Raises Malformed or Incomplete."""

    @abstractmethod
    def grammar(self, lark: Lark, tools: Tools, *, many: bool, free: bool) -> str:
        """The grammar of one call, or `many`. A `free` one is lazy, and starts with any match of `trigger`."""

    @abstractmethod
    def write(self, calls: PastCalls) -> str:
        """An earlier turn's calls as text for a prompt, where the template would leave them out."""
