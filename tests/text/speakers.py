"""A small vocabulary with Qwen's markers, and a chat template for each way of calling tools."""

from strata.text.dialect import Dialect
from strata.text.template import ChatTemplate
from strata.text.templating.render_worker import compile_template
from strata.text.tokenizer import Tokenizer
from strata.vision.processor import GridProcessor
from tests.text.vocabularies import metadata, spell

PAIRS = [(b"\n", b"\n"), (b".", b"\n"), (b">", b"\n"), (b"<", b"/"), (b'"', b"}"), (b"t", b"h"), (b" ", b"\xf0")]
CONTROL = ["<|im_start|>", "<|im_end|>", "<|endoftext|>"]
THOUGHT = ["<think>", "</think>"]
INFILL = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>"]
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

_DEEPSEEK = [f"<｜tool▁{words}｜>" for words in ("calls▁begin", "calls▁end", "call▁begin", "call▁end", "sep")]
_MISTRAL = ["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "[THINK]", "[/THINK]"]


def _writing(call, between="", before="", after="", opening=""):
    """A template that writes each call as `call`, with its NAME and its VALUES."""
    call = call.replace("NAME", "{{ call.function.name }}").replace("VALUES", "{{ call.function.arguments | tojson }}")
    loop = "{% for call in m.tool_calls %}" + call + "{{ '' if loop.last else " + repr(between) + " }}{% endfor %}"
    calls = "{% if m.tool_calls %}" + before + loop + after + "{% endif %}"
    return _TURNS.replace("OPENING", opening).replace("}}CALLS{{", "}}" + calls + "{{")


_OBJECT = '{"name": "NAME", "arguments": VALUES}'
_MINICPM_CALL = """<function name="NAME">{% for key, value in call.function.arguments | items %}<param name="{{ key }}">
  {{- '<![CDATA[' + value + ']]>' if value is string and ('<' in value or '\\n' in value) else value -}}
</param>{% endfor %}</function>"""

HARMONY = ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>"]
_GEMMA = ["<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>", "<|tool_response>", "<tool_response|>"]
_GEMMA_VALUE = """{% macro value(v) %}
  {%- if v is string %}<|"|>{{ v }}<|"|>
  {%- elif v is mapping %}{{ '{' }}{% for k in v | sort %}{{ k }}:{{ value(v[k]) }}{{ ',' * (not loop.last) }}
  {%- endfor %}}
  {%- elif v is sequence %}[{% for x in v %}{{ value(x) }}{{ ',' * (not loop.last) }}{% endfor %}]
  {%- else %}{{ v | tojson }}{% endif %}{% endmacro %}"""


def _harmony(header):
    call = f"<|end|><|start|>assistant{header}<|message|>VALUES"
    return _writing(call, opening="<|start|>assistant"), HARMONY, []


SPEAKERS = {  # the template, more control markers, and the markup markers
    "xml": (_TURNS.replace("CALLS", _XML_CALLS).replace("OPENING", _THINKS), [], THOUGHT + CALLS),
    "json": (_TURNS.replace("CALLS", _JSON_CALLS).replace("OPENING", ""), [], THOUGHT + CALLS),
    "list": (_TURNS.replace("CALLS", "{# <|tool_call|> #}").replace("OPENING", ""), ["<|tool_call|>"], []),
    "untrained": ("{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}", [], []),
}
FAMILIES = (
    SPEAKERS
    | {  # and the formats that only the tests of calls need
        "llama3": (_writing('{"name": "NAME", "parameters": VALUES}', "; "), ["<|python_tag|>"], []),
        "nemo": (_writing(_OBJECT[:-1] + ', "id": "abcdefghi"}', ", ", "[TOOL_CALLS][", "]"), _MISTRAL[:1], []),
        "devstral": (_writing("[TOOL_CALLS]NAME[ARGS]VALUES"), _MISTRAL, []),
        "mistral": (_writing("[TOOL_CALLS]NAME[CALL_ID]abcdefghi[ARGS]VALUES"), _MISTRAL[:3], []),
        "functionary3.1": (_writing("<function=NAME>VALUES</function>"), ["<|python_tag|>"], []),
        "functionary3.2": (_writing(">>>NAME\nVALUES", opening=">>>{# >>>all #}"), [], []),
        "deepseek": (
            _writing("{2}function{4}NAME\n```json\nVALUES\n```{3}".format(*_DEEPSEEK), "\n", *_DEEPSEEK[:2]),
            [],
            THOUGHT + _DEEPSEEK,
        ),
        "apriel": (_writing(_OBJECT, ", ", "<tool_calls>[", "]</tool_calls>"), [], []),
        "firefunction": (_writing(_OBJECT, ", ", " functools[", "]"), [], []),
        "minicpm": (_writing(_MINICPM_CALL, "\n"), ["<function", "</function>", "<param", "</param>"], THOUGHT),
        "harmony": _harmony("<|channel|>commentary to=functions.NAME <|constrain|>json"),
        "harmony, recipient first": _harmony(" to=functions.NAME<|channel|>commentary json"),
        "gemma4": (
            _GEMMA_VALUE + _writing("<|tool_call>call:NAME{{ value(call.function.arguments) }}<tool_call|>"),
            ["<|turn>", "<turn|>", "<|tool>", "<tool|>", "<|think|>"],
            _GEMMA,
        ),
    }
)

# This one also takes images, and fills in the middle.
SEEING = (SPEAKERS["xml"][0], ["<|vision_start|>", "<|image_pad|>", *INFILL], THOUGHT + CALLS)

SHIP = {
    "type": "object",
    "properties": {"zip": {"type": "string"}, "count": {"type": "integer"}},
    "required": ["zip", "count"],
}


class Speaker:
    def __init__(self, style="xml", template=None):
        own, control, markup = SEEING if style == "seeing" else FAMILIES[style]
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
        self.image_processor = None
        if pad := self.tokenizer.markers.get("<|image_pad|>"):
            sizes = {"side": 32, "min_tokens": 1, "max_tokens": 64}
            self.image_processor = GridProcessor(placeholder=pad, marker="<|vision_start|><|image_pad|>", **sizes)
        self.template = ChatTemplate(self.metadata, self.tokenizer, self.image_processor)
        self.dialect = Dialect.of(self.template.source, self.tokenizer)

    def reply(self, calls, text=""):
        """What the model writes for `text` and then `calls`, each a name and arguments: its template's own spelling."""
        calls = [{"name": name, "arguments": arguments} for name, arguments in calls]
        if "tool_calls" in self.template.source:
            message = {"role": "assistant", "content": "", "tool_calls": [{"function": call} for call in calls]}
            turn = compile_template(self.template.source).render(messages=[message])
            written = turn.removeprefix("<|im_start|>assistant\n").removesuffix("<|im_end|>\n")
        else:
            written = self.dialect.calls.write(calls).replace("<tool_call>[", "<|tool_call|>[")
        if text:
            return self.dialect.calls.answer_opening + text + written
        return written.removeprefix("<|end|>").removeprefix(self.dialect.calls.prompt_ending)


def xml_call(name, **arguments):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"
