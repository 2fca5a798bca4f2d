"""A small vocabulary with Qwen's markers, and a chat template for each way of calling tools."""

from strata.text.dialect import Dialect
from strata.text.template import ChatTemplate
from strata.text.tokenizer import Tokenizer
from tests.text.vocabularies import metadata, spell

PAIRS = [(b"\n", b"\n"), (b".", b"\n"), (b">", b"\n"), (b"<", b"/"), (b'"', b"}"), (b"t", b"h"), (b" ", b"\xf0")]
CONTROL = ["<|im_start|>", "<|im_end|>", "<|endoftext|>"]
THOUGHT = ["<think>", "</think>"]
CALLS = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]

_TURNS = """
{%- if tools %}<|im_start|>tools
{{ tools | tojson }}<|im_end|>
{% endif %}
{%- for m in messages %}
  {%- if m.role == 'system' and not loop.first %}{{ raise_exception('A system message must come first.') }}{% endif %}
  {{- '<|im_start|>' + m.role + '\\n' }}
  {%- if m.reasoning_content %}{{ '<think>\\n' + m.reasoning_content + '\\n</think>\\n\\n' }}{% endif %}
  {{- m.content }}CALLS{{ '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}OPENING{% endif %}"""
_XML_CALLS = """
  {%- for call in m.tool_calls %}{{ '<tool_call>\\n<function=' + call.function.name + '>\\n' }}
    {%- for key, value in call.function.arguments | items %}
      {{- '<parameter=' + key + '>\\n' + (value if value is string else value | tojson) + '\\n</parameter>\\n' }}
    {%- endfor %}{{ '</function>\\n</tool_call>' }}
  {%- endfor %}"""
_JSON_CALLS = "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
_THINKS = """
  {%- if enable_thinking is false %}{{ '<think>\\n\\n</think>\\n\\n' }}
  {%- else %}{{ '(' + reasoning_effort | default('xhigh') + ')<think>\\n' }}{% endif %}"""

SPEAKERS = {  # the template, more control markers, and the markup markers
    "xml": (_TURNS.replace("CALLS", _XML_CALLS).replace("OPENING", _THINKS), [], THOUGHT + CALLS),
    "json": (_TURNS.replace("CALLS", _JSON_CALLS).replace("OPENING", ""), [], THOUGHT + CALLS),
    "list": (_TURNS.replace("CALLS", "{# <|tool_call|> #}").replace("OPENING", ""), ["<|tool_call|>"], []),
    "untrained": ("{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}", [], []),
}

SHIP = {
    "type": "object",
    "properties": {"zip": {"type": "string"}, "count": {"type": "integer"}},
    "required": ["zip", "count"],
}


class Speaker:
    def __init__(self, style="xml", template=None):
        own, control, markup = SPEAKERS[style]
        ordinary = [*(bytes([byte]) for byte in range(256)), *(a + b for a, b in PAIRS)]
        self.metadata = metadata(
            template or own,
            model="gpt2",
            pre="qwen35",
            tokens=[*map(spell, ordinary), *CONTROL, *control, *markup, "[PAD]"],
            token_type=[1] * len(ordinary) + [3] * len(CONTROL + control) + [4] * len(markup) + [5],
            merges=[f"{spell(a)} {spell(b)}" for a, b in PAIRS],
            eos_token_id=len(ordinary) + 1,
        )
        self.tokenizer = Tokenizer(self.metadata)
        self.template = ChatTemplate(self.metadata, self.tokenizer)
        self.dialect = Dialect.of(self.template.source, self.tokenizer)


def xml_call(name, **arguments):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"
