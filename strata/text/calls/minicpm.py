"""MiniCPM5's <function name="N"><param name="P">V</param></function>, with CDATA around a value that has markup."""

from strata.text.calls.bare_values import BareParameters, without
from strata.text.calls.base import CallFormat, PastCalls, Tools, WrittenCall
from strata.text.calls.cursor import Cursor, Malformed
from strata.text.json_values import Value, quote
from strata.text.structured.lark import Lark, repeated

FUNCTION, _END_FUNCTION, _PARAMETER, _END_PARAMETER = "<function name=", "</function>", "<param name=", "</param>"
_DATA, _END_DATA = "<![CDATA[", "]]>"
_NOT_IN_DATA: tuple[str, ...] = (_DATA, _END_DATA, _END_PARAMETER)


class MiniCpm(CallFormat):
    openings = (FUNCTION,)
    inner_tags = (_END_FUNCTION, _PARAMETER, _END_PARAMETER)

    def read(self, cursor: Cursor) -> list[WrittenCall]:
        cursor.expect(FUNCTION)
        name = cursor.tag_name()
        arguments: dict[str, Value] = {}
        while self._next_tag(cursor) == _PARAMETER:
            key = cursor.tag_name()
            value = self._value(cursor)
            if arguments.setdefault(key, value) != value:
                raise Malformed
        return [WrittenCall(name, arguments, bare=True)]

    def grammar(self, lark: Lark, tools: Tools, *, many: bool, free: bool) -> str:
        def head(key: str, tag: str = _PARAMETER) -> str:
            quoted = lark.terminal(rf'"\"" {key} "\">"')
            return f"{lark.tag(tag)} {quoted}"

        def text(strings: str) -> str:
            plain = lark.terminal(without(strings, '"<"', quote(_END_DATA)))
            # The last bracket is apart, since llguidance fails on a marker right after a terminal with a negation.
            data = lark.terminal(f'"{_DATA}" {without(strings, *map(quote, _NOT_IN_DATA))} "]]"')
            return f'({plain} | {data} ">") {lark.tag(_END_PARAMETER)}'

        parameters = BareParameters(lark, head, _END_PARAMETER, text)
        choice = " | ".join(f"{head(quote(name), FUNCTION)} {parameters.of(tools[name])}" for name in tools)
        return repeated(lark.rule(f"({choice}) {lark.tag(_END_FUNCTION)}"), r'"\n"', many)

    def write(self, calls: PastCalls) -> str:
        lines = []
        for call in calls:
            parameters = ""
            for key, value in call["arguments"].items():
                text = value if isinstance(value, str) else quote(value)
                text = f"{_DATA}{text}{_END_DATA}" if set(text) & set("<&\n") else text
                parameters += f'{_PARAMETER}"{key}">{text}{_END_PARAMETER}'
            lines.append(f'{FUNCTION}"{call["name"]}">{parameters}{_END_FUNCTION}')
        return "\n".join(lines)

    @staticmethod
    def _next_tag(cursor: Cursor) -> str:
        """Spaces between two tags on one line may belong to a value whose tag is misplaced."""
        blanks, tag = cursor.blanks(), cursor.expect(_PARAMETER, _END_FUNCTION)
        if blanks and "\n" not in blanks:
            raise Malformed
        return tag

    def _value(self, cursor: Cursor) -> str:
        if cursor.peek(_DATA) and cursor.text.startswith(_DATA, cursor.at):
            cursor.expect(_DATA)
            value, misplaced = cursor.until(_END_DATA + _END_PARAMETER), _NOT_IN_DATA
        else:
            value, misplaced = cursor.until(_END_PARAMETER), _NOT_IN_DATA + self.tags
        if any(tag in value for tag in misplaced):
            raise Malformed
        return value
