"""Checkpoints in sentence-transformers' layout."""

import pytest

from strata import Config, Engine
from strata.formats.gguf import ModelFile
from strata.formats.locate import locate
from tests.formats.samples import edit_json, refused
from tests.retrieval import END_OF_TEXT, QWEN3, sentence_transformer


def opened(model, **settings):
    return Engine(model, Config(device="cpu", threads=1, **settings))


@pytest.mark.parametrize(
    ("settings", "pooling"),
    [
        ({"pooling_mode_lasttoken": True}, "last"),
        ({"pooling_mode_mean_tokens": True}, "mean"),
        ({"pooling_mode": "cls"}, "first"),
        ({"pooling_mode": ["mean"]}, "mean"),
    ],
)
def test_it_embeds_as_the_language_model_does_with_that_pooling_and_ending(settings, pooling, tmp_path):
    language_model = QWEN3.with_name("checkpoint")
    with (
        opened(sentence_transformer(tmp_path / "model", **settings)) as got,
        opened(language_model, pooling=pooling) as want,
    ):
        ids = [*want.tokenizer.encode("the rock"), END_OF_TEXT]
        assert got.retrieval.pooling == pooling
        assert got.embed(["the rock", "the rock<|endoftext|>"]).tobytes() == want.embed([ids, ids]).tobytes()


def test_it_is_downloaded_with_its_pooling(hub, tmp_path):
    folder = sentence_transformer(tmp_path / "model", pooling_mode="mean")
    hub.files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*.*")}
    assert locate("owner/repo").read_bytes() == locate(folder).read_bytes()


def test_a_change_of_pooling_renews_the_conversion(tmp_path):
    folder = sentence_transformer(tmp_path / "model", pooling_mode="mean")
    assert ModelFile.open(locate(folder)).metadata["qwen3.pooling_type"] == 1
    edit_json(folder / "1_Pooling/config.json", pooling_mode="lasttoken")
    assert ModelFile.open(locate(folder)).metadata["qwen3.pooling_type"] == 3


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"pooling_mode_max_tokens": True}, "max_tokens"),
        ({"pooling_mode_mean_tokens": True, "pooling_mode_lasttoken": True}, "exactly one"),
        ({"pooling_mode": "mean", "modules": ("Pooling", "Dense")}, "'Dense'"),
        ({"modules": ()}, "lacks the tensor lm_head.weight"),
    ],
)
def test_what_would_give_other_vectors_is_refused(settings, cause, tmp_path):
    with refused(cause):
        locate(sentence_transformer(tmp_path / "model", **settings))


@pytest.mark.parametrize("text", ["[", '{"a": 1}', '[{"type": "Pooling", "path": "../1_Pooling"}]'])
def test_a_damaged_list_of_modules_is_named(text, tmp_path):
    folder = sentence_transformer(tmp_path / "model", pooling_mode="mean")
    (folder / "modules.json").write_text(text)
    with refused("modules.json is corrupt"):
        locate(folder)
