"""Every source of a head gives what llama.cpp's converter made of the same checkpoint, in tests/fixtures."""

import json
import shutil
from dataclasses import replace
from itertools import repeat
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save, save_file

from bench.twin_head import write_head
from strata.formats import cache
from strata.formats.gguf import ModelFile
from strata.formats.heads import canonical, with_head
from strata.formats.metadata import Metadata
from strata.quant.quantize import encode
from strata.quant.types import StoredTensor, WeightType
from tests.formats.samples import FIXTURES, refused

HEADED = ["qwen35", "qwen35moe", "qwen4exp"]
INDEX = "model.safetensors.index.json"
MERGED = {
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
    "hc_attn_down_inject": ("hc_attn_down", "hc_attn_inject"),
    "hc_ffn_down_inject": ("hc_ffn_down", "hc_ffn_inject"),
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
}
every_family = pytest.mark.parametrize("family", HEADED)
pytestmark = pytest.mark.usefixtures("hub")


def opened(family="qwen4exp", name="model.gguf"):
    return ModelFile.open(FIXTURES / family / name)


def weights(family="qwen4exp"):
    return load_file(FIXTURES / family / "mtp.safetensors")


def head_of(model):
    """The tensors of block 4 by part, with those that may come apart merged."""
    parts = {name[6:-7]: tensor for name, tensor in model.tensors.items() if name.startswith("blk.4.")}
    for merged, names in MERGED.items():
        if names[0] in parts:
            pieces = [parts.pop(name) for name in names]
            data = np.concatenate([piece.data for piece in pieces], axis=-2)
            parts[merged] = replace(pieces[0], shape=(*data.shape[:-1], pieces[0].shape[-1]), data=data)
    return parts


def values(tensor):
    return gguf.dequantize(tensor.data, gguf.GGMLQuantizationType(tensor.type.ggml_id))


def assert_converted(model, family="qwen4exp"):
    """The head's values are llama.cpp's, once those are quantized to the same types by the gguf package."""
    got, want = head_of(model), head_of(opened(family, "mtp.gguf"))
    assert got.keys() == want.keys()
    for part, tensor in got.items():
        assert tensor.shape == want[part].shape, part
        expected = gguf.quantize(values(want[part]), gguf.GGMLQuantizationType(tensor.type.ggml_id))
        assert tensor.data.tobytes() == expected.tobytes(), part


def write(tensors, architecture="qwen4exp", path="head.gguf"):
    writer = gguf.GGUFWriter(path, architecture)
    for name, tensor in tensors.items():
        writer.add_tensor(name, np.ascontiguousarray(tensor.data).view(np.int8), tensor.shape, tensor.type.ggml_id)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def separate(**renames):
    tensors = dict(opened(name="mtp.gguf").tensors)
    for role, name in renames.items():
        tensors[f"{name}.weight"] = tensors.pop(f"blk.4.nextn.hc_head_{role}.weight")
    return tensors


def as_in_forks():
    tensors = separate(**{role: f"blk.4.nextn.hc_{role}" for role in ("norm", "down", "up")})
    both = tensors.pop("blk.4.nextn.eh_proj.weight")
    for name, data in zip(("embd", "hidden"), np.split(both.data, 2, axis=1), strict=True):
        tensors[f"blk.4.nextn.fc_{name}.weight"] = replace(both, shape=(64, 64), data=data)
    return tensors


def with_a_norm_for_each_stream():
    tensors, name = separate(), "blk.4.nextn.hnorm.weight"
    return tensors | {name: replace(tensors[name], shape=(4, 64), data=tensors[name].data.reshape(4, -1))}


VARIANTS = {
    "shared": lambda: {name: tensor for name, tensor in separate().items() if name.startswith("blk.")},
    "older": lambda: separate(norm="output_hc_norm", down="output_hc_down", up="output_hc_up"),
    "oldest": lambda: separate(norm="blk.4.nextn.shared_head_norm", down="output_hc_down", up="output_hc_up"),
    "forks": as_in_forks,
    "beside the trunk's mixer": lambda: dict(opened().tensors) | as_in_forks(),
    "deeper trunk": lambda: {name.replace("blk.4", "blk.48"): tensor for name, tensor in separate().items()},
    "own vocabulary": lambda: separate() | {"blk.4.nextn.embed_tokens.weight": separate()["token_embd.weight"]},
    "streams": with_a_norm_for_each_stream,
}


@every_family
@pytest.mark.parametrize("source", ["mtp.gguf", "mtp.safetensors"])
def test_a_head_joins_the_model(family, source):
    main, converted = opened(family), opened(family, "mtp.gguf")
    model = with_head(main, FIXTURES / family / source)
    assert_converted(model, family)
    assert {name: tensor for name, tensor in model.tensors.items() if not name.startswith("blk.4.")} == main.tensors
    assert all(tensor.name == name for name, tensor in model.tensors.items())
    settings = {key: value for key, value in converted.metadata.items() if key.startswith(family)}
    assert dict(model.metadata) == {**main.metadata, **settings}


def test_the_types_of_a_converted_head():
    model = with_head(opened(), FIXTURES / "qwen4exp" / "mtp.safetensors")
    types = {part: tensor.type.name for part, tensor in head_of(model).items()}
    assert {part for part in types if types[part] == "Q4_0"} == {"ffn_gate_up_exps"}  # rows of down hold only 16
    large = {"attn_qkv", "attn_output", "nextn.eh_proj", "ffn_gate_shexp", "ffn_up_shexp", "ffn_down_shexp"}
    assert {part for part in types if types[part] == "Q8_0"} == large
    assert {part for part in types if types[part] == "F32"} == {part for part in types if part.endswith("norm")}


def test_q4_0_rounds_as_ggml_does():
    rng = np.random.default_rng(0)
    blocks = np.concatenate([rng.normal(size=(500, 32)), rng.integers(-16, 17, (500, 32)), np.zeros((1, 32))])
    blocks = blocks.astype(np.float32)
    assert encode(blocks, WeightType.Q4_0) == gguf.quantize(blocks, gguf.GGMLQuantizationType.Q4_0).tobytes()


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_names_of_published_files(variant):
    assert_converted(with_head(opened(), write(VARIANTS[variant]())))


def test_a_file_with_the_checkpoint_s_names_and_norms():
    tensors = {
        name: StoredTensor(name, WeightType.BF16, weight.shape, weight.view(np.uint8))
        for name, weight in weights().items()
    }
    assert_converted(with_head(opened(), write(tensors, "qwen4exp-mtp")))


def holding(tensors):
    """The model with tensors of a head inside it, which it counts as attending densely."""
    main = opened()
    keys = {"block_count": 5, "nextn_predict_layers": 1, "attention.compress_ratios": [0, 0, 0, 4, 0]}
    metadata = Metadata({**main.metadata, **{f"qwen4exp.{key}": value for key, value in keys.items()}}, "main")
    return replace(main, metadata=metadata, tensors=tensors | dict(main.tensors))


def test_a_head_inside_the_model():
    model = canonical(holding(as_in_forks()))
    assert_converted(model)
    assert model.metadata["qwen4exp.attention.compress_ratios"] == [0, 0, 0, 4, 4]
    assert canonical(model).tensors.keys() == model.tensors.keys()
    dense = canonical(holding({name: tensor for name, tensor in separate().items() if "indexer" not in name}))
    assert dense.metadata["qwen4exp.attention.compress_ratios"] == [0, 0, 0, 4, 0]
    for headless in (opened(), opened("llama"), holding({})):
        assert canonical(headless) is headless


def test_the_trunk_s_mixer_never_stands_in_for_the_head_s():
    with refused("lacks the tensor nextn.hc_head_norm"):
        canonical(holding({name: tensor for name, tensor in separate().items() if "hc_head" not in name}))


def test_a_separate_head_replaces_the_model_s_own():
    model = with_head(holding(as_in_forks()), FIXTURES / "qwen4exp" / "mtp.safetensors")
    assert_converted(model)
    assert model.metadata["qwen4exp.block_count"] == 5


@pytest.mark.parametrize(
    ("family", "source", "cause"),
    [
        ("qwen35", "qwen35moe/mtp.gguf", "architecture 'qwen35moe', and the model 'qwen35'"),
        ("qwen35", "qwen4exp/mtp.safetensors", "belongs to a qwen4exp model"),
        ("qwen4exp", "qwen35moe/mtp.safetensors", "belongs to a qwen35moe model"),
        ("llama", "qwen35/mtp.gguf", "Leave out --mtp"),
        ("qwen35", "qwen35/model.gguf", "holds no MTP head"),
        ("qwen35", "qwen3/checkpoint", "no mtp.* tensors"),
        ("qwen35", "qwen3", "no GGUF file named as an MTP head"),
    ],
)
def test_the_head_of_another_family_is_refused(family, source, cause):
    with refused(cause):
        with_head(opened(family), FIXTURES / source)


@pytest.mark.parametrize(
    ("family", "name", "weight", "cause"),
    [
        ("qwen4exp", "fc_hidden", None, "lacks the tensor nextn.fc_hidden"),
        ("qwen4exp", "layers.0.self_attn.indexer.k_layernorm", None, "lacks the tensor indexer.k_norm"),
        ("qwen35moe", "layers.0.mlp.experts.3.up_proj", None, "lacks the tensor mtp.layers.0.mlp.experts.3.up_proj"),
        ("qwen35moe", "layers.0.mlp.experts.3.up_proj", np.ones((8, 64), "f4"), "not matrices of one shape"),
        ("qwen35", "fc", np.ones((128, 64), "f4"), "shape [128, 64], where the model calls for [64, 128]"),
        ("qwen35", "fc", np.ones((64, 128), "i1"), "as 'I8'"),
        ("qwen35", "fc", np.full((64, 128), np.nan, "f4"), "must be finite"),
        ("qwen35", "extra", np.ones(3, "f4"), "'mtp.extra', which a qwen35 head has no place for"),
    ],
)
def test_a_faulty_checkpoint_is_refused(family, name, weight, cause):
    tensors = weights(family) | {f"mtp.{name}.weight": weight}
    save_file({name: weight for name, weight in tensors.items() if weight is not None}, "head.safetensors")
    with refused(cause):
        with_head(opened(family), "head.safetensors")
    assert list(cache.cache_folder().iterdir()) == []


def test_halves_of_different_types_are_refused():
    tensors, name = as_in_forks(), "blk.4.nextn.fc_embd.weight"
    with refused("as F16", "as BF16"):
        with_head(opened(), write(tensors | {name: replace(tensors[name], type=WeightType.F16)}))


@pytest.mark.parametrize("source", ["", "head", "./a/b", "a/b/c", "a/b.gguf", "models/b/c.gguf", Path("a/b")])
def test_a_mistyped_path_never_reaches_the_hub(source, hub):
    Path("models").mkdir()
    with refused("no file or folder"):
        with_head(opened(), source)
    assert hub.calls == []


def sharded(tensors):
    """A checkpoint whose head is scattered over three of four shards, between tensors of the trunk."""
    shards = {f"model-{number}.safetensors": {f"a.{number}": np.ones(999, "i8")} for number in range(4)}
    for number, (name, weight) in enumerate(tensors.items()):
        shards[f"model-{number % 3}.safetensors"] |= {name: weight, f"trunk.{number}": np.ones_like(weight)}
    index = {"weight_map": {name: file for file, shard in shards.items() for name in shard}}
    return {file: save(shard) for file, shard in shards.items()} | {INDEX: json.dumps(index).encode()}


def test_a_folder_needs_only_the_head_s_shards_and_is_converted_once():
    folder, labels = Path("checkpoint"), []
    folder.mkdir()
    for name, data in sharded({f"model.{name}": weight.astype("f4") for name, weight in weights().items()}).items():
        (folder / name).write_bytes(data)
    (folder / "model-3.safetensors").unlink()
    for _ in range(2):
        assert_converted(with_head(opened(), folder, lambda label, done, total: labels.append(done == total)))
    assert sum(labels) == 1
    (folder / "model-2.safetensors").unlink()
    with refused("model-2.safetensors is missing"):
        with_head(opened(), folder)


def test_a_folder_with_one_gguf_head():
    folder = shutil.copytree(FIXTURES / "qwen4exp", Path("pack"), ignore=shutil.ignore_patterns("*.safetensors"))
    assert_converted(with_head(opened(), folder))
    (folder / "m-MTP-Q8_0.gguf").touch()
    with refused("m-MTP-Q8_0.gguf, mtp.gguf"):
        with_head(opened(), folder)


@pytest.mark.parametrize(
    ("choice", "file"),
    [
        (":q8_0", "MTP/mtp-m-shared-Q8_0.gguf"),
        (":Q4_0", "mtp-m-Q4_0.gguf"),
        (":mtp-m-Q8_0.gguf", "MTP/mtp-m-Q8_0.gguf"),
        ("/MTP/mtp-m-Q8_0.gguf", "MTP/mtp-m-Q8_0.gguf"),
        ("/draft.gguf", "draft.gguf"),
    ],
)
def test_a_gguf_head_is_fetched_once(choice, file, hub):
    names = ["m-Q8_0", "m-Q4_0", "m-Q6_K", "MTP/mtp-m-Q8_0", "MTP/mtp-m-shared-Q8_0", "mtp-m-Q4_0", "draft"]
    hub.files = {f"{name}.gguf": (FIXTURES / "qwen4exp" / "mtp.gguf").read_bytes() for name in names}
    for _ in range(2):
        assert_converted(with_head(opened(), f"owner/repo{choice}"))
    assert hub.calls.count("listing") == 1 and set(hub.calls) == {"listing", file}
    for source in ("owner/repo", "owner/repo:Q6_K", "owner/repo/absent.gguf"):
        with refused("one of Q4_0, Q8_0."):
            with_head(opened(), source)


def weight_bytes(hub):
    """What was sent of the shards, beyond their headers."""
    return sum(len(span) for name, span in hub.sent if name != INDEX and span.start)


@every_family
def test_only_the_head_s_bytes_are_fetched_and_only_once(family, hub):
    hub.files, reports = sharded(weights(family)), []
    assert_converted(with_head(opened(family), "owner/repo", lambda *report: reports.append(report)), family)
    assert "model-3.safetensors" not in hub.calls
    head_bytes = sum(weight.nbytes for weight in weights(family).values())
    assert weight_bytes(hub) == head_bytes
    assert "owner/repo" in reports[-1][0] and reports[-1][1] == reports[-1][2]

    hub.calls.clear()
    hub.files.clear()
    shutil.rmtree(hub.folder)
    assert_converted(with_head(opened(family), "owner/repo"), family)
    assert hub.calls == []

    with_head(opened(family), FIXTURES / family / "mtp.safetensors")
    remote, local = (path.read_bytes() for path in cache.cache_folder().iterdir())
    assert remote == local


def test_a_checkpoint_of_one_file_needs_no_index(hub):
    hub.files = {"model.safetensors": save({name: weight.astype("f4") for name, weight in weights().items()})}
    assert_converted(with_head(opened(), "owner/repo"))


def test_a_head_that_does_not_fit_is_refused_before_its_weights_are_fetched(hub):
    hub.files = sharded(weights() | {"mtp.fc_hidden.weight": np.ones((32, 32), ml_dtypes.bfloat16)})
    with refused("owner/repo", "[32, 32]"):
        with_head(opened(), "owner/repo")
    assert weight_bytes(hub) == 0


def test_a_head_s_download_goes_on_where_it_was_interrupted(hub):
    def interrupt(label, done, total):
        if "Downloading the MTP head" in label and done > total // 2:
            raise KeyboardInterrupt

    hub.files, hub.most_bytes = sharded(weights()), 5000
    with pytest.raises(KeyboardInterrupt):
        with_head(opened(), "owner/repo", interrupt)
    head_bytes, hub.most_bytes = sum(weight.nbytes for weight in weights().values()), None
    hub.sent.clear()
    assert_converted(with_head(opened(), "owner/repo"))
    assert weight_bytes(hub) < head_bytes // 2 and len(list(cache.cache_folder().iterdir())) == 1


@pytest.mark.parametrize(
    ("settings", "damage", "cause"),
    [
        ({"ranges": False}, bytes, "does not send parts"),
        ({"refusals": {"model.safetensors": repeat((404, {}))}}, bytes, "404"),
        ({"most_bytes": 0}, bytes, "try again"),
        ({}, lambda data: data[:-5000], "beyond the end"),
        ({}, lambda data: data[:-2] + b"\xff\x7f", "must be finite"),
        ({}, lambda data: b"version https://git-lfs", "corrupt"),
        ({}, lambda data: data.replace(b'"BF16"', b' "F32"'), "do not match its shape"),
    ],
)
def test_a_failed_download_leaves_no_head(settings, damage, cause, hub):
    vars(hub).update(settings)
    hub.files = {"model.safetensors": damage(save(weights()))}
    with refused("owner/repo", cause):
        with_head(opened(), "owner/repo")
    assert not any(path.is_file() and path.stat().st_size for path in cache.cache_folder().rglob("*"))


@every_family
def test_a_random_head_is_like_a_converted_one(family):
    write_head(FIXTURES / family / "model.gguf", Path("twin.gguf"))
    got = head_of(with_head(opened(family), "twin.gguf"))
    want = head_of(with_head(opened(family), FIXTURES / family / "mtp.safetensors"))
    assert got.keys() == want.keys()
    for part, tensor in got.items():
        assert (tensor.type, tensor.shape) == (want[part].type, want[part].shape)
        weight = np.square(values(tensor)).mean() * (tensor.shape[-1] if tensor.shape[1:] else 1)
        assert 0.6 < weight < 1.5, part
