"""Each key of a model's file is honoured, refused by name, or cannot change an answer."""

import dataclasses
import warnings
from pathlib import Path

import pytest

from strata import Config, Engine, ModelError, Request, RequestError, Sampling
from strata.formats.gguf import ModelFile
from strata.formats.metadata import Metadata
from strata.models import FAMILIES, check_keys, read_network

FIXTURES = Path(__file__).parent / "fixtures"

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def edited(family, keys):
    """A key that starts with a dot belongs to the family."""
    file = ModelFile.open(FIXTURES / family / "model.gguf")
    added = {family + key if key.startswith(".") else key: value for key, value in keys.items()}
    return dataclasses.replace(file, metadata=Metadata({**file.metadata, **added}, file.metadata.source))


@pytest.mark.parametrize("family", ["llama", "qwen4exp"])
@pytest.mark.parametrize(
    ("key", "off", "on"),
    [
        (".attention.sliding_window", 0, 16),
        (".attention.sliding_window", 512, 511),  # the context is 512
        (".expert_gating_func", 1, 2),
        (".expert_weights_scale", 1.0, 2.5),
        (".expert_weights_norm", True, False),
        (".expert_group_count", 1, 4),
        (".final_logit_softcapping", 0.0, 30.0),
        (".attn_logit_softcapping", 0.0, 50.0),
        (".router_logit_softcapping", 0.0, 30.0),
        (".attention.causal", True, False),
        (".attention.max_alibi_bias", 0.0, 8.0),
        (".attention.clamp_kqv", 0.0, 8.0),
        (".attention.temperature_scale", 0.0, 0.1),
        (".attention.value_scale", 1.0, 0.7),
        (".attention.shared_kv_layers", 0, 1),
        (".attention.rope_pattern", [True, True], [True, False]),
        (".attention.indexer.local_blocks", 0, 2),
        (".hyper_connection.sinkhorn_iterations", 0, 20),
        (".swiglu_clamp_exp", [0.0, 0.0], [0.0, 7.0]),
        (".hidden_activation", "silu", "gelu"),
        (".use_parallel_residual", False, True),
        (".num_loops", 1, 2),
        (".ssm.dt_b_c_rms", False, True),
        (".rope.scaling.type", "linear", "longrope"),
        (".rope.scaling.attn_factor", 1.0, 1.2),
        (".rope.scaling.alpha", 1.0, 1000.0),
        (".rope.dimension_sections", [3, 3, 2, 0], [2, 2, 2, 2]),
        ("general.type", "model", "adapter"),
    ],
)
def test_a_feature_that_we_lack_loads_when_off_and_is_refused_from_the_header_when_on(family, key, off, on):
    read_network(edited(family, {key: off}))
    with pytest.raises(ModelError, match=key) as caught:
        check_keys(edited(family, {key: on}).metadata)
    assert "damaged" not in str(caught.value) and "again" not in str(caught.value)


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("qwen4exp", ".logit_scale", 2.0),
        ("qwen4exp", ".embedding_scale", 2.0),
        ("qwen4exp", ".residual_scale", 0.5),
        ("granitemoe", ".rope.scaling.finetuned", False),
        ("qwen3moe", ".expert_used_count", [2, 1]),
        ("gemma4", ".embedding_length_per_layer_input", 256),
        ("gemma4", ".attention.shared_kv_layers", 1),
        ("gemma4", ".attn_logit_softcapping", 50.0),
        ("gemma4", ".hidden_activation", "silu"),
        ("gpt-oss", ".final_logit_softcapping", 30.0),
        ("qwen35", ".ssm.v_head_reordered", False),
        ("llama", "adapter.type", "lora"),
        ("llama", "prism.hadamard.block_size", 64),
    ],
)
def test_other_refusals_name_their_key(family, key, value):
    with pytest.raises(ModelError, match=f"{key} to .* does not support"):
        read_network(edited(family, {key: value}))


@pytest.mark.parametrize(
    "keys",
    [
        {".tensor_data_layout": "Meta AI original pth", ".rope.scaling.finetuned": False},
        {".pooling_type": 3, ".attention.layer_norm_epsilon": 1e-5, ".rope.freq_base_swa": 1e4},
        {".rope.scaling.type": "yarn", ".rope.scaling.factor": 1.0, ".rope.scaling.yarn_beta_fast": 32.0},
        {".expert_group_count": 4, ".expert_group_used_count": 4},
        {".attention.head_count_kv": [2, 2], ".feed_forward_length": [96, 96]},
        {".expert_shared_feed_forward_length": 0},
        {"gemma3.attention.sliding_window": 16, "general.quantized_by": "someone"},
    ],
)
def test_keys_that_change_nothing_load(keys):
    (plain, _), (other, _) = (read_network(edited("llama", added)).inventory.attention for added in ({}, keys))
    assert (other.kv_heads, other.scale, other.rates.tolist()) == (plain.kv_heads, plain.scale, plain.rates.tolist())


@pytest.mark.parametrize("family", FAMILIES)
def test_every_key_that_llama_cpps_converter_wrote_is_known(family):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        check_keys(edited(family, {}).metadata)
    assert not caught


def test_a_key_that_nobody_reads_is_named():
    with pytest.warns(UserWarning, match=r"does not know .* llama\.novelty\.$"):
        read_network(edited("llama", {".novelty": 3}))


@pytest.mark.parametrize(("part", "message"), [("indexer", "compress_ratios calls for"), ("ple_", "ple_key")])
def test_a_part_that_the_keys_promise_cannot_be_missing(part, message):
    file = edited("qwen4exp", {})
    tensors = {name: tensor for name, tensor in file.tensors.items() if part not in name}
    with pytest.raises(ModelError, match=message):
        read_network(dataclasses.replace(file, tensors=tensors))


def test_suppressed_tokens_are_never_sampled(monkeypatch):
    def answer(**settings):
        with Engine(FIXTURES / "llama/model.gguf", Config(device="cpu")) as engine:
            sampling = Sampling(temperature=0, **settings)
            return engine.generate(Request(prompt=[5, 6, 7], max_new=1, sampling=sampling, logprobs=2)).choices[0]

    (best, _), (second, _) = answer().alternatives
    file = edited("llama", {"tokenizer.ggml.suppress_tokens": [best, 10**6]})
    monkeypatch.setattr(ModelFile, "open", lambda _: file)
    assert answer().token == answer(logit_bias={best: 100.0}).token == second


def test_a_draw_joins_the_biases_with_the_penalized_tokens():
    given = {4: 1.5, 9: -100.0}
    sampling = Sampling(logit_bias=given, presence_penalty=1.0)
    given.clear()
    draw = sampling.params(0, [7, 9, 7], 20, 0)
    assert draw.edited.tolist() == [4, 9, 7] and draw.counts.tolist() == [0, 1, 2]
    assert draw.biases.tolist() == [1.5, -float("inf"), 0]
    assert dataclasses.replace(sampling, seed=1).logit_bias is sampling.logit_bias  # so its arrays are built once


def recommended(**keys):
    return Sampling.recommended(Metadata({f"general.sampling.{key}": value for key, value in keys.items()}, "toy.gguf"))


@pytest.mark.parametrize(
    ("keys", "changes"),
    [
        ({"penalty_repeat": 1.05, "penalty_last_n": -1}, {"repeat_penalty": 1.05, "penalty_last_n": -1}),
        ({"temp": -1.0, "top_k": -1}, {"temperature": 0.0, "top_k": 0}),
        ({"mirostat": 0, "mirostat_tau": 5.0, "xtc_probability": 0.0, "xtc_threshold": 0.1}, {}),
        ({"xtc_probability": 0.5, "xtc_threshold": 1.0}, {}),
        ({"sequence": "penalties;dry;top_n_sigma;top_k;typ_p;top_p;min_p;xtc;temperature"}, {}),
        ({"sequence": "Top-K;temp", "xtc_probability": 0.5, "penalty_repeat": 1.1}, {"top_p": 1.0, "min_p": 0.0}),
        ({"sequence": "temperature;top_k;nucleus;min_p", "temp": 1.0}, {"temperature": 1.0}),
    ],
)
def test_the_files_sampler_is_honoured(keys, changes):
    assert recommended(**keys) == Sampling(**{"top_k": 40, "top_p": 0.95, "min_p": 0.05, "temperature": 0.8} | changes)


@pytest.mark.parametrize(
    ("key", "value"),
    [("mirostat", 2), ("xtc_probability", 0.5), ("sequence", "temperature;top_p"), ("sequence", "top_p;top_p")],
)
def test_a_sampler_that_we_lack_is_refused_by_name(key, value):
    with pytest.raises(ModelError, match=f"general.sampling.{key} to"):
        recommended(**{key: value})


@pytest.mark.parametrize("value", [None, "1", [1], {"17": 1.0}, {1.5: 1.0}, {True: 1.0}, {1: "x"}, True, 1j], ids=repr)
@pytest.mark.parametrize("name", [field.name for field in dataclasses.fields(Sampling)])
def test_a_sampling_field_of_the_wrong_type_is_named(name, value):
    if (name, value) == ("seed", None):
        value = 1.5
    with pytest.raises(RequestError, match=name.replace("_", ".")):
        Sampling(**{name: value})
