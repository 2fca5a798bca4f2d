"""`strata run --image`."""

from pathlib import Path

import pytest

from strata import Request, Sampling
from tests.cli.support import SEEING, TINY
from tests.vision.support import noise, saved, seeing

FLAGS = (*SEEING, "--device", "cpu", "--greedy", "--max-new", 2, "--json", "What?")


@pytest.fixture(autouse=True)
def _images():
    Path("a.png").write_bytes(saved(noise(16, 16), "PNG"))
    Path("b.jpg").write_bytes(saved(noise(16, 24, seed=1), "JPEG"))


def test_images_come_in_order_before_the_text(strata):
    record = strata("run", *FLAGS, "--image", "a.png", "--image", "b.jpg").record
    parts = [{"type": "image"}, {"type": "image"}, {"type": "text", "text": "What?"}]
    with seeing("qwen35") as engine:
        prompt = engine.template.encode([{"role": "user", "content": parts}])
        images = [engine.read_image(Path(name)) for name in ("a.png", "b.jpg")]
        request = Request(prompt=prompt, images=images, max_new=2, sampling=Sampling(temperature=0))
        expected = [choice.logprob for choice in engine.generate(request).choices]
    assert [token["logprob"] for token in record["logprobs"]] == expected


def test_a_bad_image_is_named_before_the_model_is_looked_for(strata):
    Path("notes.png").write_text("Text.")
    Path("cut.png").write_bytes(Path("a.png").read_bytes()[:20])
    for name, cause in {"absent": "No such file", ".": "directory", "notes.png": "not a PNG", "cut.png": "cut"}.items():
        assert strata("run", "-m", "no.gguf", "What?", "--image", "a.png", "--image", name).refused(name, cause)


@pytest.mark.filterwarnings("default")
def test_a_model_without_an_encoder_is_refused_in_one_line(strata):
    assert strata("run", *TINY, "What?", "--image", "a.png").refused("--image", "no vision encoder for this qwen3moe")
    Path("alone.gguf").symlink_to(SEEING[1])
    result = strata("run", "-m", "alone.gguf", "--device", "cpu", "What?", "--image", "a.png")
    assert result.refused("--image", "has no vision encoder (mmproj*.gguf)", "--mmproj")
