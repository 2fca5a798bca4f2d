import errno
import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
import tokenizers
import torch
from safetensors.torch import load_file, save_file
from tokenizers import pre_tokenizers

from strata import Config, Engine, Request
from strata.convert.checkpoint import convert, read_config
from strata.formats import splits
from strata.formats.checkpoint import Checkpoint
from strata.formats.gguf import ModelFile
from strata.quant.types import WeightType
from strata.text.tokenizer import Tokenizer
from tests.formats.samples import FAMILIES, FIXTURES, edit_json, refused

LLAMA = FIXTURES / "llama" / "checkpoint"
UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out" / "model.gguf"


@pytest.fixture
def copy_of(tmp_path):
    return lambda family: shutil.copytree(FIXTURES / family / "checkpoint", tmp_path / "checkpoint")


def converted(checkpoint, out):
    convert(checkpoint, out)
    return ModelFile.open(out)


def assert_converts_as(family, checkpoint, out):
    convert(FIXTURES / family / "checkpoint", out)
    expected = out.read_bytes()
    convert(checkpoint, out)
    assert out.read_bytes() == expected


def edit_weights(checkpoint, change):
    weights = change(load_file(checkpoint / "model.safetensors"))
    save_file({name: weight.clone() for name, weight in weights.items()}, checkpoint / "edited")
    (checkpoint / "edited").replace(checkpoint / "model.safetensors")


def values(tensor):
    return gguf.dequantize(tensor.data, gguf.GGMLQuantizationType(tensor.type.ggml_id))


@pytest.mark.parametrize("family", FAMILIES)
def test_tensors_equal_llama_cpps(family, out):
    ours, theirs = converted(FIXTURES / family / "checkpoint", out), ModelFile.open(FIXTURES / family / "model.gguf")
    assert ours.tensors.keys() == theirs.tensors.keys()
    for name, reference in theirs.tensors.items():
        tensor = ours.tensor(name, reference.shape)
        if reference.type is WeightType.BF16 and reference.shape[-1] % 32:
            assert np.array_equal(values(tensor), values(reference).astype(np.float16))
        elif reference.type is WeightType.BF16:
            assert np.array_equal(tensor.data, gguf.quantize(values(reference), gguf.GGMLQuantizationType.Q8_0))
        else:  # llama.cpp computes RoPE's factors and DeltaNet's rates in f32
            computed = name.endswith(("rope_freqs.weight", "ssm_a"))
            assert tensor.type is reference.type
            np.testing.assert_allclose(values(tensor), values(reference), rtol=1e-6 if computed else 0)


@pytest.mark.parametrize("family", FAMILIES)
def test_keys_and_their_widths_equal_llama_cpps(family, out):
    def fields(path):
        return {name: (field.types, field.contents()) for name, field in gguf.GGUFReader(path).fields.items()}

    convert(FIXTURES / family / "checkpoint", out)
    ours, theirs = fields(out), fields(FIXTURES / family / "model.gguf")
    different = {name for name in theirs if ours.get(name) != theirs[name]}
    assert different - {"GGUF.kv_count", "tokenizer.ggml.add_sep_token"} == {
        "general.name",
        "general.size_label",
        "general.file_type",
    }
    assert ours["tokenizer.ggml.tokens"][1][ours["tokenizer.ggml.eot_token_id"][1]] == "<|endoftext|>"


@pytest.mark.parametrize(
    ("families", "expected"),
    [
        (["granitemoe", "llama", "qwen3", "qwen3moe"], "27eaff06f00a8da4"),
        (["qwen2"], "848542e60a571e19"),
        (["gemma4", "gemma4-dense", "gpt-oss", "qwen3next"], "24428696cadf9d70"),
    ],
)
def test_output_is_the_same_everywhere(families, expected, out):
    """If this changes on purpose, raise a version in strata/formats/cache.py or strata/convert/cache.py too."""
    digest = hashlib.sha256()
    for family in families:
        convert(FIXTURES / family / "checkpoint", out)
        digest.update(out.read_bytes())
    assert digest.hexdigest()[:16] == expected


def test_rounding_equals_ggmls_at_the_edges(copy_of, out):
    halves = np.arange(-127, 127, dtype=np.float32) + np.float32(0.5)
    edges = np.concatenate([halves, np.nextafter(halves, 0), np.nextafter(halves, 2 * halves)])
    weight = np.resize(edges, (96, 64))
    weight[:, ::32] = 127
    weight[-1], weight[-2], weight[-3] = 0, 65504, 1e-38
    checkpoint = copy_of("llama")
    edit_weights(checkpoint, lambda weights: weights | {UP: torch.from_numpy(weight)})
    ours = converted(checkpoint, out).tensor("blk.1.ffn_up.weight").data
    weight[-3] = 0  # its scale underflows
    assert np.array_equal(ours, gguf.quantize(weight, gguf.GGMLQuantizationType.Q8_0))


def test_rows_that_do_not_fill_blocks_stay_f16(copy_of, out):
    def narrow(name, weight):
        return weight[:, :40].half() if "down_proj" in name else weight[:40] if "mlp" in name else weight

    checkpoint = copy_of("llama")
    edit_json(checkpoint / "config.json", intermediate_size=40)
    edit_weights(checkpoint, lambda weights: {name: narrow(name, weight) for name, weight in weights.items()})
    tensor = converted(checkpoint, out).tensor("blk.1.ffn_down.weight", (64, 40))
    assert tensor.type is WeightType.F16
    assert np.array_equal(values(tensor), load_file(checkpoint / "model.safetensors")[UP.replace("up", "down")])


@pytest.mark.parametrize("family", FAMILIES)
def test_reading_a_few_rows_at_a_time_changes_nothing(family, out, monkeypatch):
    convert(FIXTURES / family / "checkpoint", out)
    expected = out.read_bytes()
    monkeypatch.setattr("strata.formats.checkpoint._CHUNK_VALUES", 5 * 64)
    monkeypatch.setattr("strata.formats.checkpoint._CHUNKS_PER_OPENING", 3)
    convert(FIXTURES / family / "checkpoint", out)
    assert out.read_bytes() == expected


def test_shards_and_f32_change_nothing(copy_of, out):
    convert(LLAMA, out)
    expected = out.read_bytes()
    checkpoint = copy_of("llama")
    weights = {name: weight.float() for name, weight in load_file(LLAMA / "model.safetensors").items()}
    weights["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(16)
    homes = {name: f"model-{index % 2 + 1:05}-of-00002.safetensors" for index, name in enumerate(weights)}
    for home in set(homes.values()):
        save_file({name: weights[name] for name in weights if homes[name] == home}, checkpoint / home)
    (checkpoint / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    (checkpoint / "model.safetensors").unlink()
    convert(checkpoint, out)
    assert out.read_bytes() == expected

    (checkpoint / "model-00002-of-00002.safetensors").unlink()
    with refused("model-00002-of-00002.safetensors is missing"):
        convert(checkpoint, out)


@pytest.mark.parametrize("family", ["granitemoe", "qwen3moe", "qwen3next"])
def test_experts_as_transformers_holds_them_in_memory(family, copy_of, out):
    transformers = pytest.importorskip("transformers")
    checkpoint = copy_of(family)
    model = transformers.AutoModelForCausalLM.from_pretrained(FIXTURES / family / "checkpoint")
    weights = dict(model.named_parameters())
    assert any(name.endswith("experts.gate_up_proj") for name in weights)
    edit_weights(checkpoint, lambda _: weights)
    assert_converts_as(family, checkpoint, out)


def test_gpt_oss_without_mxfp4(copy_of, out):
    """As its fine-tunes are saved."""
    mxfp4 = pytest.importorskip("transformers.integrations.mxfp4")

    def unpacked(weights):
        for name in [name.removesuffix("_blocks") for name in weights if name.endswith("_blocks")]:
            packed = weights.pop(f"{name}_blocks"), weights.pop(f"{name}_scales")
            weights[name] = mxfp4.convert_moe_packed_tensors(*packed).contiguous()
        return weights

    edit_weights(checkpoint := copy_of("gpt-oss"), unpacked)
    edit_json(checkpoint / "config.json", quantization_config=None)
    ours, theirs = converted(checkpoint, out), ModelFile.open(FIXTURES / "gpt-oss/model.gguf")
    for name in (f"blk.1.ffn_{role}_exps.weight" for role in ("gate", "up", "down")):
        want = gguf.quantize(values(theirs.tensors[name]), gguf.GGMLQuantizationType.Q8_0)
        assert np.array_equal(ours.tensors[name].data, want)


def test_mxfp4_blocks_must_be_bytes(copy_of, out):
    name = "model.layers.0.mlp.experts.down_proj_blocks"
    edit_weights(checkpoint := copy_of("gpt-oss"), lambda weights: weights | {name: weights[name].float()})
    with refused(name, "U8"):
        convert(checkpoint, out)


def test_gemmas_published_settings_change_nothing(copy_of, out):
    path = (checkpoint := copy_of("gemma4")) / "config.json"
    sizes = {"per_layer_config": None, "global_head_dim": 32, "num_global_key_value_heads": 1}
    text = json.loads(path.read_bytes()) | sizes | {"use_bidirectional_attention": "vision"}
    path.write_text(json.dumps({"model_type": "gemma4", "text_config": text}))
    edit_weights(checkpoint, lambda old: {name.replace("model.", "model.language_model."): old[name] for name in old})
    assert_converts_as("gemma4", checkpoint, out)


def test_qwen3nexts_published_settings_and_draft_head_change_nothing(copy_of, out):
    published = {"rope_parameters": None, "layer_types": None, "full_attention_interval": 2, "rope_theta": 5000}
    edit_json((checkpoint := copy_of("qwen3next")) / "config.json", partial_rotary_factor=0.25, **published)
    edit_weights(checkpoint, lambda weights: weights | load_file(FIXTURES / "qwen35moe/mtp.safetensors"))
    assert_converts_as("qwen3next", checkpoint, out)


@pytest.mark.parametrize("family", ["llama", "qwen3moe"])
def test_older_spellings_change_nothing(family, copy_of, out):
    checkpoint = copy_of(family)
    config = json.loads((checkpoint / "config.json").read_bytes())
    rope = config["rope_parameters"]
    edit_json(
        checkpoint / "config.json",
        rope_parameters=None,
        rope_theta=int(rope.pop("rope_theta")),
        rope_scaling={"type": rope.pop("rope_type"), **rope} if family == "llama" else None,
        num_local_experts=None,
        num_experts=config.get("num_local_experts"),
    )
    template = (checkpoint / "chat_template.jinja").read_text()
    (checkpoint / "chat_template.jinja").unlink()
    edit_json(checkpoint / "tokenizer_config.json", chat_template=template, eos_token={"content": "<|im_end|>"})
    model = json.loads((checkpoint / "tokenizer.json").read_bytes())["model"]
    edit_json(checkpoint / "tokenizer.json", model=model | {"merges": [" ".join(pair) for pair in model["merges"]]})
    assert_converts_as(family, checkpoint, out)


@pytest.mark.parametrize(
    "window",
    [
        {"use_sliding_window": False, "sliding_window": 64, "max_window_layers": 1},
        {"use_sliding_window": True, "sliding_window": 64, "max_window_layers": 2},
        {"use_sliding_window": True, "sliding_window": 512, "max_window_layers": 1},
    ],
    ids=["switched off", "in no layer", "as long as the context"],
)
def test_qwen2s_published_settings_change_nothing_while_they_are_off(window, copy_of, out):
    published = {"rope_parameters": None, "layer_types": None, "rope_scaling": None, "rope_theta": 5000.0}
    edit_json((checkpoint := copy_of("qwen2")) / "config.json", use_mrope=False, **published, **window)
    assert_converts_as("qwen2", checkpoint, out)


@pytest.mark.parametrize("family", ["llama", "gpt-oss"])
def test_the_original_context_may_stand_outside_ropes_settings(family, copy_of, out):
    path, key = copy_of(family) / "config.json", "original_max_position_embeddings"
    rope = json.loads(path.read_bytes())["rope_parameters"]
    edit_json(path, rope_parameters=rope | {key: None}, **{key: rope[key]})
    assert_converts_as(family, path.parent, out)


def test_an_idefics3_may_leave_out_llamas_default_sizes(copy_of):
    checkpoint = copy_of("vision/idefics3")
    edit_json(checkpoint / "config.json", text_config={"model_type": "llama", "num_key_value_heads": 8})
    keys = read_config(Checkpoint(checkpoint))[2]
    assert keys["llama.attention.head_count"] == keys["llama.block_count"] == 32
    assert keys["llama.embedding_length"] == keys["clip.vision.projection_dim"] == 4096


def test_qwen2_with_an_untied_head(copy_of, out):
    def logits(checkpoint):
        convert(checkpoint, out)
        with Engine(out, Config(device="cpu", threads=1)) as engine:
            return engine.generate(Request(prompt=[5, 6, 7], max_new=0, logits=True)).logits

    tied = logits(checkpoint := copy_of("qwen2"))
    edit_json(checkpoint / "config.json", tie_word_embeddings=False)
    edit_weights(checkpoint, lambda weights: weights | {"lm_head.weight": weights["model.embed_tokens.weight"].flip(0)})
    assert np.array_equal(logits(checkpoint), tied[:, ::-1])


def test_named_templates_and_tokens_that_only_the_settings_list(copy_of, out):
    checkpoint = copy_of("qwen3")
    (checkpoint / "chat_template.jinja").unlink()
    edit_json(
        checkpoint / "tokenizer_config.json",
        chat_template=[{"name": "tool_use", "template": "T"}, {"name": "default", "template": "D"}],
        added_tokens_decoder={"316": {"content": "<tool>"}, "317": {"content": "<|fim|>", "special": False}},
    )
    metadata = converted(checkpoint, out).metadata
    assert (metadata["tokenizer.chat_template"], metadata["tokenizer.chat_template.tool_use"]) == ("D", "T")
    assert metadata["tokenizer.ggml.tokens"][316:319] == ["<tool>", "<|fim|>", "[PAD318]"]
    assert metadata["tokenizer.ggml.token_type"][316:319] == [4, 3, 5]


def split_by(*patterns):
    return [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in patterns]


BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
FALCON = [pre_tokenizers.Punctuation("contiguous"), pre_tokenizers.ByteLevel(False), pre_tokenizers.Digits(False)]


@pytest.mark.parametrize(
    ("kind", "steps"),
    [
        ("gpt-4o", [*split_by(splits.GPT4O), BYTES]),
        ("falcon", [*FALCON, *split_by("[0-9][0-9][0-9]")]),
        ("deepseek-coder", [*split_by(*splits.DEEPSEEK_CODER), pre_tokenizers.Digits(True), BYTES]),
        ("deepseek-llm", [*split_by(*splits.DEEPSEEK_LLM), pre_tokenizers.Digits(True), BYTES]),
        ("gemma4", [pre_tokenizers.Split(" ", "merged_with_previous")]),
    ],
)
def test_a_tokenizer_is_known_by_its_steps_and_keeps_its_ids(kind, steps, copy_of, out):
    text = "It's getURL(x) + 12345 ½, мир 中文  \n\n  a`b"
    theirs = tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges=kind == "gpt-4o"))
    theirs.pre_tokenizer = BYTES  # merges are learned across words, so that a missing split changes the ids
    if kind == "gemma4":
        theirs = tokenizers.Tokenizer(tokenizers.models.BPE(byte_fallback=True, unk_token="<unk>"))
        theirs.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    theirs.train_from_iterator([text], tokenizers.trainers.BpeTrainer(special_tokens=["<unk>"], show_progress=False))
    theirs.pre_tokenizer = pre_tokenizers.Sequence(steps)
    checkpoint = copy_of("llama")
    theirs.save(str(checkpoint / "tokenizer.json"))
    metadata = converted(checkpoint, out).metadata
    assert metadata.get("tokenizer.ggml.pre", metadata["tokenizer.ggml.model"]) == kind
    assert Tokenizer(metadata).encode(text) == theirs.encode(text).ids


@pytest.mark.parametrize("style", ["normalizer", "always", "first", "never"])
def test_sentencepiece_style_bpe(style, copy_of, out):
    pieces = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁ab", "▁a", "ab"]
    merges = [("a", "b"), ("▁", "a"), ("▁", "ab"), ("▁a", "b")]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    model = {"type": "BPE", "vocab": vocabulary, "merges": merges, "unk_token": "<unk>", "byte_fallback": True}
    if style == "normalizer":
        steps = [{"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
        stage = {"normalizer": {"type": "Sequence", "normalizers": steps}}
    else:
        stage = {"pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": style, "split": False}}
    checkpoint = copy_of("llama")
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [{"id": 0, "content": "<unk>", "special": True, **flags}]
    (checkpoint / "tokenizer.json").write_text(json.dumps({"model": model, "added_tokens": added, **stage}))
    metadata = converted(checkpoint, out).metadata
    assert metadata["tokenizer.ggml.model"] == "llama"
    assert metadata["tokenizer.ggml.add_space_prefix"] is (style != "never")
    assert metadata["tokenizer.ggml.token_type"][: len(pieces)] == [2] + [6] * 256 + [1] * 6
    assert metadata["tokenizer.ggml.scores"][260:263] == [-2, -1, 0]
    theirs = tokenizers.Tokenizer.from_file(str(checkpoint / "tokenizer.json"))
    for text in ("ab<unk>ab a", " ab") if style == "first" else ("ab<unk>ab a",):
        assert Tokenizer(metadata).encode(text) == theirs.encode(text).ids


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("llama", {"model_type": "mamba"}, "'mamba'"),
        ("llama", {"attention_bias": True}, "biases"),
        ("llama", {"original_max_position_embeddings": 256}, "original_max_position_embeddings = 256"),
        ("llama", {"hidden_act": "gelu"}, "SiLU"),
        ("llama", {"quantization_config": {"quant_method": "awq"}}, "already quantized"),
        ("llama", {"num_attention_heads": 0}, "impossible value 0"),
        ("llama", {"rms_norm_eps": 1e300}, "impossible value"),
        ("llama", {"hidden_size": "64"}, "an integer"),
        ("llama", {"num_hidden_layers": 2**31}, "lacks the tensor model.layers.2"),
        ("llama", {"num_hidden_layers": 1}, "no place for"),
        ("llama", {"vocab_size": 2**31}, "[320, 64]"),
        ("granitemoe", {"tie_word_embeddings": False}, "lm_head.weight"),
        ("qwen3", {"rope_scaling": {"type": "yarn", "factor": 4.0, "attn_factor": 0.9}}, "variant of YaRN"),
        ("qwen3", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial RoPE"),
        ("qwen3", {"use_sliding_window": True}, "sliding"),
        ("qwen3", {"layer_types": ["full_attention", "sliding_attention"]}, "sliding"),
        ("qwen3moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("llama", {"sliding_window": 16}, "sliding_window = 16"),
        ("llama", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved"),
        ("llama", {"residual_multiplier": 0.5}, "residual_multiplier"),
        ("qwen3", {"rope_parameters": {"full_attention": {"rope_theta": 5e5}}}, "full_attention"),
        ("qwen3", {"rope_scaling": {"rope_type": "default"}}, "rope_parameters"),
        ("granitemoe", {"scoring_func": "sigmoid"}, "scoring_func"),
        ("granitemoe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 64, "max_window_layers": 1}, "sliding_window = 64"),
        ("qwen2", {"use_mrope": True}, "use_mrope"),
        ("qwen2", {"rope_scaling": {"type": "dynamic", "factor": 4.0}, "rope_parameters": None}, "'dynamic'"),
        ("qwen2", {"tie_word_embeddings": False}, "lm_head.weight"),
        ("qwen3moe", {"mlp_only_layers": [0]}, "dense layers"),
        ("qwen3next", {"linear_value_head_dim": 32}, "linear_value_head_dim"),
        ("qwen3next", {"num_hidden_layers": 2**31}, "impossible value"),
        ("gpt-oss", {"swiglu_limit": 10.0}, "swiglu_limit"),
        ("gpt-oss", {"quantization_config": {"quant_method": "awq"}}, "other than to MXFP4"),
        ("gpt-oss", {"rope_parameters": None}, "rope_scaling"),
        ("gpt-oss", {"layer_types": ["full_attention"]}, "1 layer_types for 2 layers"),
        ("gemma4", {"num_kv_shared_layers": 1}, "share their KV cache"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "not causal"),
        ("gemma4", {"hidden_activation": "gelu"}, "hidden_activation"),
        ("gemma4", {"per_layer_config": {"1": {"sliding_window": 8}}}, "per_layer_config"),
    ],
)
def test_what_cannot_be_represented_is_refused(family, changes, cause, copy_of, out):
    checkpoint = copy_of(family)
    edit_json(checkpoint / "config.json", **changes)
    with refused(checkpoint, cause):
        convert(checkpoint, out)
    assert not out.parent.exists()


@pytest.mark.parametrize(
    ("name", "key", "off", "on"),
    [
        ("config.json", "sliding_window", 512, 511),
        ("generation_config.json", "bad_words_ids", None, [[5, 6]]),
        ("generation_config.json", "no_repeat_ngram_size", 0, 3),
        ("generation_config.json", "typical_p", 1.0, 0.9),
        ("generation_config.json", "num_beams", 1, 4),
        ("generation_config.json", "forced_bos_token_id", None, 0),
        ("generation_config.json", "mirostat", 0, 2),
        ("generation_config.json", "min_length", 1, 20),
        ("generation_config.json", "repetition_penalty", None, -1),
        ("tokenizer_config.json", "split_special_tokens", False, True),
    ],
)
def test_a_setting_without_a_gguf_key_is_refused_unless_it_is_off(name, key, off, on, copy_of, out):
    checkpoint = copy_of("llama")
    edit_json(checkpoint / name, **{key: off})
    assert_converts_as("llama", checkpoint, out)
    edit_json(checkpoint / name, **{key: on})
    with refused(name, key):
        convert(checkpoint, out)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("generation_config.json", "suppress_tokens", []),
        ("generation_config.json", "stop_strings", []),
        ("generation_config.json", "bad_words_ids", [[313]]),  # transformers never bans EOS
        ("generation_config.json", "forced_eos_token_id", 313),
        ("tokenizer_config.json", "do_lower_case", True),
        ("tokenizer_config.json", "add_prefix_space", True),
    ],
)
def test_a_setting_that_does_nothing_in_transformers_changes_nothing(name, key, value, copy_of, out):
    edit_json((checkpoint := copy_of("llama")) / name, **{key: value})
    assert_converts_as("llama", checkpoint, out)


def test_a_leading_space_in_byte_level_bpe_is_refused(copy_of, out):
    checkpoint = copy_of("llama")
    edit_json(checkpoint / "tokenizer_config.json", add_prefix_space=True)
    edit_json(checkpoint / "tokenizer.json", pre_tokenizer={"type": "ByteLevel", "add_prefix_space": False})
    path = checkpoint / "tokenizer.json"
    path.write_text(path.read_text().replace('"ignore_merges": true', '"ignore_merges": false'))
    with refused("add_prefix_space"):
        convert(checkpoint, out)


def engine_with(checkpoint, out, **generation):
    edit_json(checkpoint / "generation_config.json", **generation)
    convert(checkpoint, out)
    return Engine(out, Config(device="cpu", threads=1))


@pytest.mark.parametrize(
    ("generation", "sampling"),
    [
        ({"top_k": -1, "min_p": -1}, {"top_k": 0, "min_p": 0, "temperature": 0.7}),
        ({"do_sample": False, "typical_p": 0.9}, {"temperature": 0}),
        ({"penalty_repeat": 1.5, "penalty_last_n": -1}, {"repeat_penalty": 1.5, "penalty_last_n": -1}),
        ({"sequence": "top_p;temperature"}, {"top_k": 0, "top_p": 0.9}),
    ],
)
def test_generation_settings_become_the_default_sampler(generation, sampling, copy_of, out):
    engine = engine_with(copy_of("llama"), out, **generation)
    assert {name: getattr(engine.sampling, name) for name in sampling} == pytest.approx(sampling)


def test_banned_tokens_and_stops_shape_the_answer(copy_of, out):
    checkpoint, request = copy_of("llama"), Request(prompt="Hi", max_new=4)

    def answer(request=request, **generation):
        completion = engine_with(checkpoint, out, **generation).generate(request)
        return [choice.token for choice in completion.choices], completion.text

    (first, *_), _ = answer(do_sample=False)
    (second, *_), _ = answer(suppress_tokens=[first])
    assert first != second and answer(bad_words_ids=[[second]])[0][0] not in (first, second)

    only_a = replace(request, allowed=Engine(out).tokenizer.encode("a"))
    assert answer(only_a, stop_strings="aa", suppress_tokens=[], bad_words_ids=[]) == (only_a.allowed * 2, "")
    assert answer(replace(only_a, ignore_eos=True))[1] == "aaaa"
    tokenizer = engine_with(checkpoint, out, eos_token_id=[313, 1, 2, 3], stop_strings=["<|im_start|>"]).tokenizer
    assert tokenizer.stop_ids >= {313, 1, 2, 3, tokenizer.markers["<|im_start|>"]}


def test_generation_settings_in_an_old_config_are_not_lost(copy_of, out):
    checkpoint = copy_of("llama")
    (checkpoint / "generation_config.json").unlink()
    edit_json(checkpoint / "config.json", temperature=1.0, top_k=50, num_beams=1, do_sample=False)
    assert not [key for key in converted(checkpoint, out).metadata if key.startswith("general.sampling")]
    edit_json(checkpoint / "config.json", temperature=0.5)
    assert converted(checkpoint, out).metadata["general.sampling.temp"] == 0.5


@pytest.mark.parametrize("side", ["lstrip", "rstrip"])
def test_markers_that_strip_whitespace_tokenize_as_in_the_checkpoint(side, copy_of, out):
    path = (checkpoint := copy_of("llama")) / "tokenizer.json"
    path.write_text(path.read_text().replace(f'"{side}": false', f'"{side}": true'))
    text = " a \n<|im_start|> \n b <|im_end|>\n<|im_end|> "
    theirs = tokenizers.Tokenizer.from_file(str(path)).encode(text, add_special_tokens=False).ids
    assert Tokenizer(converted(checkpoint, out).metadata).encode(text) == theirs


def test_the_template_for_tools_may_have_a_file_of_its_own(copy_of, out):
    path = (checkpoint := copy_of("llama")) / "additional_chat_templates/tool_use.jinja"
    path.parent.mkdir()
    path.write_text("T")
    assert converted(checkpoint, out).metadata["tokenizer.chat_template.tool_use"] == "T"


def test_an_adapter_is_not_left_out_in_silence(copy_of, out):
    ((checkpoint := copy_of("llama")) / "adapter_config.json").write_text("{}")
    with refused("adapter_config.json"):
        convert(checkpoint, out)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_small_files_convert_the_same_however_they_were_saved(encoding, copy_of, out):
    checkpoint = copy_of("llama")
    for path in [*checkpoint.glob("*.json"), checkpoint / "chat_template.jinja"]:
        path.write_text(path.read_text("utf-8"), encoding, newline="\r\n")
    assert_converts_as("llama", checkpoint, out)


@pytest.mark.parametrize(
    ("weight", "cause"),
    [
        (torch.full((96, 64), torch.nan), "nan"),
        (torch.full((96, 64), -torch.inf, dtype=torch.bfloat16), "inf"),
        (torch.full((96, 64), 1e9), "1e+09"),
        (torch.zeros((96, 64), dtype=torch.int8), "'I8'"),
    ],
)
def test_unusable_weights_are_refused(weight, cause, copy_of, out):
    checkpoint = copy_of("llama")
    edit_weights(checkpoint, lambda weights: weights | {UP: weight})
    with refused(UP, cause):
        convert(checkpoint, out)
    assert not list(out.parent.glob("*"))


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("model.safetensors", lambda data: data[:-1], "cut short"),
        ("model.safetensors", lambda data: b"", "cut short"),
        ("model.safetensors", lambda data: b"\xff" * 8 + data[8:], "not a safetensors file"),
        ("model.safetensors", lambda data: data.replace(b"[96,64]", b"[97,64]", 1), "invalid shape"),
        ("model.safetensors", lambda data: data.replace(b'"shape"', b'"shade"', 1), "corrupt"),
        ("model.safetensors", None, "has neither"),
        ("config.json", lambda data: data[:50], "corrupt"),
        ("config.json", lambda data: b"[]", "corrupt"),
        ("config.json", None, "has no"),
        ("tokenizer.json", lambda data: data[:500], "corrupt"),
        ("tokenizer.json", lambda data: data.replace(b"{1,3}", b"{1,4}"), "cannot convert"),
        ("tokenizer.json", lambda data: data.replace(b'"!": 0', b'"!": 320'), "only 320 embeddings"),
        ("tokenizer.json", lambda data: data.replace(b'"vocab"', b'"words"'), "corrupt"),
        ("tokenizer.json", lambda data: data.replace(b'"!"', rb'"\ud800"'), "corrupt"),
        ("tokenizer.json", lambda data: data.replace(b'"1.0"', b'"2.0"'), "format '2.0'"),
        ("tokenizer.json", lambda data: data.replace(b'_word": false', b'_word": true'), "sets single_word"),
        ("tokenizer.json", lambda data: data.replace(b'"dropout": null', b'"dropout": 0.1'), "dropout"),
        ("tokenizer.json", lambda data: data.replace(b"TemplateProcessing", b"BertProcessing"), "post_processor"),
        ("tokenizer.json", lambda data: data.replace(b'"ids": [', b'"ids": [5, '), "other than the bos_token"),
        ("tokenizer.json", None, "has no"),
        ("chat_template.jinja", lambda data: b"\xff", "corrupt"),
    ],
)
def test_a_damaged_file_is_named(name, damage, cause, copy_of, out):
    path = copy_of("llama") / name
    if damage:
        path.write_bytes(damage(path.read_bytes()))
    else:
        path.unlink()
    with refused(name, cause):
        convert(path.parent, out)


def test_only_a_gguf_file_is_overwritten(copy_of):
    checkpoint = copy_of("llama")
    for out in (checkpoint, checkpoint / "model.safetensors", checkpoint / "config.json"):
        with refused(out, "cannot be replaced"):
            convert(checkpoint, out)


def test_progress_rises_to_the_total(out):
    calls = []
    convert(LLAMA, out, lambda label, done, total: calls.append((done, total)))
    total = sum(tensor.data.size for tensor in ModelFile.open(out).tensors.values())
    assert calls == sorted(calls) and calls[0][0] < total and calls[-1] == (total, total)


def test_a_full_disk_keeps_the_old_file(out, monkeypatch):
    def fill(*args):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    out.parent.mkdir()
    out.write_bytes(b"old")
    with refused(out, "No space left"):
        convert(LLAMA, out, fill)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=1000))
    with refused(out.parent, "MB is free"):
        convert(LLAMA, out)
    assert [path.read_bytes() for path in out.parent.iterdir()] == [b"old"]


SIGNAL_MIDWAY = """
import os, signal, sys
from pathlib import Path
from strata.convert.checkpoint import convert

def progress(label, done, total):
    if done > total / 2 and "torch" not in sys.modules:
        os.kill(os.getpid(), int(sys.argv[3]))

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
convert(Path(sys.argv[1]), Path(sys.argv[2]), progress)
"""


@pytest.mark.parametrize(("number", "leftovers"), [(signal.SIGINT, 0), (signal.SIGTERM, 0), (signal.SIGKILL, 2)])
def test_a_stopped_conversion_leaves_nothing_for_long(number, leftovers, out):
    command = [sys.executable, "-c", SIGNAL_MIDWAY, LLAMA, out, str(int(number))]
    assert subprocess.run(command, cwd=FIXTURES.parent.parent, capture_output=True).returncode in (
        -number,
        128 + number,
    )
    assert not out.exists() and len(list(out.parent.iterdir())) == leftovers
    convert(LLAMA, out.with_name("another.gguf"))
    assert [path.name for path in out.parent.iterdir()] == ["another.gguf"]


def test_conversions_at_the_same_time_do_not_meet(out):
    """Threads stand in for processes, since a file lock belongs to one opening of the file."""
    outs = [out, out.with_name("another.gguf")] * 4
    with ThreadPoolExecutor(len(outs)) as pool:
        list(pool.map(lambda path: convert(LLAMA, path), outs))
    results = [path.read_bytes() for path in out.parent.iterdir()]
    convert(LLAMA, out)
    assert results == [out.read_bytes()] * 2
