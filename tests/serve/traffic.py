"""Mixed requests from many clients at once: sound ones, malformed ones, and ones whose client leaves."""

import json
import random
import socket
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from tests.serve.support import CHAT, LLAMA, MESSAGES, RESPONSES, TEXT, TOOLS, asking, eventually, finish

TOPICS = ["def add(a, b):", "Return the sum.", "class Node:\n    ", "щё 🦩 " * 3, "import os\n" * 12]
EXTRAS = [
    {},
    {"stop": ["(", "e r"]},
    {"logit_bias": {"200": 6, "130": 6}},  # bytes that make broken characters
    {"cache_prompt": False},
    {"json_schema": {"type": "array", "items": {"type": "integer"}}},
    {"presence_penalty": 1.0, "top_k": 5},
]
HEAVY_SECONDS = 1200
FLAWS = [{"top_p": 3}, {"max_tokens": "many"}, {"logit_bias": {"99999": 1}}, {"stop": [7]}, {"seed": 0.5}]


def one(client, number):
    """Make the request of this number, check what comes back, and return its kind."""
    draw = random.Random(number)
    route = draw.choice([CHAT, TEXT, MESSAGES, RESPONSES, LLAMA])
    body = asking(route, draw.choice(TOPICS)) | {"max_tokens": draw.randint(1, 8), "seed": number} | draw.choice(EXTRAS)
    if route in TOOLS and draw.random() < 0.1:
        body |= {"tools": TOOLS[route], "tool_choice": {"type": "any" if route == MESSAGES else "required"}}
    kind = draw.choices(["sound", "flawed", "garbled", "too long", "left", "half sent"], [8, 2, 2, 1, 3, 1])[0]
    data = json.dumps(body).encode()
    if kind == "sound":
        client.both(route, body)
    elif kind == "flawed":
        assert client.call(route, body | draw.choice(FLAWS)).refused(400)
    elif kind == "garbled":
        assert client.call(route, data[: draw.randrange(len(data))]).refused(400, "JSON")
    elif kind == "too long":
        assert client.call(route, asking(route, "\x01" * 5000)).refused(400, "exceeds the context window")
    elif kind == "half sent":
        client.open(route, data[:9], headers={"Content-Length": str(len(data))}).close()
    else:
        streamed = draw.random() < 0.7
        endless = asking(route, body.get("prompt", "Go.")) | {"ignore_eos": True, "stream": streamed}
        with closing(client.open(route, endless)) as connection:
            if streamed and draw.random() < 0.7:
                with connection.getresponse() as response:
                    assert response.status == 200 and all(response.readline() for _ in range(draw.randint(1, 9)))
            connection.sock.shutdown(socket.SHUT_RDWR)
    return kind


def one_heavy(client, heavy):
    """Its clients first leave after a second, and then come again and stay."""
    leaving = heavy.send(client)
    time.sleep(1)
    for connection in leaving:
        connection.close()
    staying = heavy.send(client)
    for connection in staying:
        connection.sock.settimeout(HEAVY_SECONDS)
    for result in map(finish, staying):
        assert result.status in heavy.statuses, (result.status, result.data[:300])
        assert b'data: {"error":' not in result.data, result.data[-300:]
    return "heavy"


def mix(client, numbers, clients, heavy=()):
    """Counts by kind. Afterwards the server must be idle, with every page free and no answer failed."""
    with ThreadPoolExecutor(clients) as pool, ThreadPoolExecutor(4) as heavy_pool:
        heavy_kinds = heavy_pool.map(lambda request: one_heavy(client, request), heavy)
        kinds = Counter(pool.map(lambda number: one(client, number), numbers)) + Counter(heavy_kinds)
    eventually(lambda: not any(client.status()[key] for key in ("running", "waiting")))
    status = client.status()
    assert status["free_pages"] == status["pages"] and not status["answers"]["error"]
    return kinds
