"""Tiny models that llama.cpp converted, against transformers: two pictures among text, and decoding after them."""

import functools
import itertools

import numpy as np
import pytest

from strata import Config, Engine, Request, Sampling
from strata.engine.prompt import Prompt
from strata.vision.encoder import VisionEncoder
from tests.vision.support import FIXTURES, QWENS, noise, seeing

ANSWER = 8
FAMILIES = [*QWENS, "idefics3"]


@functools.cache
def reference(family):
    return dict(np.load(FIXTURES / family / "reference.npz"))


def run(engine, family):
    """The encoder's rows and the logits. The answer is forced to be the reference's, a token at a time."""
    wanted = reference(family)
    images = [engine.read_image(wanted[name]) for name in ("first", "second")]
    forced = Forced(wanted["tokens"][-ANSWER:].tolist(), engine.vocabulary)
    options = {"max_new": ANSWER, "ignore_eos": True, "constraint": forced, "sampling": Sampling(temperature=0)}
    request = Request(prompt=wanted["prompt"], images=images, logits=True, **options)
    assert engine.expand(request) == wanted["tokens"][:-ANSWER].tolist()
    rows = np.concatenate([engine._loaded().encode(image.tiles) for image in images])
    return rows, engine.generate(request).logits[: len(wanted["logits"])]


class Forced:
    def __init__(self, tokens, vocabulary):
        self.tokens, self.vocabulary = tokens, vocabulary

    def masks(self, drafts):
        return [np.packbits(np.arange(self.vocabulary) == self.tokens[0], bitorder="little").view(np.int32)]

    def accept(self, token):
        del self.tokens[0]


def errors(got, wanted):
    """Of each row, as a share of its norm."""
    return np.linalg.norm(got - wanted, axis=1) / np.linalg.norm(wanted, axis=1)


def logit_errors(family):
    with seeing(family, kv="int16", spec=0) as engine:
        return errors(run(engine, family)[1], reference(family)["logits"])


@pytest.fixture
def their_rows(monkeypatch):
    """Gives the model transformers' encoded images in place of Strata's."""
    encode = VisionEncoder.encode_in_parts

    def use(family):
        rows = itertools.cycle(reference(family)["rows"])

        def replaced(*given):
            ours = yield from encode(*given)
            return np.array([next(rows) for _ in ours])

        monkeypatch.setattr(VisionEncoder, "encode_in_parts", replaced)

    return use


@pytest.mark.parametrize("family", FAMILIES)
def test_the_encoder_and_the_logits_match_transformers(family):
    """These text models are sharp enough to make an error in the encoder's rows ten times as large."""
    with seeing(family, kv="int16", spec=0) as engine:
        rows, logits = run(engine, family)
    assert errors(rows, reference(family)["rows"]).max() < 0.01
    assert np.median(errors(logits, reference(family)["logits"])) < 0.03


@pytest.mark.parametrize("family", FAMILIES)
def test_from_equal_rows_the_logits_match_as_closely_as_for_text(their_rows, family):
    their_rows(family)
    found = logit_errors(family)
    # There two blocks tie in the indexer with a score of 0, and torch takes the later one.
    assert np.flatnonzero(found > 0.002).tolist() == ([72] if family == "qwen4exp" else [])


@pytest.mark.parametrize("family", QWENS)
def test_plain_positions_break_the_match(their_rows, monkeypatch, family):
    their_rows(family)
    monkeypatch.setattr(Prompt, "rope_deltas", None)
    found = logit_errors(family)
    assert np.median(found) > 0.1 and found[-ANSWER:].min() > 0.02


@pytest.mark.parametrize("part", ["2-D RoPE", "interpolation"])
def test_the_encoders_match_depends_on_each_part(monkeypatch, part):
    with seeing("qwen35") as engine:
        if part == "2-D RoPE":
            engine._network.encoder.rope_rates = None
        else:
            bilinear = VisionEncoder._bilinear
            monkeypatch.setattr(VisionEncoder, "_bilinear", lambda self, places: bilinear(self, places[:, ::-1]))
        assert np.median(errors(run(engine, "qwen35")[0], reference("qwen35")["rows"])) > 0.1


def test_a_converted_idefics3_sees_with_no_flag_and_has_the_encoder_of_llama_cpps_conversion():
    with Engine(FIXTURES / "idefics3/checkpoint", Config(device="cpu", spec=0)) as ours, seeing("idefics3") as theirs:
        rows, logits = run(ours, "idefics3")
        assert ours.encoder_file is ours.file
        assert [ours.file.tensor(f"blk.0.ffn_{role}.weight").type.name for role in ("up", "down")] == ["Q8_0", "F16"]
        assert errors(rows, run(theirs, "idefics3")[0]).max() < 1e-3
    assert np.median(errors(logits, reference("idefics3")["logits"])) < 0.05  # the text model is partly Q8_0


def test_threads_change_no_byte():
    tiles = noise(96, 64)[None]
    with seeing("qwen35") as one, seeing("qwen35", threads=3) as three:
        assert one._loaded().encode(tiles).tobytes() == three._loaded().encode(tiles).tobytes()
