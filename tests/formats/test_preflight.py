"""Whatever would refuse a model after its download refuses it before, in the same words."""

import json
import re
import shutil
import struct
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from safetensors.numpy import load_file, save

from strata import Config, Engine
from strata.cli import main
from strata.engine.preflight import preflight
from strata.errors import StrataError
from strata.formats import header
from strata.formats.gguf import ModelFile
from strata.formats.locate import locate, locate_checkpoint
from strata.formats.progress import silent
from tests import flagship
from tests.formats.samples import FIXTURES, refused, text

CPU = {"device": "cpu", "ram": "4GiB", "threads": 1}
GGUF, WEIGHTS = "m-Q8_0.gguf", "model.safetensors"
HEADER_BYTES = 1 << 16


def gguf(family="qwen3moe", name="model.gguf"):
    return (FIXTURES / family / name).read_bytes()


def checkpoint(family="qwen3"):
    return {path.name: path.read_bytes() for path in (FIXTURES / family / "checkpoint").iterdir()}


def swap(old, new):
    def edit(data):
        assert old in data and len(old) == len(new)
        return data.replace(old, new)

    return edit


def as_nvfp4(data):
    at = data.index(name := text("token_embd.weight")) + len(name) + 4 + 2 * 8
    return data[:at] + struct.pack("<I", 40) + data[at + 4 :]


def assert_refused_early(hub, model, cause, **settings):
    with pytest.raises(StrataError, match=cause):
        Engine(model, Config(**CPU | settings))
    assert all(span.stop <= HEADER_BYTES for name, span in hub.sent if name.endswith((".gguf", ".safetensors")))
    assert not [*hub.folder.rglob("*.incomplete")]


@pytest.mark.parametrize(
    ("edit", "settings", "cause"),
    [
        (as_nvfp4, {}, "as NVFP4 .* made of F32, .*MXFP4"),
        (swap(b"qwen3moe", b"deepseek"), {}, "architecture 'deepseek'"),
        (swap(b".block_count\4\0\0\0\2", b".block_count\4\0\0\0\0"), {}, "sets qwen3moe.block_count to 0"),
        (swap(b"blk.1.attn_k_norm", b"blk.1.attn_x_norm"), {}, "lacks the tensor blk.1.attn_k_norm"),
        (swap(text("gpt2"), text("rwkv")), {}, "rwkv"),
        (lambda data: data[:-100], {}, "cut short"),
        (bytes, {"device": "auto", "devices": "cuda:999"}, "GPU|cuda:999"),
        (bytes, {"ram": "1MiB"}, "of RAM cannot hold"),
        (bytes, {"max_context": 1 << 24}, "was trained for"),
        (bytes, {"mtp": "absent.gguf"}, "take an MTP head"),
    ],
)
def test_a_gguf_model_is_refused_from_its_header(edit, settings, cause, hub, monkeypatch):
    if "devices" in settings:
        monkeypatch.setattr("strata.gpu.device.INTERPRETED", False)
    hub.files = {GGUF: edit(gguf())}
    assert_refused_early(hub, "owner/repo:Q8_0", cause, **settings)


def with_tensor(dtype):
    return lambda files: {
        WEIGHTS: save(load_file(FIXTURES / "qwen3/checkpoint" / WEIGHTS) | {"extra": np.ones(9, dtype)})
    }


def edited(name, **changes):
    return lambda files: {name: json.dumps(json.loads(files[name]) | changes).encode()}


@pytest.mark.parametrize(
    ("edit", "settings", "cause"),
    [
        (edited("config.json", model_type="mamba"), {}, "'mamba'"),
        (edited("config.json", intermediate_size=8), {}, "shape"),
        (edited("tokenizer.json", model={"type": "Unigram"}), {}, "tokenizer.json"),
        (with_tensor("f4"), {}, "such as extra"),
        (with_tensor("i1"), {}, "as 'I8'"),
        (lambda files: {WEIGHTS: files[WEIGHTS][:-100]}, {}, "beyond the end"),
        (dict, {"ram": "1MiB"}, "of RAM cannot hold"),
    ],
)
def test_a_checkpoint_is_refused_from_its_settings_and_headers(edit, settings, cause, hub):
    hub.files = checkpoint() | edit(checkpoint())
    assert_refused_early(hub, "owner/repo", cause, **settings)


def test_gemmas_with_per_layer_embeddings_are_refused_early(hub):
    per_layer = b"gemma4.embedding_length_per_layer_input\4\0\0\0"
    hub.files = checkpoint("gemma4") | {GGUF: swap(per_layer + b"\0", per_layer + b"\x10")(gguf("gemma4"))}
    hub.files["config.json"] = swap(b'per_layer_input": 0', b'per_layer_input": 8')(hub.files["config.json"])
    for model in ("owner/repo", "owner/repo:Q8_0"):
        assert_refused_early(hub, model, "per-layer embeddings, as in Gemma 4 E2B and E4B")


def test_a_sharded_checkpoint_is_converted_to_the_same_bytes(hub):
    tensors = load_file(FIXTURES / "qwen3/checkpoint" / WEIGHTS)
    homes = {name: f"model-{number % 2}.safetensors" for number, name in enumerate(tensors)}
    shards = {file: save({name: tensors[name] for name in tensors if homes[name] == file}) for file in homes.values()}
    hub.files = checkpoint() | shards | {"model.safetensors.index.json": json.dumps({"weight_map": homes}).encode()}
    del hub.files[WEIGHTS], hub.files["model-1.safetensors"]
    assert_refused_early(hub, "owner/repo", "lacks model-1.safetensors")
    hub.files |= shards
    assert locate("owner/repo").read_bytes() == locate(FIXTURES / "qwen3/checkpoint").read_bytes()


def test_too_little_disk_is_found_from_the_listing(hub, monkeypatch):
    hub.files = {GGUF: gguf()}
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=len(gguf()) // 2))
    assert_refused_early(hub, "owner/repo:Q8_0", "not enough disk space.*HF_HUB_CACHE")


def test_a_checkpoint_needs_room_for_its_conversion_too(hub, monkeypatch):
    hub.files = checkpoint()
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=len(hub.files[WEIGHTS])))
    assert_refused_early(hub, "owner/repo", "for the download in .* for its conversion in")
    with refused("for its conversion in out"):
        locate_checkpoint("owner/repo", out=Path("out/model.gguf"))


@pytest.mark.parametrize(
    ("head", "settings", "cause"),
    [
        ("owner/repo:Q4_0", {}, "The MTP head of owner/repo:Q4_0 has the architecture 'qwen35'"),
        ("absent.gguf", {}, "no file or folder"),
        ("owner/repo:BF16", {"ram": "1MiB"}, "of RAM cannot hold"),
    ],
)
def test_neither_a_model_nor_its_head_is_fetched_unless_both_pass(head, settings, cause, hub):
    heads = {"mtp-m-Q4_0.gguf": gguf("qwen35", "mtp.gguf"), "mtp-m-BF16.gguf": gguf("qwen4exp", "mtp.gguf")}
    hub.files = {GGUF: gguf("qwen4exp")} | heads
    assert_refused_early(hub, "owner/repo:Q8_0", cause, mtp=head, **settings)


@pytest.mark.parametrize("head", ["owner/repo:BF16", "owner/repo"])
def test_a_model_and_its_head_start_from_the_hub(head, hub):
    names = {GGUF: "model.gguf", "mtp-m-BF16.gguf": "mtp.gguf", "mtp.safetensors": "mtp.safetensors"}
    hub.files = {name: gguf("qwen4exp", source) for name, source in names.items()}
    local = Config(mtp=FIXTURES / "qwen4exp" / ("mtp.gguf" if ":" in head else "mtp.safetensors"), **CPU)
    assert (
        Engine("owner/repo:Q8_0", Config(mtp=head, **CPU)).plan == Engine(FIXTURES / "qwen4exp/model.gguf", local).plan
    )
    assert hub.sent_bytes(GGUF) == len(hub.files[GGUF])


@pytest.mark.parametrize(
    "folder", sorted({path.parent for path in FIXTURES.rglob("model.*")}), ids=lambda path: path.name
)
def test_an_outline_gets_the_plan_of_its_model(folder, hub, monkeypatch):
    monkeypatch.setattr(header, "_FIRST_READ_BYTES", 100)
    converted = (folder / WEIGHTS).exists()
    hub.files = (
        checkpoint(folder.parent.relative_to(FIXTURES)) if converted else {GGUF: (folder / "model.gguf").read_bytes()}
    )
    outlines = []
    file = ModelFile.open(locate("owner/repo" if converted else "owner/repo:Q8_0", check=outlines.append))
    assert preflight(*outlines, Config(**CPU), silent).plan == preflight(file, Config(**CPU), silent).plan
    assert all(hub.sent_bytes(name) == len(data) for name, data in hub.files.items())


def test_the_flagship_is_checked_from_a_few_megabytes(hub, tmp_path, monkeypatch):
    metadata = {f"qwen4exp.{name}": value for name, value in flagship.SETTINGS.items()} | flagship.vocabulary()
    tensors = flagship.typed(flagship.shapes(), {"conv1d": "F32", "exps": "IQ4_NL", "": "Q8_0"})
    paths = flagship.write_pack(tmp_path, metadata | {"general.architecture": "qwen4exp"}, [tensors[:-1], tensors[-1:]])
    hub.files = {path.name.replace("pack", "m-Q8_0"): np.memmap(path, mode="r").data for path in paths}
    hub.checksums = {name: str(number) * 64 for number, name in enumerate(hub.files)}
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=1 << 40))
    with pytest.raises(StrataError, match=r"--ple-io ram needs 50\.\d+ GiB"):
        Engine("owner/repo:Q8_0", Config(ple_io="ram", **CPU))
    assert hub.sent_bytes() == (4 << 20) + HEADER_BYTES


@pytest.mark.parametrize("command", ["serve --port 0", "score --tokens-file ids.txt", "bench", "verify"])
def test_each_command_checks_before_it_downloads(command, hub, capsys):
    hub.files = {GGUF: gguf()}
    Path("ids.txt").write_text("1 2 3")
    assert main([*command.split(), "-m", "owner/repo:Q8_0", "--device", "cpu", "--ram", "1MiB"]) == 1
    assert "of RAM cannot hold" in capsys.readouterr().err and hub.sent_bytes() == HEADER_BYTES


@pytest.mark.parametrize(
    ("edit", "cause"),
    [(swap(b"chat_template", b"chat_templatx"), "has no chat template"), (swap(b"{%", b"{{"), "The chat template in")],
)
def test_the_chat_template_is_tried_before_the_download(edit, cause, hub, capsys, monkeypatch):
    hub.files = {GGUF: edit(gguf()[:HEADER_BYTES]) + gguf()[HEADER_BYTES:]}
    monkeypatch.setattr("sys.stdin", None)
    model = ["-m", "owner/repo:Q8_0", "--device", "cpu"]
    assert main(["run", "Hi", *model]) == 1
    assert cause in capsys.readouterr().err and hub.sent_bytes() == HEADER_BYTES

    with mock.patch("strata.formats.hub.cache.download", side_effect=KeyboardInterrupt):
        assert main(["serve", "--port", "0", *model]) == 130
    assert re.search(f"warning: Chats will fail.*{cause}", capsys.readouterr().err)
    assert main(["run", "Hi", "--raw", "--max-new", "1", *model]) == 0


def test_a_template_is_tried_with_the_servers_variables_before_the_download(hub, capsys, tmp_path):
    hub.files = {GGUF: gguf()}
    (template := tmp_path / "template").write_text("{{ persona.name }}: {{ messages[0].content }}")
    serve = ["serve", "--port", "0", "-m", "owner/repo:Q8_0", "--device", "cpu", "--chat-template-file", str(template)]
    with mock.patch("strata.formats.hub.cache.download", side_effect=KeyboardInterrupt):
        assert main([*serve, "--chat-template-kwargs", '{"persona": {"name": "Ada"}}']) == 130
        assert main([*serve, "--chat-template-kwargs", '{"persona": {}, "messages": []}']) == 1
    assert "--chat-template-kwargs sets messages" in capsys.readouterr().err


def test_info_shows_a_model_that_it_refuses_without_fetching_it(hub, capsys):
    hub.files = {GGUF: swap(b"qwen3moe", b"deepseek")(gguf())}
    assert main(["info", "owner/repo:Q8_0"]) == 1
    out, err = capsys.readouterr()
    assert "deepseek" in out and "architecture 'deepseek'" in err and hub.sent_bytes() == HEADER_BYTES
