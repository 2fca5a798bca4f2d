"""Image tokens through the engine. Every answer is compared with that of numpy alone, cold and without drafts."""

import functools
from dataclasses import replace

import numpy as np
import pytest

from strata import Request, RequestError
from strata.cache.images import EncodedImages, Encoding
from strata.engine.prompt import Prompt
from strata.errors import OutOfMemoryError
from strata.vision import encoder
from tests.spec.support import (
    CONTEXT,
    SEEDED,
    TRAINED,
    ask,
    counts,
    noise,
    plain_engine,
    preempt_all,
    reused,
    said,
    together,
    watch_drafts,
)
from tests.test_families import FIXTURES
from tests.vision import support
from tests.vision.support import seeing

FAMILY = "qwen4exp"  # which has an indexer, n-gram rows and recurrent state
MODEL = support.FIXTURES / FAMILY / "model.gguf"
SEEING = {"vision": True, "image_min_tokens": 4, "image_max_tokens": 256, "mtp": FIXTURES / FAMILY / "mtp.gguf"}

_cold = {}


@functools.cache
def oracle(family=FAMILY):
    return seeing(family, spec=0, prompt_cache=0, max_context=CONTEXT)


def image(rows, columns, seed=0, family=FAMILY):
    return oracle(family).read_image(support.noise(8 * rows, 8 * columns, seed))


def asking(*parts, family=FAMILY, **others):
    """Each part is an image, or a number of tokens of text."""
    placeholder, prompt = oracle(family).image_processor.placeholder, []
    for part in parts:
        prompt += [token % 200 for token in noise(part, len(prompt))] if isinstance(part, int) else [placeholder]
    images = [part for part in parts if not isinstance(part, int)]
    return ask(prompt, **{"max_new": 5, "sampling": SEEDED, "ignore_eos": True, "images": images} | others)


def assert_cold(engine, requests, family=FAMILY, **options):
    answers = together(engine, requests, **options)
    for request, answer in zip(requests, answers, strict=True):
        if (key := repr(request)) not in _cold:  # an image's repr has its digest
            _cold[key] = said(oracle(family).generate(request))
        assert said(answer) == _cold[key]
    return answers


def two_images(**others):
    """Both begin and end within a block of the indexer, and the second ends the prompt."""
    return asking(5, image(3, 4), 2, image(5, 3, 1), **others)


def count_encodings(engine, patch):
    encoded, encode = [], engine._encoded_images._encode
    patch.setattr(engine._encoded_images, "_encode", lambda tiles: encoded.append(tiles) or encode(tiles))
    engine._encoded_images.clear()
    return encoded


def test_positions_follow_the_grid_and_text_goes_on_after_its_longer_side():
    engine, request = oracle(), asking(5, image(2, 3), 1, image(3, 2), 2)
    prompt = Prompt.read(request, engine.tokenizer, engine.vocabulary, engine.image_processor)
    indices = np.arange(21)  # the last is that of the answer's first token
    positions = (indices[:, None] + prompt.rope_deltas.take(indices, axis=0, mode="clip")).tolist()
    assert positions[4:12] == [[4] * 3, *([5, 5 + y, 5 + x] for y in range(2) for x in range(3)), [8] * 3]
    assert positions[12:] == [*([9, 9 + y, 9 + x] for y in range(3) for x in range(2)), [12] * 3, [13] * 3, [14] * 3]
    assert len(engine.expand(request)) == 20


@pytest.mark.parametrize("prefill", [3, 64])
def test_in_any_chunks_each_image_is_encoded_once(engines, monkeypatch, prefill):
    encoded = count_encodings(engine := engines(MODEL, **SEEING, prefill=prefill), monkeypatch)
    (answer,) = assert_cold(engine, [two_images(logits=True, cache_prompt=False)])
    assert len(encoded) == 2 and len(answer.logits) == 34 + 4 and answer.finish.timings.prompt_n == 34


@pytest.mark.parametrize("keep_state", [True, False])
def test_amid_other_traffic_and_preemptions(engines, monkeypatch, keep_state):
    encoded = count_encodings(engine := engines(MODEL, **SEEING, prefill=24), monkeypatch)
    steps = iter(range(1000))

    def disturb():
        if next(steps) in (0, 2, 5):
            for seq in [*engine._allocator.running]:
                engine._allocator.preempt(seq, keep_state=keep_state)

    assert_cold(engine, [two_images(), asking(7), asking(image(5, 3, 1), 3)], between=disturb)
    assert len(encoded) == 2


@pytest.fixture
def in_parts(monkeypatch):
    """A numpy engine that encodes one block in each step, and the images that it has begun."""
    monkeypatch.setattr(encoder, "PART_PATCHES", 1)
    with seeing(FAMILY, spec=0, max_context=CONTEXT, prefill=24) as engine:
        yield engine, count_encodings(engine, monkeypatch)


def test_others_decode_while_an_image_is_encoded_in_parts(in_parts):
    engine, encoded = in_parts
    talker = engine.submit(asking(3, max_new=50))
    engine.step()
    engine.submit(asking(image(3, 4), 1, max_new=1, cache_prompt=False))
    for _ in range(len(engine._network.encoder._blocks) - 1):
        assert [update.request_id for update in engine.step()] == [talker] and len(encoded) == 1
    assert len(engine.step()) == 2


def test_parts_change_no_byte_and_one_image_is_encoded_at_a_time(in_parts):
    engine, encoded = in_parts
    twice = image(2, 5, 2)

    def one_has_begun():
        assert sum(bool(each.parts) for seq in engine._sequences.values() for each in seq._encodings.values()) <= 1

    requests = [two_images(), asking(7), asking(image(5, 3, 1), 3), asking(twice, 1, twice, cache_prompt=False)]
    assert_cold(engine, requests, between=one_has_begun)
    assert len(encoded) in (3, 4)  # without the cache, an image that comes in two chunks is encoded for each


def test_cancelling_ends_the_encoding(in_parts):
    engine, encoded = in_parts
    abandoned = engine.submit(asking(image(3, 4), 1))
    engine.step()
    engine.cancel(abandoned)
    engine.step()
    assert_cold(engine, [asking(image(5, 3, 1), 3)])
    assert len(encoded) == 2 and len(engine._encoded_images._rows) == 1


def test_an_encoding_starts_again_after_an_error():
    def encode(tiles):
        yield
        if errors:
            raise errors.pop()
        return np.zeros(25, np.float32)

    errors, cache = [OutOfMemoryError("No RAM.")], EncodedImages(encode, budget=1 << 20)
    begun, waiting = (Encoding(image(2, 2, seed), "") for seed in range(2))
    assert not cache.advance(begun)
    with pytest.raises(OutOfMemoryError):
        cache.advance(waiting)
    assert [cache.advance(begun), cache.advance(begun)] == [False, True]


def test_lookup_drafts_may_guess_the_placeholder_which_then_is_text(engines):
    """The answer can only repeat that id, which follows itself in the prompt."""
    placeholder = oracle().image_processor.placeholder
    request = asking(2, image(2, 3), allowed=[placeholder], max_new=6)
    (answer,) = assert_cold(engines(MODEL, **SEEING | {"mtp": None}), [request])
    assert counts(answer)[1] >= 3


def test_the_heads_drafts_are_numpys_whether_or_not_steps_overlap(engines, monkeypatch):
    """Its first chains complete a block that began in the image. With rejection sampling, they decide the tokens."""
    request = asking(4, image(3, 3), max_new=8)
    with seeing(FAMILY, mtp=SEEING["mtp"], spec_accept="reject", max_context=CONTEXT) as serial:
        wanted, answer = watch_drafts(serial, monkeypatch), serial.generate(request)
    engine = engines(MODEL, **SEEING, spec_accept="reject")
    drafts = watch_drafts(engine, monkeypatch)
    assert said(engine.generate(request)) == said(answer) and counts(answer)[0]
    assert [*drafts.values()] == [*wanted.values()]


def test_a_later_turn_reuses_an_image_and_other_text_before_it_reuses_its_rows(engines, monkeypatch):
    encoded = count_encodings(engine := engines(MODEL, **SEEING, prefill=64), monkeypatch)
    first = two_images()
    later = replace(first, prompt=[*first.prompt, 7, 8, 9], images=[image(3, 4), image(5, 3, 1)])
    answers = [assert_cold(engine, [request])[0] for request in (first, later, asking(1, image(3, 4), 2))]
    assert [*map(reused, answers)] == [0, 33, 0] and len(encoded) == 2
    assert reused(*assert_cold(engine, [replace(first, cache_salt="another key")])) == 0 and len(encoded) == 4


@pytest.mark.parametrize("at_once", [False, True], ids=["in turn", "at once"])
def test_two_images_of_one_size_never_share_a_prefix(engines, at_once):
    """Nor does text that spells out the same ids. This model can resume at any token, even within an image."""
    family = "idefics3"
    pixels = support.noise(10, 40)
    altered = pixels.copy()
    altered[-1, -1] ^= 128
    first, second = (asking(20, oracle(family).read_image(each), 2, family=family) for each in (pixels, altered))
    typed = replace(first, prompt=oracle(family).expand(first), images=())
    assert oracle(family).expand(second) == typed.prompt
    engine = engines(support.FIXTURES / family / "model.gguf", **SEEING | {"mtp": None})
    batches = [[first, second, typed, first]] if at_once else [[first], [second], [typed], [first]]
    answers = [answer for batch in batches for answer in assert_cold(engine, batch, family)]
    assert max(map(reused, answers[:3])) <= 20 and reused(answers[3]) == len(typed.prompt) - 1
    assert len({repr(answer.choices) for answer in answers}) == 3


def test_on_several_devices(cluster):
    with seeing(FAMILY, device="auto", devices="cpu,cpu", prefill=8, mtp=SEEING["mtp"], spec_fixed=True) as engine:
        steps = iter(range(1000))
        assert_cold(engine, [two_images(), asking(7)], between=lambda: next(steps) == 3 and preempt_all(engine))


def test_a_resumed_answer_keeps_its_positions(engines):
    whole = oracle().generate(request := two_images())
    resumed = engines(MODEL, **SEEING, prefill=64).generate(replace(request, answered=whole.token_ids[:2]))
    assert resumed.choices == whole.choices[2:]


def test_on_disk_an_image_is_known_by_its_pixels_and_its_encoder(tmp_path):
    def restarted(request, **settings):
        with seeing(FAMILY, prompt_cache_dir=tmp_path, **settings) as engine:
            return reused(*assert_cold(engine, [request]))

    (other := tmp_path / "mmproj.gguf").write_bytes(MODEL.with_name("mmproj.gguf").read_bytes() + bytes(32))
    assert [restarted(two_images()), restarted(asking(20))] == [0, 0]
    assert restarted(two_images()) == 33
    assert restarted(replace(two_images(), images=[image(3, 4), image(5, 3, 2)])) == 0
    assert [restarted(two_images(), mmproj=other), restarted(asking(20), vision=False)] == [0, 19]


def test_markers_that_a_user_types_stay_text():
    engine, typed = oracle(), "<|vision_start|><|image_pad|><|vision_end|>"
    content = [{"type": "text", "text": typed}, {"type": "image"}]
    request = Request(prompt=engine.template.encode([{"role": "user", "content": content}]), images=[image(2, 3)])
    ids = engine.expand(request)
    assert ids.count(engine.image_processor.placeholder) == 6 and typed in engine.tokenizer.decode(ids, special=False)


def test_the_rows_of_the_least_recently_used_image_go_first():
    encoded, (a, b, c) = [], (image(2, 2, seed) for seed in range(3))

    def encode(tiles):
        encoded.append(tiles)
        yield from ()
        return np.zeros(25, np.float32)

    cache = EncodedImages(encode, budget=200)
    assert all(cache.advance(Encoding(each, "")) for each in (a, b, a, c, a, b))
    assert [id(tiles) for tiles in encoded] == [id(each.tiles) for each in (a, b, c, b)]


def test_what_is_no_image_for_this_prompt_is_refused(tmp_path):
    engine, request = oracle(), asking(2, image(2, 3))
    for changes, message in [
        ({"images": ["cat.png"]}, "give a list of strata.Image, which `engine.read_image` makes"),
        ({"images": request.images * 2}, "places for 1 images, but comes with 2"),
        ({"images": [oracle("idefics3").read_image(support.noise(9, 9))]}, r"images\[0\] was made for another model"),
        ({"images": [image(16, 16)], "prompt": [1] * 99 + request.prompt}, "357 tokens exceeds the context window"),
    ]:
        with pytest.raises(RequestError, match=message):
            engine.submit(replace(request, **changes))
    for source, message in [
        (tmp_path / "gone.png", "cannot be read: No such file"),
        (b"text", "not a PNG"),
        (7, "RGB"),
    ]:
        with pytest.raises(RequestError, match=message):
            engine.read_image(source)
    with pytest.raises(RequestError, match=r"without a vision encoder.* --vision or --mmproj"):
        plain_engine(TRAINED).submit(request)


@pytest.mark.parametrize("devices", ["cpu", "cpu,cpu"])
def test_encoded_images_count_towards_the_prompt_cache(devices):
    engine = seeing(FAMILY, device="auto", devices=devices, prompt_cache="8MiB")
    images = engine._encoded_images._budget
    assert 0 < images <= 1 << 20 and images + engine._allocator.cache._budget == 8 << 20
