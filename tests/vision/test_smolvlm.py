"""The one trained vision model that can be downloaded, against transformers in float32.

The positions after the image are also checked apart: they give the answer, and the image's own far outnumber them.
"""

import os

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw, ImageFont

from strata import Config, Engine, Request, Sampling

REPO = "HuggingFaceTB/SmolVLM-256M-Instruct"

pytestmark = pytest.mark.skipif(
    not os.environ.get("STRATA_TEST_VISION"), reason="set STRATA_TEST_VISION=1; it downloads"
)


def word(pen):
    pen.text((60, 90), "GRANITE", "black", ImageFont.load_default(110))


def shapes(pen):
    pen.ellipse((50, 60, 250, 260), "red")
    pen.rectangle((380, 60, 580, 260), "blue")


def chart(pen):
    for index, (month, height) in enumerate({"May": 90, "June": 240, "July": 150}.items()):
        pen.rectangle((90 + 180 * index, 265 - height, 190 + 180 * index, 265), "steelblue")
        pen.text((100 + 180 * index, 270), month, "black", ImageFont.load_default(36))
    pen.line([(50, 10), (50, 265), (610, 265)], "black", 3)


@pytest.mark.parametrize(
    ("draw", "across", "question", "answer"),
    [
        (word, 1, "What word is written here?", "granite"),
        (shapes, 1, "What color is the circle?", "red"),
        (chart, 2, "Which month has the tallest bar?", "june"),
    ],
    ids=["word", "shapes", "chart"],
)
def test_it_answers_as_transformers_does(draw, across, question, answer):
    """Few tiles keep this short. A tile is encoded by itself, so more would show nothing new."""
    from transformers import AutoModelForImageTextToText, AutoProcessor

    draw(ImageDraw.Draw(picture := Image.new("RGB", (640, 320), "white")))
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}]
    with Engine(REPO, Config(max_context=512, image_max_tokens=64 * (across**2 + 1))) as engine:
        images, prompt = [engine.read_image(np.asarray(picture))], engine.template.encode(messages)
        request = Request(prompt=prompt, images=images, max_new=12, sampling=Sampling(temperature=0), logits=True)
        tokens, got = engine.expand(request), engine.generate(request)
    assert answer in got.text.lower()

    processor = AutoProcessor.from_pretrained(REPO)
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    given = processor(text=text, images=[picture], size={"longest_edge": 512 * across}, return_tensors="pt")
    assert given["input_ids"][0].tolist() == tokens
    model = AutoModelForImageTextToText.from_pretrained(REPO, dtype=torch.float32)
    with torch.no_grad():
        ids = torch.tensor([tokens + got.token_ids])[:, : len(got.logits)]
        logits = model(input_ids=ids, pixel_values=given["pixel_values"]).logits[0]
    wanted, ours = (rows.double().log_softmax(1) for rows in (logits, torch.from_numpy(got.logits)))
    divergences = (wanted.exp() * (wanted - ours)).sum(1)
    after_image = divergences[len(tokens) - prompt[::-1].index(engine.image_processor.placeholder) :]
    print(f"{got.text!r}: mean KL {divergences.mean():.5f} in all, and {after_image.mean():.5f} after the image")
    assert divergences.mean() < 0.01 and after_image.mean() < 0.01
