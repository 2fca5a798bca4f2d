"""The page in headless Chromium, driven through WebDriver. STRATA_TEST_SCREENSHOT names a PNG file to keep."""

import base64
import os
import re
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.serve.scripted import FOR_EVER, ScriptedEngine, saying
from tests.serve.support import ROOT, Client, eventually, serving

FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync", "--window-size=1200,800"),
    *("--disable-background-networking", "--disable-component-update"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
ENTER = "\ue007"


class Browser:
    def __init__(self, driver, session):
        self.driver, self.path = driver, f"/session/{session}"

    def do(self, command, body=None):
        return self.driver.json(f"{self.path}/{command}", body)["value"]

    def on(self, selector, command, body=None):
        (element,) = self.do("element", {"using": "css selector", "value": selector}).values()
        return self.do(f"element/{element}/{command}", body)

    def type(self, selector, keys):
        self.on(selector, "value", {"text": keys})

    def until(self, selector, pattern):
        return eventually(lambda: re.search(pattern, self.on(selector, "text")))

    def run(self, script):
        return self.do("execute/sync", {"script": f"return {script}", "args": []})


@contextmanager
def chromium(profile):
    browser, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (browser and driver):
        pytest.skip("needs chromium and chromedriver on PATH")
    flags = [*FLAGS, f"--user-data-dir={profile}", *["--no-sandbox"] * (os.geteuid() == 0)]
    wanted = {"goog:chromeOptions": {"binary": browser, "args": flags}, "goog:loggingPrefs": {"browser": "ALL"}}
    with subprocess.Popen([driver, "--port=0"], stdout=subprocess.PIPE, text=True) as child:
        try:
            port = next(found[1] for line in child.stdout if (found := re.search(r"successfully on port (\d+)", line)))
            client = Client(f"http://127.0.0.1:{port}")
            session = client.json("/session", {"capabilities": {"alwaysMatch": wanted}})["value"]["sessionId"]
            try:
                yield Browser(client, session)
            finally:
                client.call(f"/session/{session}", method="DELETE")
        finally:
            child.terminate()


def test_the_page_loads_nothing_from_elsewhere(scripted):
    assert "default-src 'self'" in scripted.call("/").headers["content-security-policy"]
    for path in (ROOT / "strata/serve/page").iterdir():
        served = scripted.call("/" if path.suffix == ".html" else f"/page/{path.name}").data
        assert served == path.read_bytes() and b"://" not in served and b"innerHTML" not in served


def test_a_chat_in_a_browser(tmp_path):
    answer = "A <b>flamingo</b> 🦩\nstands on one leg."
    with chromium(tmp_path) as page, serving(ScriptedEngine(), api_keys=["a1"]) as client:
        page.do("url", {"url": client.url})
        page.until("#model", "API key is missing")
        page.type("#key", "a1")
        page.until("#model", "scripted on paper")
        page.until("#legend", r"^\d+ of 24576 cached, 90.0% hits")

        page.on("#shade", "click", {})
        page.type("#prompt", saying(f"Birds, then.\n</think>\n\n{answer}") + ENTER)
        page.until("#log", r"3 of 4 drafts accepted")
        assert page.on(".content", "property/innerText") == answer
        assert page.on("details", "text") == "Reasoning\nBirds, then."
        assert page.run("new Set([...document.querySelectorAll('.token')].map(t => t.style.cssText)).size") > 5
        page.until("#drafts", "75.0%")

        page.on("#shade", "click", {})
        page.type("#prompt", FOR_EVER + saying("") + ENTER)
        page.until("#running", "^1$")
        page.until("#speed", r"^[1-9]")
        assert "<think>\nBirds, then.\n</think>\n\nA <b>" in client.engine.prompts[-1]
        if name := os.environ.get("STRATA_TEST_SCREENSHOT"):
            Path(name).write_bytes(base64.b64decode(page.do("screenshot")))
        page.on("#send", "click", {})
        page.until("#log", "Stopped$")
        page.until("#running", "^0$")

        page.type("#temperature", "1e9")
        page.type("#prompt", "Hot?" + ENTER)
        page.until("#log", "temperature is 1000000000.0; choose")
        assert page.on("#prompt", "property/value") == "Hot?"
        page.on("#clear", "click", {})
        assert page.on("#log", "text") == ""
        console = page.do("se/log", {"type": "browser"})
        assert {line["source"] for line in console if line["level"] != "DEBUG"} == {"network"}, console  # the refusals
