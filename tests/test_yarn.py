"""YaRN, from a file's keys, from a checkpoint's config.json and from --rope-scale."""

import json
import shutil

import numpy as np
import pytest

from strata import Config, ConfigError, Engine, ModelError, Request
from strata.formats.gguf import ModelFile
from strata.layers.rope import Yarn
from strata.models import check_keys, read_network
from strata.models.yarn import with_rope_scale
from tests.fixtures.make_yarn import YARN
from tests.test_keys import FIXTURES, edited

FLAGS = {"rope_scale": 4, "yarn_orig_ctx": 32}
KEYS = {
    ".rope.scaling.type": "yarn",
    ".rope.scaling.factor": 3.5,
    ".rope.scaling.original_context_length": 32,
    ".rope.scaling.yarn_beta_fast": 3.0,
    ".rope.scaling.yarn_truncate": False,
}


def errors(family, source="model.gguf", **settings):
    """The largest difference from transformers in each row beyond the original context."""
    reference = np.load(FIXTURES / "yarn.npz")
    with Engine(FIXTURES / family / source, Config(device="cpu", kv="int16", **settings)) as engine:
        got = engine.generate(Request(prompt=reference[f"{family}.tokens"], max_new=0, logits=True)).logits
    return np.abs(got - reference[f"{family}.logits"]).max(axis=1)[32:]


def test_the_flag_matches_transformers_in_attention_and_the_indexer():
    assert errors("qwen4exp", **FLAGS).max() < 0.01
    assert errors("qwen4exp").min() > 0.1


def test_the_match_depends_on_the_magnitude(monkeypatch):
    monkeypatch.setattr(Yarn, "magnitude", 1.0)
    assert errors("qwen4exp", **FLAGS).max() > 0.3


def test_a_files_keys_match_transformers(monkeypatch):
    files = [edited("qwen2", KEYS), edited("qwen2", KEYS | {".rope.scaling.yarn_truncate": True})]
    monkeypatch.setattr(ModelFile, "open", lambda path: files[0])
    assert errors("qwen2").max() < 0.005
    assert errors("qwen2", rope_scale=1, max_context=0, yarn_orig_ctx=96).min() > 0.1
    files.reverse()
    assert errors("qwen2").max() > 0.3


def test_conversion_writes_those_keys(tmp_path):
    folder = shutil.copytree(FIXTURES / "qwen2/checkpoint", tmp_path / "checkpoint")
    config = json.loads((folder / "config.json").read_text())
    config["rope_parameters"] |= {"rope_type": "yarn", **YARN["qwen2"]}
    (folder / "config.json").write_text(json.dumps(config))
    with Engine(folder, Config(device="cpu")) as engine:
        written = {key.removeprefix("qwen2"): value for key, value in engine.file.metadata.items() if "scaling" in key}
        assert written == KEYS and engine.fingerprint == "strata-n1-kv-int8-yarn-3.5x32"


def test_the_flagships_ramp_and_magnitude():
    yarn, slowed = Yarn(4.0, 262_144, 32.0, 1.0, True), np.clip((np.arange(32) - 14) / 8, 0, 1)
    assert [*map(float, yarn.speeds(1e7, 32))] == (1 - slowed + slowed / 4).tolist()
    assert yarn.magnitude == pytest.approx(1.138629) and yarn.context == 1 << 20


@pytest.mark.parametrize(
    ("keys", "settings", "context", "suffix"),
    [
        ({}, {}, 512, ""),
        ({}, {"rope_scale": 1}, 512, ""),
        ({}, {"rope_scale": 2.2}, 1126, "-yarn-2.2x512"),
        ({}, {"rope_scale": 4, "yarn_orig_ctx": 400}, 1600, "-yarn-4x400"),
        ({".rope.scaling.type": "yarn", ".rope.scaling.factor": 2.0}, {}, 1024, "-yarn-2x512"),
        (KEYS, {}, 512, "-yarn-3.5x32"),
        (KEYS, {"rope_scale": 2}, 64, "-yarn-2x32"),
        (KEYS, {"rope_scale": 1}, 32, ""),
    ],
)
def test_the_context_and_the_fingerprint_follow(keys, settings, context, suffix):
    network = read_network(with_rope_scale(edited("qwen3", keys), Config(**settings)))
    assert (network.trained_context, network.yarn_suffix) == (context, suffix)


def test_max_context_may_go_as_far_as_the_stretched_context():
    model = FIXTURES / "qwen3/model.gguf"
    with pytest.raises(ConfigError, match="--rope-scale"):
        Engine(model, Config(device="cpu", max_context=1024))
    with Engine(model, Config(device="cpu", max_context=0, rope_scale=2)) as engine:
        assert engine.plan.max_context == 1024


@pytest.mark.parametrize(
    ("family", "keys"),
    [("llama", {}), ("qwen3", {".rope.scaling.factor": 2.0}), ("qwen3", {".rope.scaling.type": "longrope"})],
)
def test_the_flag_does_not_replace_another_scaling(family, keys):
    with pytest.raises(ConfigError, match="in another way"):
        with_rope_scale(edited(family, keys), Config(rope_scale=2))


@pytest.mark.parametrize("key", ["yarn_attn_factor", "yarn_ext_factor", "yarn_log_multiplier"])
def test_other_variants_are_refused_from_the_header(key):
    check_keys(edited("qwen3", {f".rope.scaling.{key}": 0.5}).metadata)
    with pytest.raises(ModelError, match=key):
        check_keys(edited("qwen3", KEYS | {f".rope.scaling.{key}": 0.5}).metadata)


def test_a_window_as_long_as_the_context_matters_once_that_is_stretched():
    read_network(file := edited("qwen3", {".attention.sliding_window": 512}))
    with pytest.raises(ModelError, match="sliding_window"):
        read_network(with_rope_scale(file, Config(rope_scale=2)))


@pytest.mark.parametrize("change", [{".rope.scaling.factor": 0.5}, {".rope.freq_base": 1.0}])
def test_impossible_keys_are_named(change):
    with pytest.raises(ModelError, match="YaRN"):
        read_network(edited("qwen3", KEYS | change))
