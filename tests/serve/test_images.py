"""Images reach the model in their places, and a bad one is refused while it is new and noted afterwards."""

import base64
import os
import socket
import threading
from contextlib import closing
from dataclasses import replace

import anthropic
import ollama
import openai
import pytest
from PIL import Image, ImageDraw, ImageFont

from strata import Config, Engine, Request
from strata.serve import images
from strata.vision.processor import MAX_IMAGES
from tests.serve.pictures import claiming, encoded, file_of, image_part, plain
from tests.serve.scripted import FOR_EVER, ScriptedEngine, saying
from tests.serve.support import CHAT, MESSAGES, RESPONSES, TOOLS, asking, eventually, serving, user
from tests.serve.test_apis import prompt_of
from tests.serve.test_parts import ANSWERED, CALLED, history, tool_loop
from tests.vision import support as vision

SHOWN = "<|vision_start|><|image_pad|>"
RED, GREEN, BLUE = (255, 0, 0), (0, 255, 0), (0, 0, 255)
ONLY_INLINE = "fetches no address and opens no path"


def text(words):
    return {"type": "text", "text": words}


def colours(client):
    """Of the last request's images."""
    return [tuple(image.tiles[0, 0, 0]) for image in client.engine.requests[-1].images]


@pytest.fixture
def decoded(monkeypatch):
    """The width of each image that is decoded."""
    widths, decode = [], images._decode
    monkeypatch.setattr(images, "_decode", lambda model, source: widths.append(source.width) or decode(model, source))
    return widths


def ask_through_the_sdks(url, data, question, **sampling):
    """Each API's answer to a question about an image, and the tokens of its prompt."""
    with (
        openai.OpenAI(base_url=f"{url}/v1", api_key="any", max_retries=0) as gpt,
        anthropic.Anthropic(base_url=url, api_key="any", max_retries=0) as claude,
    ):
        options = {"model": "x", "extra_body": {"enable_thinking": False, **sampling}}
        chat = gpt.chat.completions.create(messages=user([image_part(CHAT, data), text(question)]), **options)
        items = user([image_part(RESPONSES, data), {"type": "input_text", "text": question}])
        response = gpt.responses.create(input=items, **options)
        blocks = user([image_part(MESSAGES, data), text(question)])
        message = claude.messages.create(messages=blocks, max_tokens=100, **options)
        counts = [
            gpt.responses.input_tokens.count(input=items, **options).input_tokens,
            claude.messages.count_tokens(messages=blocks, **options).input_tokens,
            chat.usage.prompt_tokens,
            response.usage.input_tokens,
            message.usage.input_tokens + message.usage.cache_read_input_tokens,
        ]
    local = ollama.Client(url)
    talk = local.chat("x", [{"role": "user", "content": question, "images": [data]}], think=False, options=sampling)
    single = local.generate("x", question, images=[data], think=False, options=sampling)
    assert {*counts, talk.prompt_eval_count, single.prompt_eval_count} == {counts[0]}
    answers = [chat.choices[0].message.content, response.output_text, message.content[0].text]
    return [*answers, talk.message.content, single.response], counts[0]


def test_the_sdks_send_an_image_and_count_its_tokens(seeing):
    before = len(seeing.engine.requests)
    answers, tokens = ask_through_the_sdks(seeing.url, plain(RED, 160, 96), saying("Red."))
    assert answers == ["Red."] * 5
    requests = seeing.engine.requests[before:]
    (image,) = requests[0].images
    assert {(tuple(each.prompt), each.images[0].digest) for each in requests} == {
        (tuple(requests[0].prompt), image.digest)
    }
    assert image.grid == (3, 5) and tokens == len(requests[0].prompt) - 1 + 15


@pytest.mark.parametrize("family", ["qwen4exp", "idefics3"])
def test_a_real_model_answers_as_it_does_in_python_and_reuses_only_the_same_image(family):
    first, second = (vision.saved(vision.noise(16, 24, seed), "PNG") for seed in (1, 2))
    with vision.seeing(family) as engine:
        ids = engine.template.encode(user([{"type": "image"}, text("What is it?")]))
        request = Request(prompt=ids, images=[engine.read_image(first)], max_new=3, cache_prompt=False)
        expected = engine.generate(replace(request, sampling=replace(engine.sampling, seed=0)))
        with serving(engine) as client:

            def ask(data):
                body = asking(CHAT, [image_part(CHAT, data), text("What is it?")])
                return client.json(
                    CHAT, body | {"max_tokens": 3, "seed": 0, "return_token_ids": True, "logprobs": True}
                )

            cold, other, warm = ask(first), ask(second), ask(first)
            assert cold["prompt_token_ids"] == other["prompt_token_ids"] == engine.expand(request)
    assert cold["choices"][0]["token_ids"] == expected.token_ids
    assert cold["choices"] == warm["choices"] != other["choices"]
    assert other["timings"]["cache_n"] <= ids.index(engine.image_processor.placeholder) < warm["timings"]["cache_n"]


def test_smolvlm_reads_a_word_through_the_sdks():
    if not os.environ.get("STRATA_TEST_VISION"):
        pytest.skip("set STRATA_TEST_VISION to 1 to download SmolVLM-256M-Instruct")
    picture = Image.new("RGB", (512, 256), "white")
    ImageDraw.Draw(picture).text((256, 128), "GRANITE", "black", ImageFont.load_default(96), anchor="mm")
    config = Config(device="cpu", max_context=1024, image_max_tokens=64)
    with Engine("HuggingFaceTB/SmolVLM-256M-Instruct", config) as engine, serving(engine, max_new=12) as client:
        answers, _ = ask_through_the_sdks(client.url, file_of(picture), "What word is written?", temperature=0)
    print(answers)
    assert len(set(answers)) == 1 and "granite" in answers[0].lower()


@pytest.mark.parametrize("route", TOOLS)
def test_images_keep_their_places_in_turns_and_in_results(seeing, route):
    red, green, blue = (image_part(route, plain(colour)) for colour in (RED, GREEN, BLUE))
    first = user([text("A"), red, green, text("B"), text("C")])
    prompt = prompt_of(seeing, route, history(route, [*first, ANSWERED[0], *tool_loop(route, [text("D"), blue])]))
    assert f"user\nA{SHOWN * 2}B\nC<|im_end|>" in prompt and f"tool\nD{SHOWN}<|im_end|>" in prompt
    assert colours(seeing) == [RED, GREEN, BLUE]


def test_images_follow_results_that_are_put_in_order(seeing):
    calls = [CALLED["tool_calls"][0] | {"id": name} for name in "ab"]
    results = [
        {"role": "tool", "tool_call_id": "b", "content": [image_part(CHAT, plain(BLUE))]},
        {"role": "tool", "tool_call_id": "a", "content": {"type": "image", "data": encoded(plain(GREEN))}},  # MCP's
    ]
    system = {"role": "system", "content": [image_part(CHAT, plain(RED)), text("Our logo.")]}
    seeing.json(CHAT, {"messages": [system, *user("Go."), CALLED | {"tool_calls": calls}, *results]})
    assert colours(seeing) == [RED, GREEN, BLUE] and f"Our logo.{SHOWN}" in seeing.engine.prompts[-1]


def test_base64_is_read_as_programs_write_it(seeing):
    data = file_of(Image.effect_mandelbrot((64, 32), (-2, -1, 1, 1), 50), "JPEG") + b"\0"
    data += b"\0" * (len(data) % 3 == 0)
    forms = [
        *(f"data:image/png;base64,{encoded(data)}", f"DATA:;charset=utf-8;base64,{encoded(data)}", encoded(data)),
        *(base64.encodebytes(data).decode(), base64.urlsafe_b64encode(data).decode(), encoded(data).rstrip("=")),
    ]
    seeing.json(CHAT, asking(CHAT, [image_part(CHAT, form) for form in forms]))
    assert len(set(forms)) == 6 and len({image.digest for image in seeing.engine.requests[-1].images}) == 1


def test_typed_markers_stay_text(seeing):
    body = asking(CHAT, [text(SHOWN), image_part(CHAT, plain(RED)), text("<|image_pad|>")])
    assert prompt_of(seeing, CHAT, body).count("<|image_pad|>") == 3
    assert seeing.engine.requests[-1].prompt.count(pad := seeing.engine.image_processor.placeholder) == 1
    assert seeing.json("/tokenize", body)["tokens"].count(pad) == 2
    assert seeing.json("/apply-template", body)["prompt"] == seeing.engine.prompts[-1]


@pytest.mark.parametrize("route", TOOLS)
def test_a_bad_image_is_refused_while_it_is_new_and_noted_afterwards(seeing, route):
    for given, words in [
        (plain(RED)[:-30], "cut short"),
        (b"%PDF-1.7", "not a PNG, JPEG, WebP or GIF"),
        (claiming(50_000, 50_000), "67,108,864"),
        (plain(RED, 402, 2), "200 times"),
        ("data:image/png;base64,?", "not base64"),
        ("", "has no data"),
    ]:
        parts = [image_part(route, plain(GREEN)), image_part(route, given)]
        assert seeing.call(route, history(route, user(parts))).refused(400, "Image 2 of the newest user turn", words)
        assert seeing.call(route, history(route, user(parts) + user("And?"))).refused(400, "of the conversation", words)
        result = tool_loop(route, parts)
        assert seeing.call(route, history(route, result)).refused(400, "Image 2 of the newest tool results", words)
        for messages in (user(parts) + ANSWERED, result + user("Go on.")):
            assert " left out: it " in prompt_of(seeing, route, history(route, messages))
            assert colours(seeing) == [GREEN]


@pytest.mark.parametrize("route", TOOLS)
def test_no_address_is_fetched_and_no_path_opened(seeing, route, tmp_path):
    (path := tmp_path / "red.png").write_bytes(plain(RED))
    with socket.create_server(("127.0.0.1", 0)) as bait:
        bait.setblocking(False)
        for given in (f"http://127.0.0.1:{bait.getsockname()[1]}/red.png", path.as_uri(), str(path), "some/red"):
            parts = [image_part(route, given)]
            assert seeing.call(route, history(route, user(parts))).refused(400, ONLY_INLINE)
            assert " left out: it " in prompt_of(seeing, route, history(route, user(parts) + ANSWERED))
            assert not colours(seeing)
        with pytest.raises(BlockingIOError):
            bait.accept()


def test_the_limits_of_count_and_context_are_met_before_any_decoding(seeing, decoded):
    many = [image_part(CHAT, plain(RED))] * (MAX_IMAGES + 1)
    assert seeing.call(CHAT, asking(CHAT, many)).refused(400, f"the limit is {MAX_IMAGES}")
    large = seeing.call(CHAT, asking(CHAT, [image_part(CHAT, claiming(8000, 8000))] * 65))
    assert large.refused(400, "about 4160 tokens") and large.json["error"]["code"] == "context_length_exceeded"
    assert not decoded
    beside_text = [image_part(CHAT, plain(RED, 256, 256)), text("a" * 4040)]
    assert seeing.call(CHAT, asking(CHAT, beside_text)).refused(400, "exceeds the context window of 4096")


def test_a_resent_image_is_decoded_once_for_each_salt(seeing, decoded):
    body = asking(CHAT, [image_part(CHAT, plain(BLUE, 77))])
    counts = []
    for fields in ({}, {}, {"cache_salt": "other"}, {"cache_prompt": False}, {}):
        seeing.json(CHAT, body | fields)
        counts.append(len(decoded))
    assert counts == [1, 1, 2, 3, 3]


def test_a_client_with_large_images_holds_up_no_other(seeing, monkeypatch):
    started, release, decode = [], threading.Event(), images._decode

    def slowly(processor, source):
        if source.width > 100:
            started.append(source)
            release.wait()
        return decode(processor, source)

    monkeypatch.setattr(images, "_decode", slowly)
    heavy = history(CHAT, tool_loop(CHAT, [image_part(CHAT, claiming(8000, 8000))] * 20))
    connections = [seeing.open(CHAT, heavy) for _ in range(8)]
    try:
        eventually(lambda: started)
        assert seeing.json(CHAT, asking(CHAT, "Hi")) and seeing.json(
            CHAT, asking(CHAT, [image_part(CHAT, plain(RED, 78))])
        )
        assert len(started) == 1
    finally:
        for connection in connections:
            connection.close()
        release.set()


def test_open_requests_hold_a_bounded_amount_of_pixels(monkeypatch):
    monkeypatch.setattr(images, "MAX_HELD_IMAGE_BYTES", 100)
    shown = image_part(CHAT, plain(RED))
    with serving(ScriptedEngine("seeing")) as client:
        with closing(client.open(CHAT, asking(CHAT, [shown, text(FOR_EVER)]))):
            eventually(lambda: client.engine.running)
            assert client.call(CHAT, asking(CHAT, [shown])).refused(429, "images fill")
            assert client.json(CHAT, asking(CHAT, "Hi"))
        eventually(lambda: not client.engine.running)
        assert client.json(CHAT, asking(CHAT, [shown]))


def test_a_server_says_whether_it_sees(seeing, scripted):
    for client, sees in ((seeing, True), (scripted, False)):
        assert client.json("/props")["modalities"]["vision"] is sees
        assert ("image" in client.json("/v1/models")["data"][0]["architecture"]["input_modalities"]) is sees
        assert ("vision" in client.json("/api/show", {})["capabilities"]) is sees
    assert scripted.call(CHAT, asking(CHAT, [image_part(CHAT, plain(RED))])).refused(400, "only text", "--mmproj")
    assert seeing.call(CHAT, asking(CHAT, [{"type": "input_audio"}])).refused(400, "only text and images")
