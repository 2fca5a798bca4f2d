"""Headless Chromium, driven through WebDriver."""

import base64
import json
import os
import re
import shutil
import subprocess
from contextlib import contextmanager

import pytest

from tests.serve.support import PATIENCE_SECONDS, Client

FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
    # These save time: no toolbar is drawn, and a reload keeps its process.
    *("--kiosk", "--process-per-site", "--force-prefers-reduced-motion"),
    "--disable-features=BackForwardCache,RenderDocument,SpareRendererForSitePerProcess,PreloadTopChromeWebUI,"
    "InitialWebUI,WebUIOmniboxPopup,WebUIOmniboxAimPopup,WebUIReloadButton",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
TAB, ENTER, SHIFT, ESCAPE, RIGHT = "\ue004", "\ue007", "\ue008", "\ue00c", "\ue014"
DESKTOP, PHONE = (1280, 800), (375, 700)

_HELPERS = "const $ = (s) => document.querySelector(s), $$ = (s) => [...document.querySelectorAll(s)];"
_WAIT = """
const done = arguments[0], deadline = performance.now() + %d;
(async function look() {
  let value;
  try { value = await (%s); } catch {}
  if (value || performance.now() > deadline) done(value); else setTimeout(look, 80);
})();"""


class Browser:
    """Scripts are expressions, in which `$` finds an element and `$$` a list of them."""

    def __init__(self, driver, session):
        self.driver, self.path = driver, f"/session/{session}"

    def do(self, command, body=None):
        return self.driver.json(f"{self.path}/{command}", body)["value"]

    def devtools(self, command, **parameters):
        return self.do("goog/cdp/execute", {"cmd": command, "params": parameters})

    def run(self, script):
        return self.do("execute/sync", {"script": f"{_HELPERS} return {script}", "args": []})

    def wait(self, script):
        """The script's value, once JavaScript holds it true, as it does an empty list."""
        waiting = _HELPERS + _WAIT % (PATIENCE_SECONDS * 500, script)
        value = self.do("execute/async", {"script": waiting, "args": []})
        assert value or value == [], f"{script} never came true. The page says:\n{self.text('body')}\n{self.errors()}"
        return value

    def until(self, selector, pattern):
        self.wait(f"new RegExp({json.dumps(pattern)}).test($({selector!r}).innerText)")

    def text(self, selector):
        return self.run(f"$({selector!r}).innerText")

    def texts(self, selector):
        return self.run(f"$$({selector!r}).map((found) => found.innerText)")

    def value(self, selector):
        return self.run(f"$({selector!r}).value")

    def _on(self, selector, command, body):
        (element,) = self.wait(f"$({selector!r})").values()
        return self.do(f"element/{element}/{command}", body)

    def click(self, selector):
        self._on(selector, "click", {})

    def press(self, selector, times=1, pointer="mouse"):
        """Clicks or taps without WebDriver's pauses, so that two make a double click."""
        x, y = self.wait(
            f"((b) => b.width && [b.x + b.width / 2, b.y + b.height / 2])($({selector!r}).getClientRects()[0])"
        )
        if pointer == "touch":
            self.devtools("Input.dispatchTouchEvent", type="touchStart", touchPoints=[{"x": x, "y": y}])
            return self.devtools("Input.dispatchTouchEvent", type="touchEnd", touchPoints=[])
        for count in range(1, times + 1):
            for kind in ("mousePressed", "mouseReleased"):
                self.devtools("Input.dispatchMouseEvent", type=kind, x=x, y=y, button="left", clickCount=count)
        return None

    def fill(self, selector, text):
        """Replaces a field's text at once, as a paste does."""
        self.run(f"((field) => (field.focus(), field.select()))($({selector!r}))")
        self.devtools("Input.insertText", text=text)

    def keys(self, keys):
        """Types at the element that has the focus."""
        (element,) = self.do("element/active").values()
        self.do(f"element/{element}/value", {"text": keys})

    def choose_file(self, selector, path):
        self._on(selector, "value", {"text": str(path)})

    def visit(self, url):
        self.do("url", {"url": url})

    def reload(self):
        self.do("refresh", {})

    def emulate(self, size, scheme="light", scale=1):
        touch = size == PHONE
        metrics = {"width": size[0], "height": size[1], "deviceScaleFactor": scale, "mobile": touch}
        self.devtools("Emulation.setDeviceMetricsOverride", **metrics)
        self.devtools("Emulation.setTouchEmulationEnabled", enabled=touch)
        self.devtools("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}])

    def screenshot(self):
        return base64.b64decode(self.do("screenshot"))

    def errors(self):
        """The console's complaints since the last call, but for the server's refusals."""
        lines = self.do("se/log", {"type": "browser"})
        return [line for line in lines if line["level"] in ("WARNING", "SEVERE") and line["source"] != "network"]

    def new_tab(self):
        """Changes to a new tab, and returns its handle."""
        handle = self.do("window/new", {"type": "tab"})["handle"]
        self.switch_to(handle)
        self.emulate(DESKTOP)
        return handle

    def switch_to(self, handle):
        self.do("window", {"handle": handle})

    def close_tab(self):
        remaining = self.driver.call(f"{self.path}/window", method="DELETE").json["value"]
        self.switch_to(remaining[0])


@contextmanager
def chromium(profile):
    browser, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (browser and driver):
        pytest.skip("needs chromium and chromedriver on PATH")
    flags = [*FLAGS, f"--user-data-dir={profile}", *["--no-sandbox"] * (os.geteuid() == 0)]
    wanted = {
        "goog:chromeOptions": {"binary": browser, "args": flags},
        "goog:loggingPrefs": {"browser": "ALL"},
        "timeouts": {"script": PATIENCE_SECONDS * 1000},
    }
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
