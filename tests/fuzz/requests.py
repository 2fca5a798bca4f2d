"""Damaged requests to every route, on servers of its own: one with a real model, and a scripted one for each dialect.

Each gets a whole reply or a 4xx with an error in JSON, and the server logs no traceback.
"""

import json
from contextlib import ExitStack, contextmanager
from urllib.parse import quote

from strata import Config, Engine
from tests.formats.samples import FIXTURES
from tests.fuzz import calls, mutations
from tests.serve.pictures import encoded, plain
from tests.serve.scripted import ScriptedEngine, saying
from tests.serve.support import CHAT, GENERATE, INFILL, LLAMA, MESSAGES, OLLAMA, RESPONSES, TEXT, serving
from tests.text.reading import THOUGHTS
from tests.text.speakers import SHIP, SPEAKERS

SCRIPT = "[reply]"  # becomes a damaged reply for a scripted model to give
PICTURE = "[picture]"  # becomes an image file in base64, which may be damaged
PICTURES = [plain("teal", 40, 24, kind) for kind in ("PNG", "JPEG", "WEBP", "GIF")]
URL = f"data:image/png;base64,{PICTURE}"
GRAMMAR = 'root ::= item ("," item){0,3}\nitem ::= [a-c]+ | "x" [^\\n]? # a comment'
FORMAT = {"type": "json_schema", "json_schema": {"name": "order", "schema": calls.SCHEMA}}
SHARED = {
    **{"n": 2, "max_tokens": 200, "n_predict": 4, "stop": ["b", "\n\n"], "ignore_eos": True, "seed": 1},
    **{"temperature": 0.7, "top_k": 5, "top_p": 0.9, "min_p": 0.1, "repeat_penalty": 1.1, "repeat_last_n": 8},
    **{"frequency_penalty": 0.2, "presence_penalty": 0.3, "logit_bias": {"65": 2.5, "66": False}},
    **{"cache_prompt": False, "allowed_token_ids": [65, 66, 67], "json_schema": calls.SCHEMA, "grammar": GRAMMAR},
    **{"stop_token_ids": [66], "bad_words": ["ab"], "cache_salt": "s", "samplers": ["top_k", "temperature"]},
    **{"guided_choice": ["a", "b"], "guided_regex": "[a-c]+", "structured_outputs": {"json": calls.SCHEMA}},
    **{"lora": [{"id": 0, "scale": 0}], "typical_p": 1, "modalities": ["text"], "return_progress": True},
}
CONVERSING = {
    **{"reasoning_effort": "low", "reasoning": {"effort": "high"}, "thinking_budget": 3},
    **{"verbosity": "low", "documents": [{"text": "A"}], "thinking": {"type": "enabled"}},
    "chat_template_kwargs": {"enable_thinking": True, "reasoning_effort": "medium", "thinking_mode": "off"},
}
CHOICES = {
    **{"stream_options": {"include_usage": True}, "response_format": FORMAT},
    **{"return_token_ids": True, "return_tokens_as_token_ids": True, "prompt_logprobs": 1},
}
CHAT_BODY = {
    "messages": [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "name": "Ann", "content": [{"text": "Go"}, {"type": "image_url", "image_url": {"url": URL}}]},
        {
            **{"role": "assistant", "content": None, "reasoning_content": "Hm"},
            "tool_calls": [{"id": "a", "type": "function", "function": {"name": "ship", "arguments": '{"count": 5}'}}],
        },
        {"role": "tool", "tool_call_id": "a", "content": SCRIPT},
    ],
    "tools": [{"type": "function", "function": {"name": "ship", "description": "Send", "parameters": calls.SCHEMA}}],
}
CHAT_OPTIONS = {
    **{"tool_choice": {"type": "function", "function": {"name": "ship"}}, "parallel_tool_calls": False},
    **{"add_generation_prompt": False, "continue_final_message": True, "logprobs": True, "top_logprobs": 2},
    **{"functions": [{"name": "ping", "strict": True}], "function_call": {"name": "ping"}},
}
RESULT = [{"text": SCRIPT}, {"type": "image", "source": {"type": "base64", "data": PICTURE}}]
MESSAGES_BODY = {
    "system": [{"type": "text", "text": "Be brief."}],
    "messages": [
        {"role": "user", "content": [{"type": "document", "title": "A", "source": {"type": "text", "data": "B"}}]},
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "Hm"},
                {"type": "tool_use", "id": "a", "name": "ship", "input": {"count": 5}},
            ],
        },
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": RESULT}]},
    ],
    "tools": [{"name": "ship", "input_schema": calls.SCHEMA}],
}
MESSAGES_OPTIONS = {
    "tool_choice": {"type": "any", "name": "ship", "disable_parallel_tool_use": True},
    "thinking": {"type": "enabled", "budget_tokens": 4},
    "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": SHIP}},
}
RESPONSES_BODY = {
    "instructions": "Be brief.",
    "input": [
        {"role": "developer", "content": "Go"},
        {"role": "user", "content": [{"type": "input_image", "image_url": URL}]},
        {"type": "reasoning", "encrypted_content": "SG0=", "summary": [{"type": "summary_text", "text": "Hm"}]},
        {"type": "function_call", "call_id": "a", "name": "ship", "arguments": '{"count": 5}'},
        {"type": "custom_tool_call", "call_id": "b", "namespace": "box", "name": "edit", "input": "x"},
        {"type": "function_call_output", "call_id": "a", "output": [{"type": "input_text", "text": SCRIPT}]},
    ],
    "tools": [
        {"type": "function", "name": "ship", "parameters": calls.SCHEMA},
        {
            "type": "namespace",
            "name": "box",
            "tools": [{"type": "custom", "name": "edit", "format": {"definition": "start: /x+/"}}],
        },
    ],
}
RESPONSES_OPTIONS = {
    **{"tool_choice": "required", "parallel_tool_calls": False, "text": {"format": {"type": "json_object"}}},
    **{"include": ["reasoning.encrypted_content"], "metadata": {"a": 1.5}, "top_logprobs": 1},
}
OLLAMA_BODY = {
    "messages": [
        {"role": "user", "content": "Go", "images": [PICTURE]},
        {"role": "assistant", "thinking": "Hm", "tool_calls": [{"function": {"name": "ship", "arguments": {"a": 5}}}]},
        {"role": "tool", "tool_name": "ship", "content": SCRIPT},
    ],
    "tools": CHAT_BODY["tools"],
}
OLLAMA_OPTIONS = {
    **{"think": "low", "format": calls.SCHEMA, "keep_alive": 0, "logprobs": True, "top_logprobs": 2},
    "options": {"num_predict": 4, "temperature": 0.7, "seed": 1, "stop": ["b"], "num_ctx": 9, "mirostat": 0},
}
INFILL_OPTIONS = {"input_extra": [{"filename": "a", "text": "b"}], "n_indent": 2, "prompt": "c", "n_probs": 1}
ROUTES = {  # a sound body, and fields that it may also have
    CHAT: (CHAT_BODY, SHARED | CONVERSING | CHOICES | CHAT_OPTIONS),
    MESSAGES: (MESSAGES_BODY, SHARED | CONVERSING | MESSAGES_OPTIONS),
    RESPONSES: (RESPONSES_BODY, SHARED | CONVERSING | RESPONSES_OPTIONS),
    TEXT: ({"prompt": ["Hi", [65, "é"]]}, SHARED | CHOICES | {"logprobs": 2, "echo": True, "suffix": "b"}),
    LLAMA: (
        {"prompt": [65, "Hi"]},
        SHARED | {"n_probs": 2, "return_tokens": True, "logit_bias": [[65, -1.0], ["a", 1]]},
    ),
    OLLAMA: (OLLAMA_BODY, CONVERSING | OLLAMA_OPTIONS),
    GENERATE: ({"prompt": SCRIPT}, OLLAMA_OPTIONS | {"images": [PICTURE], "system": "a", "suffix": "b", "raw": True}),
    INFILL: ({"input_prefix": SCRIPT, "input_suffix": "a"}, SHARED | INFILL_OPTIONS),
    "/api/embed": ({"input": ["Hi"]}, {"dimensions": 4, "truncate": True}),
    "/v1/responses/input_tokens": (RESPONSES_BODY, CONVERSING | RESPONSES_OPTIONS),
    "/v1/messages/count_tokens": (MESSAGES_BODY, CONVERSING | MESSAGES_OPTIONS),
    "/apply-template": (CHAT_BODY, CONVERSING | CHAT_OPTIONS),
    "/tokenize": ({"content": "Hi <|im_end|> é"}, {"add_special": True, "parse_special": False, "with_pieces": True}),
    "/detokenize": ({"tokens": [65, 200, 1]}, {}),
}
WEIGHTS = [5, 4, 4, 3, 3, 3, 2, 2, 1, 1, 1, 1, 1, 1]
PLAIN_ROUTES = ["/", "/health", "/props", "/status", "/metrics", "/tokenizer_info", "/v1/models", "/v1/models/x"]
PLAIN_ROUTES += ["/page/page.js", "/v1/responses/x", "/api/tags", "/api/ps", "/api/version", "/api/show"]
HEADERS = {
    **{"Host": "localhost:80", "Origin": "http://[::1]:80", "Content-Type": "application/json; charset=utf-8"},
    **{"Content-Encoding": "identity", "Authorization": "Bearer x"},
}
DONORS = mutations.donors_of([own for pair in ROUTES.values() for own in pair])


def damaged_body(random, route, style):
    body, options = ROUTES[route]
    extra = dict(random.sample([*options.items()], min(random.choice([0, 1, 2, 4, 8]), len(options))))
    body = body | {"stream": random.random() < 0.4}
    if not style and "tools" in body:  # a real model would take long to read them
        body = body | {"tools": []}
    body |= extra
    if (roll := random.random()) < 0.25 and "tool_choice" in options:  # a forced call makes the schema a grammar
        body |= {
            "tool_choice": options["tool_choice"],
            "tools": mutations.tree(random, ROUTES[route][0]["tools"], DONORS),
        }
    elif roll < 0.35 and "grammar" in options:
        body |= {"grammar": mutations.spliced(random, GRAMMAR, mutations.WORDS + GRAMMAR.split())}
    elif roll < 0.65 and extra:
        body |= mutations.tree(random, extra, DONORS)
    else:
        body = mutations.tree(random, body, DONORS)
    data = json.dumps(body).replace("Infinity", "1e999").encode()
    picture = random.choice(PICTURES)
    picture = mutations.raw(random, picture) if random.random() < 0.5 else picture
    data = data.replace(PICTURE.encode(), encoded(picture).encode())
    data = mutations.raw(random, data) if random.random() < 0.05 else data
    return data.replace(SCRIPT.encode(), saying(calls.reply(random, style)[:700]).encode(), 1) if style else data


def damaged_call(random, style):
    """The arguments of `Client.call`. Only their contents change: the call always goes to the client's own server."""
    (route,) = random.choices([*ROUTES], WEIGHTS)
    route = GENERATE if route == "/api/embed" and style else route  # a scripted model has no hidden rows
    body = damaged_body(random, route, style)
    if random.random() < 0.9:
        return route, body, "POST", {}
    path = random.choice([route, *PLAIN_ROUTES])
    path = "/" + quote(mutations.text(random, path[1:]), errors="surrogatepass") if random.random() < 0.4 else path
    name, value = random.choice([*HEADERS.items()])
    value = bytes(byte for byte in mutations.text(random, value).encode(errors="replace") if byte >= 0x20)
    return path, body, random.choice(["GET", "GET", "POST", "DELETE", "OPTIONS"]), {name: value.strip() or b"x"}


def judged(result):
    kind = result.headers.get("content-type", "")
    if result.status != 200:
        assert 400 <= result.status < 500 and kind == "application/json" and result.refused(result.status), result
        return "refused"
    if "ndjson" in kind:
        assert result.events[-1].get("done") or "server failed" not in result.events[-1]["error"], result.events[-1]
        return "streamed"
    if "event-stream" in kind:
        assert result.events and "server_error" not in str(result.events[-1]), result.events[-1:]
        assert "api_error" not in str(result.events[-1]), result.events[-1]
        return "streamed"
    assert result.json if kind == "application/json" else result.data
    return "answered"


@contextmanager
def target(folder):
    with ExitStack() as stack:
        engines = {style: ScriptedEngine(style, Config(max_context=4096)) for style in (*SPEAKERS, *THOUGHTS)}
        engines["xml"] = ScriptedEngine("seeing", Config(max_context=4096))  # the same dialect, with images
        real = Engine(FIXTURES / "qwen3moe/model.gguf", Config(device="cpu", threads=1, max_context=256))
        clients = {
            style: stack.enter_context(serving(engine, max_queue=4, max_new=400 if style else 3))
            for style, engine in (engines | {None: stack.enter_context(real)}).items()
        }
        for client in clients.values():
            client.json(TEXT, {"prompt": "Loaded?", "max_tokens": 1})

        def attempt(random):
            client = clients[style := random.choice([*clients])]
            call = damaged_call(random, style)
            try:
                outcome = judged(client.call(*call))
                assert not (client.errors or any("Traceback" in line for line in client.log))
            except Exception as error:
                error.add_note("".join(line[-1200:] for line in client.log if "Traceback" in line))
                error.add_note(f"{style}: {call[2]} {call[0][:200]} {call[3]} {call[1][-1000:]}")
                raise
            finally:
                client.log.clear()
                for kept in ("prompts", "requests"):
                    getattr(client.engine, kept, []).clear()
            return outcome

        yield attempt
