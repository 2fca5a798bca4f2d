"""Each family against transformers, on tiny checkpoints that llama.cpp converted and quantized.

fixtures/make_families.py and fixtures/make_quantized.py rebuild them.
"""

import dataclasses
import math
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file

from bench import shapes
from strata import Config, Engine, ModelError, Request, Sampling
from strata.convert.writer import Target, write_gguf
from strata.cpu.decode import dequantize
from strata.cpu.sampling import log_softmax
from strata.formats.gguf import ModelFile
from strata.formats.metadata import Metadata
from strata.formats.progress import silent
from strata.layers.attention import SelfAttention
from strata.layers.rope import read_rope
from strata.models import FAMILIES, read_network
from strata.models.llama import Llama
from strata.ops import DeltaNet, Ngrams
from strata.quant.planes import read_floats
from strata.quant.types import StoredTensor, WeightType
from tests.synthetic import Model, float_tensor, random_tensor

FIXTURES = Path(__file__).parent / "fixtures"
TINY = Model(types=(WeightType.Q8_0,), width=64, hidden=32, layers=1)
HYBRIDS = ("qwen35", "qwen35moe", "qwen4exp")
WITHIN_BUDGET = 35  # the tiny indexer sees all of so many tokens. Two ends of text lie among the later ones
MODELS = [*FAMILIES, "gemma4-dense"]
every_family = pytest.mark.parametrize("family", MODELS)


def logits_of(family, source="model.gguf", **config):
    reference = np.load(FIXTURES / family / "reference.npz")
    with Engine(FIXTURES / family / source, Config(**{"device": "cpu", **config})) as engine:
        return engine.generate(Request(prompt=reference["tokens"], max_new=0, logits=True)).logits, reference["logits"]


def kl(got, want):
    return (np.exp(log_softmax(want)) * (log_softmax(want) - log_softmax(got))).sum(axis=1)


def median_kl(got, want):
    return np.median(kl(got, want))


@every_family
def test_int16_cache_matches_transformers(monkeypatch, family):
    with_tensors(monkeypatch, lambda tensor: [unquantized(tensor)])
    got, want = logits_of(family, kv="int16")
    assert want.std() > 1
    layers = read_network(ModelFile.open(FIXTURES / family / "model.gguf")).layers
    assert np.abs(got - want).max() < 0.0025 * len(layers)


def without_the_indexer(patch):
    patch.setattr("strata.cpu.ops.select", lambda *args: None)


def without_ngrams(patch):
    patch.setattr("strata.models.qwen4exp.NgramEmbedding.__call__", lambda self, ops, x, batch: x)


def without_separators(patch):
    patch.setattr("strata.models.qwen4exp.Ngrams", lambda *args: Ngrams(*args[:4], 0, *args[5:]))


def without_the_value_heads_permutation(patch):
    def in_order(layer):
        return np.arange(layer.value_heads) * layer.key_heads // layer.value_heads

    patch.setattr(DeltaNet, "key_of_value", property(in_order))


def without_the_sigmoid_gate(patch):
    patch.setattr("strata.layers.deltanet.DeltaNet", lambda **parts: DeltaNet(**parts | {"sigmoid_gate": False}))


every_part = pytest.mark.parametrize(
    "change",
    [
        without_the_indexer,
        without_ngrams,
        without_separators,
        without_the_value_heads_permutation,
        without_the_sigmoid_gate,
    ],
)


@every_part
def test_the_match_depends_on_each_part(monkeypatch, change):
    change(monkeypatch)
    got, want = logits_of("qwen4exp", kv="int16")
    assert np.abs(got - want).max() > 0.3


def error_over_llama_cpps(family):
    """The ratio of KL from transformers: medians within the indexer's budget and past it, and the mean of all.

    Both engines round activations, which now and then turns a router's choice. The mean is mostly those tokens.
    """
    ours = kl(*logits_of(f"quantized/{family}"))
    theirs = np.load(FIXTURES / "quantized" / family / "reference.npz")["llama_cpp_kl"]
    assert np.median(theirs) < 5e-3
    medians = [np.median(ours[part]) / np.median(theirs[part]) for part in np.s_[:WITHIN_BUDGET, WITHIN_BUDGET:]]
    return *medians, ours.mean() / theirs.mean()


@pytest.mark.parametrize("family", HYBRIDS)
def test_quantized_files_are_as_close_as_in_llama_cpp(family):
    within, past, mean = error_over_llama_cpps(family)
    assert within < 1 and past < 1 and mean < 2


@every_part
def test_the_quantized_match_depends_on_each_part(monkeypatch, change):
    change(monkeypatch)
    _, past, mean = error_over_llama_cpps("qwen4exp")
    assert past > 4 and mean > 4


def with_tensors(patch, edit, **keys):
    """Models open with each tensor replaced by those that `edit` lists, and with more `keys`."""

    def open_edited(path, open_file=ModelFile.open):
        file = open_file(path)
        tensors = {new.name: new for old in file.tensors.values() for new in edit(old)}
        return dataclasses.replace(file, tensors=tensors, metadata=Metadata({**file.metadata, **keys}, str(path)))

    patch.setattr(ModelFile, "open", open_edited)


def widened(tensor):
    values = dequantize(
        StoredTensor(tensor.name, tensor.type, (1, math.prod(tensor.shape)), tensor.data.reshape(1, -1))
    )
    return float_tensor(WeightType.F32, values.reshape(tensor.shape), tensor.name)


def unquantized(tensor):
    """gpt-oss's experts are MXFP4, which would get activations of eight bits."""
    return widened(tensor) if tensor.type.quantized else tensor


def separated(tensor):
    """The converter merges tensors that the published packs hold apart."""
    for merged, first, second, rows in (
        ("down_inject", "down", "inject", 32),
        ("attn_qkv_gate", "attn_qkv", "attn_gate", 384),
        ("ssm_beta_alpha", "ssm_beta", "ssm_alpha", 8),
    ):
        if merged in tensor.name:
            parts = {first: tensor.rows(slice(rows)), second: tensor.rows(slice(rows, None))}
            return [dataclasses.replace(part, name=tensor.name.replace(merged, name)) for name, part in parts.items()]
    return [tensor]


@pytest.mark.parametrize("family", HYBRIDS)
def test_the_quantized_error_comes_from_rounding_activations(monkeypatch, family):
    """As F32, the same weights get finer activations. At token 91, two indexer scores are within 0.1%."""
    with_tensors(monkeypatch, lambda tensor: [widened(tensor)])
    got, want = logits_of(f"quantized/{family}", kv="int16")
    assert np.abs(np.delete(got - want, [91] if family == "qwen4exp" else [], axis=0)).max() < 0.01


def test_separate_tensors_give_the_bytes_of_merged_ones(monkeypatch):
    merged, _ = logits_of("quantized/qwen4exp")
    with_tensors(monkeypatch, separated)
    names = ModelFile.open(FIXTURES / "quantized/qwen4exp/model.gguf").tensors
    assert {f"blk.0.{name}.weight" for name in ("hc_ffn_inject", "attn_gate", "ssm_alpha")} <= set(names)
    assert logits_of("quantized/qwen4exp")[0].tobytes() == merged.tobytes()


def test_f32_injects_beside_quantized_rows(monkeypatch):
    """As in Unsloth's packs."""
    with_tensors(
        monkeypatch, lambda tensor: [widened(part) if "inject" in part.name else part for part in separated(tensor)]
    )
    within, past, mean = error_over_llama_cpps("qwen4exp")
    assert within < 1 and past < 1 and mean < 2


@pytest.mark.parametrize("role", "qkv")
def test_qwen2s_match_depends_on_each_bias(monkeypatch, role):
    name = f"blk.1.attn_{role}.bias"
    with_tensors(monkeypatch, lambda old: [dataclasses.replace(old, data=0 * old.data) if old.name == name else old])
    got, want = logits_of("qwen2", kv="int16")
    assert np.abs(got - want).max() > 0.3
    with_tensors(monkeypatch, lambda old: [] if old.name == name else [old])
    with pytest.raises(ModelError, match=f"lacks the tensor {name}"):
        logits_of("qwen2")


@pytest.mark.parametrize("family", ["gemma4", "gemma4-dense", "gpt-oss", "qwen3next"])
@pytest.mark.parametrize(
    ("source", "kv", "record"), [("model.gguf", "int16", "llama_cpp_kl"), ("checkpoint", "int8", "llama_cpp_q8_kl")]
)
def test_either_conversion_is_as_close_as_in_llama_cpp(family, source, kv, record):
    """llama.cpp ran its own conversions, to BF16 and to Q8_0, with a KV cache of 16 bits."""
    ours, theirs = kl(*logits_of(family, source, kv=kv)), np.load(FIXTURES / family / "reference.npz")[record]
    assert np.median(theirs) < 6e-3
    assert np.median(ours) < np.median(theirs) and ours.mean() < theirs.mean()


def error_with(patch, family, edit=lambda tensor: tensor, **keys):
    """The largest error in a logit, as `test_int16_cache_matches_transformers` takes it."""
    with_tensors(patch, lambda tensor: [unquantized(edit(tensor))], **{f"{family}.{key}": keys[key] for key in keys})
    got, want = logits_of(family, kv="int16")
    return np.abs(got - want).max()


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("gpt-oss", "attention.sliding_window", 512),
        ("gpt-oss", "attention.sliding_window", 25),
        ("gpt-oss", "attention.sliding_window_pattern", [False, True]),
        ("gpt-oss", "attention.sliding_window_pattern", 1),
        ("gpt-oss", "rope.scaling.type", "none"),
        ("gpt-oss", "rope.scaling.yarn_truncate", True),
        ("gemma4", "attention.sliding_window", 512),
        ("gemma4", "attention.sliding_window", 23),
        ("gemma4", "final_logit_softcapping", 0.0),
        ("gemma4", "rope.freq_base_swa", 5000.0),
    ],
)
def test_the_match_depends_on_each_key(monkeypatch, family, key, value):
    assert error_with(monkeypatch, family, **{key: value}) > 0.1


@pytest.mark.parametrize(
    ("family", "name", "neutral"),
    [
        ("gpt-oss", "attn_sinks.weight", -1e4),
        *(("gpt-oss", f"attn_{role}.bias", 0) for role in ("q", "k", "v", "output")),
        *(("gpt-oss", f"ffn_{role}.bias", 0) for role in ("gate_inp", "gate_exps", "up_exps", "down_exps")),
        *(("gemma4", f"ffn_{role}.scale", 1) for role in ("gate_inp", "down_exps")),
        *(("gemma4", f"{name}.weight", 1) for name in ("layer_output_scale", "post_ffw_norm_2", "rope_freqs")),
    ],
)
def test_the_match_depends_on_each_small_weight(monkeypatch, family, name, neutral):
    def edit(tensor):
        if not tensor.name.endswith(name):
            return tensor
        return float_tensor(WeightType.F32, np.full(tensor.shape, neutral, np.float32), tensor.name)

    assert error_with(monkeypatch, family, edit) > 0.1


def test_gpt_oss_depends_on_its_clamp(monkeypatch):
    monkeypatch.setattr("strata.numerics.CLAMPED_LIMIT", 1e9)
    assert error_with(monkeypatch, "gpt-oss") > 0.1


def test_qwen3next_depends_on_the_order_of_its_heads(monkeypatch):
    monkeypatch.setattr("strata.layers.deltanet.DeltaNet", lambda **parts: DeltaNet(**parts | {"key_run": 1}))
    assert error_with(monkeypatch, "qwen3next") > 0.3


def test_published_gpt_oss_files_need_no_key_for_their_ramp():
    file = ModelFile.open(FIXTURES / "gpt-oss/model.gguf")
    keys = {key: value for key, value in file.metadata.items() if key != "gpt-oss.rope.scaling.yarn_truncate"}
    older = dataclasses.replace(file, metadata=Metadata(keys, "older.gguf"))
    want, got = (read_network(each).inventory.attention[0].rates.tolist() for each in (file, older))
    assert len(keys) < len(file.metadata) and got == want


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_sampler_reads_capped_logits(device):
    reference = np.load(FIXTURES / "gemma4/reference.npz")
    with Engine(FIXTURES / "gemma4/model.gguf", Config(device=device, kv="int16")) as engine:
        (choice,) = engine.generate(Request(prompt=reference["tokens"], max_new=1, logprobs=20)).choices
    tokens, logprobs = zip(*choice.alternatives, strict=True)
    np.testing.assert_allclose(logprobs, log_softmax(reference["logits"][-1:])[0, list(tokens)], atol=0.005)


def test_no_reranker_reads_logits_without_their_cap(monkeypatch):
    with_tensors(monkeypatch, lambda tensor: [tensor], **{"tokenizer.chat_template.rerank": "{query} {document}"})
    with pytest.raises(ModelError, match="soft cap"):
        Engine(FIXTURES / "gemma4/model.gguf", Config(device="cpu", pooling="rank"))


@pytest.mark.parametrize("model", shapes.MODELS)
def test_a_benchmarks_random_model_gives_finite_logits_and_uses_most_experts(tmp_path, monkeypatch, model):
    monkeypatch.setattr(shapes, "POOL_BLOCKS", 1009)
    sizes = {"hidden_size": 256, "intermediate_size": 32, "moe_intermediate_size": 32, "num_attention_heads": 8}
    shapes.write(model, path := tmp_path / "model.gguf", num_hidden_layers=1, vocab_size=300, **sizes)
    with Engine(path, Config(device="cpu", max_context=64, threads=1)) as engine:
        logits = engine.generate(Request(prompt=list(range(40)), max_new=0, logits=True)).logits
        assert 0.5 < logits.std() < 2 and sum(engine.expert_uses()) > 0.7 * engine.plan.expert_count


def test_early_qwen3next_files_with_ssm_in_give_the_same_bytes(monkeypatch):
    def as_in_the_checkpoint(tensor):
        if tensor.name != "blk.0.attn_qkv.weight":
            return [] if tensor.name == "blk.0.attn_gate.weight" else [tensor]
        weights = load_file(FIXTURES / "qwen3next/checkpoint/model.safetensors")
        qkvz = weights["model.layers.0.linear_attn.in_proj_qkvz.weight"].float().numpy()
        return [float_tensor(WeightType.BF16, qkvz, "blk.0.ssm_in.weight")]

    want, _ = logits_of("qwen3next")
    with_tensors(monkeypatch, as_in_the_checkpoint)
    assert logits_of("qwen3next")[0].tobytes() == want.tobytes()


def test_qwen3next_takes_a_draft_head():
    def answer(**settings):
        with Engine(FIXTURES / "qwen3next/model.gguf", Config(device="cpu", suffix_draft=0, **settings)) as engine:
            return engine.generate(Request(prompt=[5, 6, 7], max_new=6, sampling=Sampling(seed=1), ignore_eos=True))

    drafted = answer(mtp=FIXTURES / "qwen35moe/mtp.safetensors", spec_fixed=True)
    assert drafted.finish.timings.draft_n > 0 and drafted.token_ids == answer().token_ids


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("family", ["qwen35", "qwen35moe"])
def test_a_file_as_ollama_writes_it_gives_the_same_bytes(tmp_path, family):
    """The keys and names are those of Ollama's converter. Its blobs have no extension."""
    file = ModelFile.open(FIXTURES / family / "model.gguf")
    ollamas = {
        "attention.head_count_kv": [0, 0, 0, 2],
        **{key: [3, 3, 2] for key in ("mrope_sections", "rope.mrope_section", "rope.dimension_sections")},
        **dict.fromkeys(("rope.mrope_interleaved", "ssm.v_head_reordered"), True),
        **dict.fromkeys(("image_token_id", "vision_start_token_id", "vision_end_token_id", "vision.block_count"), 3),
        **({"feed_forward_length": 0, "norm_top_k_prob": True} if family == "qwen35moe" else {}),
    }
    keys = {key: value for key, value in file.metadata.items() if not key.endswith(("architecture", "_layers"))}
    keys |= {f"{family}.{key}": value for key, value in ollamas.items()}
    tensors = {name.replace("ssm_dt.bias", "ssm_dt"): tensor for name, tensor in file.tensors.items()}
    for name in ("v.blk.0.attn_q.weight", "v.patch_embed.weight", "mtp.fc.weight", "mtp.layers.0.attn_q.weight"):
        tensors[name] = random_tensor(WeightType.F16, (4, 32), 0)
    targets = [(Target(name, tensor.shape, iter([tensor.data])), tensor.type) for name, tensor in tensors.items()]
    write_gguf(blob := tmp_path / "sha256-83c54730", family, keys, targets, "", silent)
    assert logits_of(family, blob)[0].tobytes() == logits_of(family)[0].tobytes()


def with_a_different_second_layer(patch):
    """The same function as the tiny llama, but layer 1 has heads of 64, a KV head each, and RoPE on halves."""

    def edit(tensor):
        if not tensor.name.startswith("blk.1.attn_") or len(tensor.shape) == 1:
            return [tensor]
        role, weight = tensor.name.split(".")[2], read_floats(tensor)
        heads = (weight.T if role == "attn_output" else weight).reshape(-1, 32, 64)
        if role in ("attn_q", "attn_k"):
            heads = np.concatenate([heads[:, 0::2], heads[:, 1::2]], axis=1)
        heads = np.pad(heads.repeat(4 // len(heads), axis=0), [(0, 0), (0, 32), (0, 0)]).reshape(-1, 64)
        return [float_tensor(WeightType.F32, heads.T if role == "attn_output" else heads, tensor.name)]

    keys = {"key_length": [32, 64], "head_count_kv": [2, 4], "scale": 32**-0.5}
    with_tensors(patch, edit, **{f"llama.attention.{key}": value for key, value in keys.items()})
    patch.setattr(
        Llama, "read_attention", lambda reader: SelfAttention(reader, read_rope(reader, interleaved=reader.layer == 0))
    )


def test_layers_may_differ_in_head_width_and_rope(monkeypatch, cluster):
    with_a_different_second_layer(monkeypatch)
    layers = read_network(ModelFile.open(FIXTURES / "llama/model.gguf")).inventory.attention
    assert [(layer.width, layer.kv_heads, layer.interleaved) for layer in layers] == [(32, 2, True), (64, 4, False)]
    got, want = logits_of("llama", kv="int16")
    assert np.abs(got - want).max() < 0.005
    assert logits_of("llama", kv="int16", device="auto", devices="cpu,cpu")[0].tobytes() == got.tobytes()


@pytest.mark.gpu
def test_layers_that_differ_are_the_same_on_the_gpu(monkeypatch):
    with_a_different_second_layer(monkeypatch)
    assert logits_of("llama", device="cuda", prefill=40)[0].tobytes() == logits_of("llama")[0].tobytes()


@pytest.mark.parametrize("family", ["gemma4", "granitemoe", "qwen35", "qwen4exp"])
def test_hidden_rows_are_what_the_output_head_reads(monkeypatch, family):
    def through_hidden_rows(network, ops, *arguments):
        return ops.quantize(network.hidden_rows(ops, *arguments))

    want, _ = logits_of(family)
    monkeypatch.setattr(FAMILIES[family], "forward", through_hidden_rows)
    assert logits_of(family)[0].tobytes() == want.tobytes()


@every_family
def test_int8_cache_is_close(family):
    assert median_kl(*logits_of(family)) < 3e-3


@pytest.mark.parametrize("family", [family for family in MODELS if family not in HYBRIDS])
def test_a_checkpoint_runs_through_its_conversion(family, tmp_path, monkeypatch):
    monkeypatch.setenv("STRATA_CACHE", str(tmp_path))
    assert median_kl(*logits_of(family, "checkpoint")) < 3e-2


@pytest.mark.gpu
@pytest.mark.parametrize("family", [*MODELS, *(f"quantized/{family}" for family in HYBRIDS)])
def test_gpu_equals_cpu(family):
    assert logits_of(family, device="cuda", prefill=40)[0].tobytes() == logits_of(family)[0].tobytes()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"granitemoe.block_count": 2}, "blk.1.attn_norm"),
        ({"granitemoe.block_count": 4_000_000_000}, "block_count to 4000000000"),
        ({"granitemoe.attention.head_count": 0}, "head_count to 0"),
        ({"granitemoe.attention.head_count_kv": 3}, "do not divide"),
        ({"granitemoe.expert_used_count": 5}, "expert_used_count to 5, where 1 to 4"),
        ({"granitemoe.feed_forward_length": 64}, "ffn_gate_exps"),
        ({"granitemoe.rope.scaling.type": "longrope"}, "'longrope'"),
        ({"granitemoe.rope.scaling.attn_factor": 1.2}, "attn_factor"),
        ({"granitemoe.rope.dimension_count": 7}, "even number"),
        ({"granitemoe.logit_scale": -1.0}, "positive number"),
        ({"granitemoe.embedding_length": "wide"}, "an integer is needed"),
        ({"general.sampling.top_p": 7.0}, "general.sampling"),
    ],
)
def test_bad_settings_are_refused(tmp_path, keys, message):
    with pytest.raises(ModelError, match=message):
        Engine(TINY.write(tmp_path / "model.gguf", **keys), Config(device="cpu"))


@pytest.mark.parametrize("key", ["rope.scaling.factor", "rope.scale_linear"])
def test_linear_rope_scaling(tmp_path, key):
    def rates(name, **keys):
        return read_network(ModelFile.open(TINY.write(tmp_path / name, **keys))).inventory.attention[0].rates

    assert np.abs(rates("a.gguf", **{f"granitemoe.{key}": 4.0}) - rates("b.gguf") // 4).max() <= 1


def test_a_draft_layer_is_passed_over_and_an_ordinary_one_is_not(tmp_path):
    model, keys = dataclasses.replace(TINY, layers=2), {"granitemoe.nextn_predict_layers": 1}
    mark = random_tensor(WeightType.F32, (64,), 0, name="blk.1.nextn.enorm.weight")
    path = model.write(tmp_path / "draft.gguf", lambda tensors: [*tensors, mark], **keys)
    assert len(read_network(ModelFile.open(path)).inventory.attention) == 1
    with pytest.raises(ModelError, match="block 1 as a draft layer"):
        read_network(ModelFile.open(model.write(tmp_path / "plain.gguf", **keys)))


def test_weights_rotated_for_another_engine_are_refused(tmp_path):
    with pytest.raises(ModelError, match="rotated for another engine"):
        Engine(TINY.write(tmp_path / "model.gguf", **{"prism.hadamard.version": 1}), Config(device="cpu"))


def test_an_indexer_without_a_ratio_gets_the_flagships():
    file, key = ModelFile.open(FIXTURES / "qwen4exp/model.gguf"), "qwen4exp.attention.compress_ratios"
    zeros = Metadata({**file.metadata, key: [0] * len(file.metadata[key])}, file.metadata.source)
    with pytest.warns(UserWarning, match="no compress ratio"):
        network = read_network(dataclasses.replace(file, metadata=zeros))
    assert {layer.indexer.ratio for layer in network.inventory.attention} == {4}


def test_a_tensor_that_would_be_ignored_is_refused(tmp_path):
    bias = random_tensor(WeightType.F32, (64,), 0, name="blk.0.attn_q.bias")
    with pytest.raises(ModelError, match=r"blk\.0\.attn_q\.bias"):
        Engine(TINY.write(tmp_path / "model.gguf", lambda tensors: [*tensors, bias]), Config(device="cpu"))


@pytest.mark.parametrize("name", ["output_norm", "blk.0.ffn_gate_inp", "blk.0.ffn_up_exps"])
def test_non_finite_weights_are_named(tmp_path, name):
    def spoil(tensor):
        if tensor.name != f"{name}.weight":
            return tensor
        if tensor.type.quantized:
            return dataclasses.replace(tensor, data=np.full_like(tensor.data, 0x7C))
        return float_tensor(tensor.type, np.full(tensor.shape, np.inf, np.float32), tensor.name)

    with pytest.raises(ModelError, match=f"{name}.weight holds a NaN or an infinity"):
        Engine(TINY.write(tmp_path / "model.gguf", lambda tensors: map(spoil, tensors)), Config(device="cpu")).load()
