"""Receipts of prompts with images, and the table's prompt with one."""

import base64
import io
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from strata import Request, RequestError, Sampling
from strata.formats.progress import silent
from strata.verify.recorder import Recorder
from tests.verify.test_receipts import RECEIPT, VERIFY, edit, saved
from tests.vision import support
from tests.vision.support import FIXTURES, noise, seeing

REQUEST = Request(prompt="", max_new=3, sampling=Sampling(seed=1), ignore_eos=True)


def record(family, turns, **settings):
    """Each turn adds some pixels to the conversation. Returns the last turn's images."""
    with seeing(family, **settings) as engine:
        recorder, prompt, images = Recorder(engine, str(engine.file.paths[0]), RECEIPT, silent), [], []
        for pixels in turns:
            prompt, images = [*prompt, 5, engine.image_processor.placeholder, 6], [*images, engine.read_image(pixels)]
            with recorder.recording(prompt, replace(REQUEST, images=images)) as updates:
                assert len(list(updates)) == 3
    return images


@pytest.fixture
def made(strata):
    return record("qwen4exp", [noise(16, 24), noise(24, 16), noise(16, 24)])


def test_a_receipt_holds_each_image_once_and_verifies_without_flags(strata, made):
    receipt = saved()
    assert receipt["version"] == 3 and receipt["encoder"]["source"] == "mmproj.gguf"
    assert [(image["tokens"], image["grid"]) for image in receipt["images"]] == [(6, [2, 3]), (6, [3, 2])]
    assert receipt["exchanges"][2]["images"] == [{"image": n % 2, "at": 1 + 8 * n} for n in range(3)]
    assert receipt["exchanges"][2]["shared"] == 16
    assert np.array_equal(Image.open(io.BytesIO(base64.b64decode(receipt["images"][1]["png"]))), made[1].tiles[0])
    assert "No bit differs in 54 rows" in strata(*VERIFY).out

    changed = made[1].tiles[0].copy()
    changed[0, 0] ^= 64
    edit("images", 1, "png", to=base64.b64encode(support.saved(changed, "PNG")).decode())
    result = strata(*VERIFY)
    assert result.code == 3 and "exchange 2 of 3: the logits first differ after token 9 " in result.out


def test_tiles_and_given_tokens(strata):
    record("idefics3", [noise(10, 40)], spec_accept="reject")
    assert saved()["images"][0]["tiles"] > 1 and "grid" not in saved()["images"][0]
    assert "Tokens were taken as given" in strata(*VERIFY).out


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (("images", 0, "png"), lambda png: png[:200], "An image in the receipt is damaged"),
        (("images", 0, "png"), "é", "An image in the receipt is damaged"),
        (("images", 0, "tiles"), 5, "An image in the receipt is damaged"),
        (("images", 0, "grid"), [3, 2], "does not fit its tokens"),
        (("images", 0, "tokens"), 99, "an image beyond its prompt"),
        (("exchanges", 0, "images", 0, "image"), 1, "missing or out of order"),
        (("encoder",), None, "both images and an encoder"),
        (("encoder", "hash"), "0" * 64, "Name it with --mmproj"),
    ],
)
def test_a_damaged_one_is_an_error_and_no_verdict(strata, path, value, message):
    record("qwen35", [noise(16, 24)])
    edit(*path, to=value)
    result = strata(*VERIFY)
    assert result.code == 1 and message in result.err


def test_another_encoder_is_refused(strata):
    record("qwen35", [noise(16, 24)])
    (other := Path("other.gguf")).write_bytes((FIXTURES / "qwen35/mmproj.gguf").read_bytes() + bytes(32))
    assert "was made with another vision encoder" in strata(*VERIFY, "--mmproj", other).err


def test_an_image_that_was_read_in_part_is_left_out(strata, monkeypatch):
    stream = Recorder._stream

    def interrupted(recorder, request, seen):
        step = recorder._engine._advance
        monkeypatch.setattr(recorder._engine, "_advance", lambda: 1 / 0 if seen else step())
        yield from stream(recorder, request, seen)

    monkeypatch.setattr(Recorder, "_stream", interrupted)
    with pytest.raises(ZeroDivisionError):
        record("qwen35", [noise(16, 24)], prefill=4)
    assert saved()["exchanges"][0]["prompt"] == [5] and "No bit differs in 1 row " in strata(*VERIFY).out


def test_images_that_would_make_it_unreadable_are_refused_first(strata, monkeypatch):
    monkeypatch.setattr("strata.verify.recorder._IMAGE_BYTES", 2000)
    with pytest.raises(RequestError, match="lower --image-max-tokens, or leave out --receipt"):
        record("qwen35", [noise(16, 24), noise(24, 16)])
    assert len(saved()["exchanges"]) == len(saved()["images"]) == 1


def test_the_table_has_a_prompt_with_an_image(strata):
    flags = "--vision", "--image-min-tokens", 4, "--length", 2, "--max-new", 3, "--device", "cpu", "--threads", 1
    result = strata("verify", "-m", FIXTURES / "qwen35/model.gguf", *flags)
    assert result.code == 0 and "prompts of 2 tokens, one of 25 with an image, answers of 3" in result.out
    assert "tokens reused" in result.out and "No bit differs" in result.out
