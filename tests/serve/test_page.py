"""The page in headless Chromium. STRATA_TEST_SCREENSHOTS names a folder in which to keep pictures of it."""

import io
import json
import math
import os
import re
import socket
import time
from contextlib import contextmanager
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from strata import Config, Sampling
from strata.engine.requests import PromptProgress
from strata.settings import settings_of
from tests.serve.browser import DESKTOP, ENTER, ESCAPE, PHONE, RIGHT, TAB, chromium
from tests.serve.scripted import FOR_EVER, saying
from tests.serve.storyteller import Storyteller
from tests.serve.support import ROOT, SCRIPTED, eventually, process, serving

PAGE = ROOT / "strata/serve/page"
CONTEXT = 8192
LAST = "#log > :last-child"
REASONING = "They want the idea and a little code. A softmax over the top k scores shows it best."
ANSWER = r"""A **router** scores all experts for each token, and only the best $k$ of them run:

```python
def route(scores, k=2):
    best = np.argsort(scores)[-k:]  # the others stay idle
    return best, softmax(scores[best])
```

| Model | Experts in a layer | Used by a token |
|---|--:|--:|
| Small | 32 | 8 |
| Large | 512 | 10 |

The output is their weighted sum, $y = \sum_i g_i E_i(x)$."""

# Notes the texts that the page has `sent` to be rendered, and how many it has `rendered`.
SPY_ON_RENDERING = """((plainFetch) => Object.assign(window, { sent: [], rendered: 0, async fetch(path, options) {
  if (path != "markdown") return plainFetch(path, options);
  sent.push(JSON.parse(options.body).text);
  const tree = await (await plainFetch(path, options)).json();
  return { ok: true, json: async () => (setTimeout(() => rendered++), tree) };
} }) && null)(fetch)"""


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("profile")) as browser:
        browser.emulate(DESKTOP)
        yield browser


@pytest.fixture(scope="module")
def server():
    with serving(Storyteller("seeing", Config(max_context=CONTEXT))) as client:
        yield client
    assert not client.errors and not [line for line in client.log if "Traceback" in line]


@pytest.fixture
def model(server):
    yield server.engine
    server.engine.replies.clear()
    server.engine.allowance = math.inf
    server.engine.gate.set()


@contextmanager
def visiting(browser, url):
    """The page as on a first visit. It may leave no error in the console."""
    browser.devtools("Storage.clearDataForOrigin", origin=url, storageTypes="indexeddb")
    browser.visit(url)
    try:
        yield browser
        assert not browser.errors()
    finally:
        browser.visit("about:blank")


@pytest.fixture
def page(browser, server, model):
    with visiting(browser, server.url):
        browser.until("#model", "scripted on paper")
        yield browser


def says(model, *answers):
    model.replies.extend(f"Hm.\n</think>\n\n{answer}" for answer in answers)


def send(page, text):
    page.fill("#prompt", text)
    page.keys(ENTER)


def answered(page, count):
    """Waits until the chat has `count` answers, of which the last has ended and is rendered."""
    page.wait(f"$$('.answer').length == {count} && !$('[aria-busy=true], .answer > div > .part .pending')")


def on_screen(page):
    return page.run("$$('.bubble, .answer > div > .part').map((part) => part.innerText).filter(Boolean)")


def history(model):
    """The texts of the turns in the last prompt."""
    return re.findall(r"<\|im_start\|>\w+\n(?:<think>.*?</think>\n\n)?(.*?)<\|im_end\|>", model.prompts[-1], re.DOTALL)


def button(page, label, within=LAST):
    found = f"$$('{within} button').find((button) => [button.ariaLabel, button.textContent].includes({label!r}))"
    page.wait(f"{found}.focus() ?? true")
    page.keys(ENTER)


def reload(page):
    """Reading the store waits for the writes that have begun, which a user's reload would come after."""
    stored(page, "chats")
    page.reload()
    page.until("#model", "scripted")


def stored(page, table):
    return page.wait(
        "new Promise((give) => indexedDB.open('strata').onsuccess = ({ target: { result: database } }) => {"
        f"const request = database.transaction('{table}').objectStore('{table}').getAll();"
        "request.onsuccess = () => give(request.result);"
        "database.close(); })"
    )


def set_settings(page, **values):
    if not page.run("$('#settings').open"):
        page.click("[aria-controls=settings]")
    for name, value in values.items():
        page.click(f"[name={name}]") if value is True else page.fill(f"[name={name}]", value)


def keep(page, name):
    picture = page.screenshot()
    if folder := os.environ.get("STRATA_TEST_SCREENSHOTS"):
        Path(folder, f"{name}.png").write_bytes(picture)
    return np.asarray(Image.open(io.BytesIO(picture)).convert("L"))


def test_the_page_loads_nothing_from_elsewhere(scripted):
    assert "default-src 'self'" in scripted.call("/").headers["content-security-policy"]
    for path in PAGE.iterdir():
        served = scripted.call("/" if path.suffix == ".html" else f"/page/{path.name}").data
        assert served == path.read_bytes() and b"innerHTML" not in served
        assert not re.search(rb"://(?!www\.w3\.org/)", served)  # those are the names of SVG and MathML


def test_the_settings_have_the_samplers_bounds():
    fields = {}

    class Inputs(HTMLParser):
        def handle_starttag(self, tag, attributes):
            if "data-min" in (given := dict(attributes)):
                fields[given["name"]] = json.loads(given["data-min"]), json.loads(given["data-max"])

    Inputs().feed((PAGE / "index.html").read_text())
    del fields["max_tokens"]
    assert fields and fields.items() <= {member.name: each.bounds for member, each in settings_of(Sampling)}.items()


def test_it_fits_a_desktop_and_a_phone_in_light_and_dark(page, model):
    model.replies.append(f"{REASONING}\n</think>\n\n{ANSWER}")
    model.allowance = 20
    send(page, "How does a mixture of experts choose its experts?")
    page.until(".reasoning", r"^Reasoning…\s+They want the idea")
    model.allowance = math.inf
    answered(page, 1)
    page.click(".reasoning summary")
    page.until(".reasoning .prose p", re.escape(REASONING))
    assert page.texts(".code .keyword") == ["def", "return"] and page.texts("td.right") == ["32", "8", "512", "10"]
    assert page.run("$('math :is(msub, munder)').getBoundingClientRect().width") > 0
    page.until("#map-caption", r"^6,\d{3} of 24,576 experts are cached. Each row is one of 48 layers")

    try:
        for size, name in ((DESKTOP, "desktop"), (PHONE, "phone")):
            for scheme, lightness in (("light", range(225, 256)), ("dark", range(50))):
                page.emulate(size, scheme)
                page.wait(f"$$('dialog[open]').length == {2 if size == DESKTOP else 0}")
                assert int(keep(page, f"{name}-{scheme}").mean()) in lightness
                assert page.run("$$('html, #scroller, main').every((box) => box.scrollWidth <= box.clientWidth)")
                assert page.run("$('#prompt').offsetHeight") < 50
                assert page.run(f"$('#send').getBoundingClientRect().bottom <= {size[1]} && innerWidth") == size[0]
        page.press("[aria-controls=activity]", pointer="touch")
        page.wait("$('#activity').matches(':modal')")
    finally:
        page.emulate(DESKTOP)

    nodes = page.devtools("Accessibility.getFullAXTree")["nodes"]
    controls = [node for node in nodes if node.get("role", {}).get("value") in ("button", "textbox", "link", "image")]
    assert len(controls) > 10 and all(node["name"]["value"] for node in controls)


def test_a_wide_formula_and_many_images_stay_within_a_phone(page, model, tmp_path):
    says(model, f"So ${'x+' * 30}y$.")
    send(page, "Sum?")
    answered(page, 1)
    Image.new("RGB", (8, 8)).save(tmp_path / "dot.png")
    page.choose_file("#attach-files", "\n".join([str(tmp_path / "dot.png")] * 5))
    page.wait("$$('#attached img').length == 5")
    page.fill("#prompt", "line\n" * 10)
    try:
        page.emulate((PHONE[0], 330))  # what the keyboard leaves
        page.wait("innerHeight == 330 && !$('dialog[open]')")
        assert page.run("$('#scroller').scrollWidth") <= PHONE[0]
        assert page.run("$('#send').getBoundingClientRect().bottom") <= 330
    finally:
        page.emulate(DESKTOP)


def test_a_reply_can_run_nothing_and_load_nothing(page, model):
    with socket.create_server(("127.0.0.1", 0)) as mock:
        url = f"http://127.0.0.1:{mock.getsockname()[1]}"
        markup = [
            "<script>window.ran = 1</script>",
            f'<img src="{url}/a" onerror="window.ran = 1"> <iframe src="{url}/b"></iframe>',
            f'<link rel="stylesheet" href="{url}/c"> <meta http-equiv="refresh" content="0;{url}/d">',
            "[one](javascript:window.ran=1) [two](JAVA&#83;CRIPT:window.ran=1) <javascript:window.ran=1>",
            "[three](data:text/html,hello) [four](/status) ![five](data:image/png;base64,AAAA)",
            f"![a cat]({url}/e) ![][f] [a link]({url}/g)\n\n[f]: {url}/f",
            rf"$\href{{javascript:window.ran=1}}{{x}} \style{{background:url({url}/h)}}{{y}}$",
            f'```"><img src={url}/i>\n</code><script>window.ran = 1</script>\n```',
        ]
        text = "\n\n".join(markup)
        model.replies.append(f"{text}\n</think>\n\n{text}")
        send(page, markup[1])
        answered(page, 1)
        page.click(".reasoning summary")
        page.wait("$('.reasoning .code')")

        assert markup[0] in page.text(".answer") and page.text(".bubble") == markup[1]
        assert page.texts("#log :is(script, img, iframe, link, meta, [src], [style], [onerror], math [href])") == []
        links = page.run("$$('#log a').map((link) => [link.href, link.rel, link.target])")
        assert all(href.startswith(url) and rest == ["noopener noreferrer", "_blank"] for href, *rest in links)
        assert "[image: a cat]" in page.texts("#log a")
        page.run("$$('#log .prose :not(a, a *, button, button *)').forEach((each) => each.click?.())")
        keep(page, "harmless")  # which waits until all of it is drawn
        assert page.run("window.ran") is None
        mock.setblocking(False)
        with pytest.raises(BlockingIOError):  # no connection has come
            mock.accept()


def test_a_long_answer_is_rendered_piece_by_piece(page, model):
    section = (
        "## Part {0}\n\n1. One 🦩\n\n2. Two\n\n```c\nint x;\n\nint y;\n```\n\n| a |\n|---|\n| b |\n\nEnd of {0}.\n\n"
    )
    sections = [section.format(number) for number in range(10, 30)]
    page.run(SPY_ON_RENDERING)
    model.replies.append("</think>\n\n" + "".join(sections))
    model.allowance = 2
    send(page, "Go on.")
    five_sections = 5 * len(model.tokenizer.encode(sections[0]))
    for last in range(14, 30, 5):
        model.allowance += five_sections
        page.wait(f"!$('.pending') && $('.prose > p:last-child').textContent == 'End of {last}.'")
    streamed, sent = page.run("$('.answer .prose').outerHTML"), page.run("sent")
    assert max(map(len, sent)) < 6 * len(sections[0])

    page.run("window.first = $('.prose h2')")
    model.allowance = math.inf
    answered(page, 1)
    page.wait("sent.at(-1).includes('Part 10') && sent.at(-1).includes('Part 29')")
    page.wait("rendered == sent.length")
    assert page.run("first.isConnected") and page.run("$('.answer .prose').outerHTML") == streamed


def test_a_reload_keeps_the_chat_the_unsent_text_and_the_settings(page, model):
    set_settings(page, system="Be brief.", temperature="0,5")
    says(model, "One.", "Two, and so on.")
    send(page, "First")
    answered(page, 1)
    model.allowance = len(model.tokenizer.encode("Hm.\n</think>\n\nTwo"))
    send(page, "Second")
    page.until(LAST, "Two")
    page.fill("#prompt", "Third")
    time.sleep(1.1)  # a growing answer is stored once a second, and not only when the page closes
    model.allowance = 1
    eventually(lambda: "Two," in [message["content"] for message in stored(page, "messages")])
    reload(page)

    answered(page, 2)
    assert on_screen(page) == ["First", "One.", "Second", "Two,"] and "Continue" in page.text(LAST)
    assert (page.value("#prompt"), page.value("[name=system]")) == ("Third", "Be brief.")
    model.allowance = math.inf
    page.keys(ENTER)
    answered(page, 3)
    assert history(model) == ["Be brief.", "First", "One.", "Second", "Two,", "Third"]
    assert model.requests[-1].sampling.temperature == 0.5 and "<think>\nHm.\n</think>" in model.prompts[-1]


def test_the_screen_and_the_history_agree(page, model):
    model.allowance = 0
    page.fill("#prompt", "First")
    page.press("#send", times=2)
    page.until(LAST, "Reading")
    assert page.run("$('#send').ariaLabel") == "Stop"
    page.click("#send")
    page.until(LAST, "Stopped before the answer began")

    eventually(lambda: not model.busy)
    says(model, "Half of it")
    model.allowance = len(model.tokenizer.encode("Hm.\n</think>\n\nHalf"))
    send(page, "Second")
    page.until(LAST, "Half")
    assert history(model) == ["First", "Second"]
    page.click(".reasoning summary")  # which takes the focus from the message box
    page.keys(ESCAPE)
    page.until(LAST, "Stopped")

    model.replies.append(" and the rest.")
    model.allowance = math.inf
    button(page, "Continue")
    answered(page, 2)
    assert on_screen(page) == ["First", "Second", "Half and the rest."] and model.prompts[-1].endswith("\n\nHalf")


def test_editing_retrying_and_copying_lose_no_version(page, model):
    says(model, "One.", "**Uno.**", "Two.")
    send(page, "First")
    answered(page, 1)
    button(page, "Retry")
    page.until(LAST, r"Uno[^]*2 / 2")
    answered(page, 1)
    assert history(model) == ["First"]
    page.devtools("Browser.grantPermissions", permissions=["clipboardReadWrite", "clipboardSanitizedWrite"])
    button(page, "Copy")
    page.wait("navigator.clipboard.readText().then((text) => text == '**Uno.**')")

    button(page, "Edit", within=".question")
    page.keys(", ed")
    reload(page)
    page.wait("document.activeElement.closest('.editor')")
    page.keys("ited" + ENTER)
    page.until(LAST, "Two")
    answered(page, 1)
    assert history(model) == ["First, edited"]
    button(page, "Previous version", within=".question")
    assert not page.run("$('.editor')")
    button(page, "Previous version")
    button(page, "Edit")
    page.keys(" Mine." + ENTER)
    send(page, "Next")
    answered(page, 2)
    assert history(model) == ["First", "One. Mine.", "Next"] == on_screen(page)[:3]


def test_a_killed_server_gives_a_plain_message_and_a_clean_retry(browser):
    question = FOR_EVER + saying("</think>\n\nOnce")
    with process(*SCRIPTED) as first, visiting(browser, first.url) as page:
        page.until("#model", "scripted")
        send(page, question)
        page.until(LAST, "Once")
        first.process.kill()
        page.until(f"{LAST} .ending", "The connection to the server was lost")
        page.until("#notices", "The server does not answer")
        assert set(page.texts("#activity dl:first-of-type dt + dd")) == {"–"} and page.value("#prompt") == ""

        with serving(Storyteller(), port=int(first.url.rpartition(":")[2]), alias="another") as second:
            page.until("#model", "another")
            page.keys(ENTER)
            page.until(LAST, "Yes")
            assert history(second.engine) == [question] and on_screen(page) == [question, "Yes."]
            assert page.text("#notices") == ""


def test_a_full_context_shows_the_chats_share_and_offers_a_new_chat(page, model):
    send(page, "x" * (CONTEXT + 100))
    page.until(LAST, r"This message takes 8,\d{3} tokens.*8,192.*Shorten it")
    page.click("#chats [data-new-chat]")
    send(page, "x" * (CONTEXT * 3 // 4))
    answered(page, 1)
    assert page.text("#context") == "75% of the context"
    send(page, question := "y" * (CONTEXT // 4))
    page.until(LAST, r"This chat takes 8,\d{3} tokens")
    button(page, "Ask in a new chat")
    assert on_screen(page) == [] and page.value("#prompt") == question

    says(model, "z " * CONTEXT)
    send(page, "x" * (CONTEXT - 300))
    page.until(LAST, "This chat has filled the model’s context[^]*New chat")
    assert page.text("#context") == "100% of the context"


def test_a_long_prompt_shows_its_progress_and_the_meters_are_live(page, model):
    page.until("#speed", "^0 tokens/s")
    assert page.texts("#running, #hits, #drafts") == ["0", "–", "–"]  # whatever the totals are
    model.gate.clear()  # the first step does not end
    model.replies.append("a" * 1000)
    send(page, "x" * 4000)
    page.until(LAST, r"Reading 4,0\d\d tokens")
    page.until("#running", "^1$")

    model.allowance = 0
    model.progress.append(PromptProgress(total=4000, processed=1000, time_ms=10_000))
    model.gate.set()
    page.until(LAST, "Reading 4,000 tokens: 25%, about 30 seconds left")
    assert page.value("progress") == 0.25
    page.run(
        "new MutationObserver(() => (window.wasLive ||= $('#hits').innerText == '90%' && "
        "parseFloat($('#speed').innerText) > 0)).observe($('#activity'), { subtree: true, childList: true })"
    )
    model.allowance = 200
    page.wait("wasLive")
    model.allowance = math.inf
    page.wait("['#speed', '#running', '#drafts', '#hits'].map((id) => $(id).innerText) == '0 tokens/s,0,75%,–'")

    painted = page.run(
        "((map) => map.getContext('2d').getImageData(0, 0, map.width, 1).data.filter((_, i) => i % 4 == 3).join())"
        "($('#experts canvas'))"
    )
    assert [alpha == "255" for alpha in painted.split(",")] == model.expert_map()[0].tolist()


def test_shaded_tokens_are_read_by_mouse_keyboard_and_touch(page, model):
    set_settings(page, shade=True)
    says(model, answer := "a日本 🦩 語")
    send(page, "Japanese?")
    answered(page, 1)
    shaded = ".answer > div > .part .token"
    assert on_screen(page)[1] == answer and "日" in page.texts(shaded)

    page.run("$('.reasoning summary').focus()")
    page.keys(TAB)
    page.until("#alternatives", r"^A\s[^]*\na\s*\(chosen\)\s+[\d.]+%")
    page.keys(RIGHT)
    page.until("#alternatives", r"Token 1 of 3[^]*‹E6›[^]*Token 3 of 3[^]*日\s*\(chosen\)")
    assert "\ufffd" not in page.text("body")
    page.keys(ESCAPE)
    assert page.run("$('#alternatives').hidden")
    page.press(f"{shaded}:last-child")
    page.until("#alternatives", "語")

    page.emulate(PHONE)
    try:
        page.wait("!$('dialog[open]')")
        page.press(f"{shaded}[data-index='{page.texts(shaded).index('本')}']", pointer="touch")
        page.wait("!$('#alternatives').hidden && $('#alternatives').innerText.includes('本')")
        assert page.run(
            "((box) => box.left >= 0 && box.right <= innerWidth)($('#alternatives').getBoundingClientRect())"
        )
    finally:
        page.emulate(DESKTOP)


def test_a_server_with_a_key_asks_for_it(browser):
    with serving(Storyteller(), api_keys=["a1"]) as client, visiting(browser, client.url) as page:
        assert client.call("/markdown", {"text": "a"}).status == 401
        page.wait("$('#key').matches(':modal') && document.activeElement == $('#key input')")
        for wrong, complaint in (("é", "only ASCII"), ("a2", "does not take")):
            page.fill("#key input", wrong)
            page.keys(ENTER)
            page.until("#key-problem", complaint)
        page.fill("#key input", " a1 ")
        page.keys(ENTER)
        page.until("#model", "scripted")
        reload(page)
        send(page, "Hi")
        answered(page, 1)
        assert on_screen(page) == ["Hi", "Yes."]


def test_numbers_are_exact_or_refused_and_the_box_grows(page, model):
    height = "$('#prompt').offsetHeight"
    one_row, asked = page.run(height), len(model.requests)
    set_settings(page, temperature="-1", seed=str(2**64))
    page.click("[aria-controls=activity]")
    send(page, "line\n" * 40)
    page.wait("document.activeElement.name == 'temperature'")
    assert page.texts("#settings .problem:not(:empty)") == ["Give a number of 0 or more.", f"Give {2**64 - 1} at most."]
    assert len(model.requests) == asked and page.run(height) > 8 * one_row

    set_settings(page, temperature="0", seed=(seed := "12345678901234567891"))
    page.click("#send")
    answered(page, 1)
    page.click(".figures button")
    assert model.requests[-1].sampling.seed == int(seed) and seed in page.text(".figures")
    assert page.run(height) == one_row


def test_chats_are_named_found_exported_and_deleted(page, model, tmp_path):
    for question in ("Rivers", "Lakes"):
        says(model, f"About {question[::-1]}.")
        send(page, question)
        answered(page, 1)
        page.click("#chats [data-new-chat]")
    page.fill("#prompt", "Seas")
    assert page.texts("#list a") == ["Unsent: Seas", "Lakes", "Rivers"]
    page.click("#list .row:last-child a")
    page.until("#log", "About sreviR")
    button(page, "Rename “Rivers”", within="#list")
    page.keys("Streams" + ENTER)
    page.until("#title", "^Streams$")
    page.fill("#search", "SEKAL")
    page.wait("$$('#list a').map((link) => link.innerText) == 'Lakes'")
    page.fill("#search", " ")

    page.devtools("Browser.setDownloadBehavior", behavior="allow", downloadPath=str(tmp_path))
    page.click("#export")
    (export,) = eventually(lambda: list(tmp_path.glob("strata-chats-*.json")))
    page.click("#list .row:last-child a")
    button(page, "Delete “Streams”", within="#list")
    page.click("#confirm .danger")
    page.until("#title", "New chat")
    assert {message["content"] for message in stored(page, "messages")} == {"Lakes", "About sekaL."}

    backup = json.loads(export.read_text())
    looped = [message | {"parent": message["id"]} for message in backup["messages"]]
    for changes, complaint in (({"version": 2}, "has version 2"), ({"messages": looped}, "is damaged")):
        (tmp_path / "other.json").write_text(json.dumps(backup | changes))
        page.choose_file("#import-file", tmp_path / "other.json")
        page.until("#notices", complaint)
    page.choose_file("#import-file", export)
    page.until("#notices", "Imported 1 chat and 2 messages")
    page.click("#list .row:last-child a")
    page.until("#log", "About sreviR")

    page.fill("#search", "ponds")
    says(model, "Ponds too.")
    button(page, "Retry")
    page.wait("$$('#list a').map((link) => link.innerText) == 'Streams'")


def test_an_unsent_chat_that_went_on_elsewhere_is_imported_and_painted_in_few_steps(page, tmp_path):
    page.fill("#prompt", "Unsent")
    (chat,) = eventually(lambda: stored(page, "chats"))
    common = {"chat": chat["id"], "content": "Text", "reasoning": "", "images": [], "ending": "done"}
    messages = [
        common | {"id": str(at), "parent": str(at - 1) if at else None, "role": ("user", "assistant")[at % 2]}
        for at in range(30)
    ]
    chat |= {"title": "Long", "leaf": "29", "draft": {"text": "", "images": []}}
    backup = {"format": "strata-chats", "version": 1, "chats": [chat], "messages": messages, "images": []}
    (tmp_path / "long.json").write_text(json.dumps(backup))
    page.run(
        "new MutationObserver(() => (window.steps ??= new Set()).add($$('.prose p').length))"
        ".observe($('#log'), { subtree: true, childList: true })"
    )
    page.choose_file("#import-file", tmp_path / "long.json")
    page.until("#notices", "Imported 1 chat and 30 messages")
    answered(page, 15)
    assert page.texts("#list a") == ["Long"] and page.value("#prompt") == "Unsent"
    assert page.run("[...steps]") == [0, 1, 3, 7, 15]


def test_images_are_attached_pasted_kept_and_sent(page, model, tmp_path):
    Image.new("RGB", (64, 32), "red").save(tmp_path / "red.png")
    Image.new("RGB", (3000, 60), "blue").save(tmp_path / "wide.bmp")
    (tmp_path / "notes.png").write_text("This is text.")
    for name in ("red.png", "wide.bmp", "notes.png"):
        page.choose_file("#attach-files", tmp_path / name)
    page.until("#notices", "“notes.png” cannot be read as an image")
    page.run(
        "((data) => (data.items.add(new File([Uint8Array.from(atob($('#attached img').src.split(',')[1]), "
        "(byte) => byte.charCodeAt())], 'pasted.png', { type: 'image/png' })), "
        "$('#prompt').dispatchEvent(new ClipboardEvent('paste', { clipboardData: data }))))(new DataTransfer())"
    )
    button(page, "Remove pasted.png", within="#attached")
    reload(page)
    send(page, "Which colours?")
    answered(page, 1)
    page.wait("$$('.question img').map((image) => image.naturalWidth) == '64,2560' && !$('#attached img')")
    send(page, "And now?")
    answered(page, 2)
    red, blue = (image.tiles[0, 0, 0].tolist() for image in model.requests[-1].images)
    assert red == [255, 0, 0] and blue == pytest.approx([0, 0, 255], abs=3) and len(stored(page, "images")) == 2


def test_two_tabs_in_one_chat_lose_nothing(page, model):
    send(page, "First")
    answered(page, 1)
    says(model, "For one.", "For two.")
    button(page, "Edit")
    model.allowance = 0
    send(page, "From one")
    page.until(LAST, "Reading")
    assert page.run("$('.editor .primary').disabled")
    one, address = page.do("window"), page.do("url")

    two = page.new_tab()
    try:
        page.visit(address)
        answered(page, 2)
        send(page, "From two")
        page.until(LAST, "Reading")
        model.allowance = math.inf
        page.wait("/For one[^]*For two/.test($('#log').innerText)")
        page.fill("#prompt", "Unsent")
        page.switch_to(one)
        page.wait("$('#prompt').value == 'Unsent' && !$('.editor .primary').disabled")
        button(page, "Cancel", within=".editor")
    finally:
        page.switch_to(two)
        page.close_tab()
    reload(page)
    answered(page, 3)
    assert on_screen(page) == ["First", "Yes.", "From one", "For one.", "From two", "For two."]


def test_a_full_store_loses_nothing_and_a_newer_one_is_left_alone(browser):
    with serving(Storyteller()) as client:
        browser.devtools("Storage.overrideQuotaForOrigin", origin=client.url, quotaSize=1)
        with visiting(browser, client.url) as page:
            page.until("#model", "scripted")
            send(page, "Hi")
            page.until("#notices", "storage is full")
            answered(page, 1)
            page.click("#chats [data-new-chat]")
            page.click("#list a")
            answered(page, 1)
            assert on_screen(page) == ["Hi", "Yes."]

            page.devtools("Storage.overrideQuotaForOrigin", origin=client.url)
            button(page, "Try again", within="#notices")
            page.until("#notices", "^$")
            page.wait(
                "new Promise((give) => indexedDB.open('strata', 2).onsuccess = "
                "({ target: { result: database } }) => give(!database.close()))"
            )
            reload(page)
            page.until("#notices", "stored by a newer Strata")
            assert {message["content"] for message in stored(page, "messages")} == {"Hi", "Yes."}
