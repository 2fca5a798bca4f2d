import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat
from pathlib import Path

import pytest
from huggingface_hub import constants

from strata.convert import cache as conversions_cache
from strata.formats import cache
from strata.formats.gguf import ModelFile
from strata.formats.locate import locate, locate_checkpoint
from tests.formats.samples import FIXTURES, edit_json, gguf_bytes, refused, shard_bytes

CHECKPOINT = FIXTURES / "qwen3" / "checkpoint"
GGUFS = [
    "README.md",
    "m-Q4_K.gguf",
    "m-Q4_K_M.gguf",
    "m.q8_0.gguf",
    "m-MTP-Q8_0.gguf",
    "m-UD-Q4_K_XL.gguf",
    "IQ3_S/m-00001-of-00002.gguf",
    "IQ3_S/m-00002-of-00002.gguf",
    "a-BF16.gguf",
    "b-BF16.gguf",
    "mmproj-F16.gguf",
    "mtp-m-Q4_K_M.gguf",
    "MTP/m-Q5_0.gguf",
    "imatrix.gguf",
    "imatrix-model-Q8_0.gguf",
]


pytestmark = pytest.mark.usefixtures("hub")


@pytest.fixture
def gguf_hub(hub):
    hub.files = {}
    for name in GGUFS:
        number = int(name[-15]) if "-of-" in name else 0
        hub.files[name] = shard_bytes(number, 2, 2, [name]) if number else gguf_bytes(data=name.encode())
    return hub


@pytest.fixture
def checkpoint_hub(hub):
    hub.files = {path.name: path.read_bytes() for path in CHECKPOINT.iterdir()} | {"pytorch_model.bin": b""}
    return hub


@pytest.fixture
def checkpoint(tmp_path):
    return shutil.copytree(CHECKPOINT, tmp_path / "tiny")


def conversions(*models):
    finished = []
    for model in models:
        locate(model, lambda label, done, total: finished.append(label == "Converting" and done == total))
    return sum(finished)


def test_importing_is_light():
    code = "import sys, strata.formats.locate; print(*{'numpy', 'huggingface_hub', 'tokenizers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=FIXTURES.parent.parent).split() == []


def test_a_file_or_a_folder_with_one_model():
    folder = Path("owner/repo")
    folder.mkdir(parents=True)
    with refused(folder, "no GGUF model"):
        locate("owner/repo")
    for name in ("m-00001-of-00002.gguf", "m-00002-of-00002.gguf", "mmproj-F16.gguf", "config.json"):
        (folder / name).touch()
    assert locate("owner/repo") == folder / "m-00001-of-00002.gguf"
    assert locate("owner/repo/m-00002-of-00002.gguf") == folder / "m-00002-of-00002.gguf"
    (folder / "other.gguf").touch()
    with refused("m-00001-of-00002.gguf, other.gguf"):
        locate(folder)


@pytest.mark.parametrize(
    "model", ["", "tiny", "./a/b", "/a/b", "~/absent/b", "~absent/b", "a/b/c", "a/b.gguf", "models/typo", Path("a/b")]
)
def test_a_mistyped_path_never_reaches_the_hub(model, hub):
    Path("models").mkdir()
    with refused("no file or folder", model):
        locate(model)
    assert hub.calls == []


def test_a_checkpoint_is_converted_once(checkpoint):
    assert conversions(checkpoint, "tiny", "tiny/model.safetensors") == 1
    assert list(cache.cache_folder().iterdir()) == [locate(checkpoint)]
    assert ModelFile.open(locate(checkpoint)).metadata["general.architecture"] == "qwen3"


def test_waiting_for_another_conversion_reuses_it(checkpoint):
    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(conversions, [checkpoint] * 4)) == 1


def test_an_edited_checkpoint_replaces_only_its_own_conversion(checkpoint):
    namesake = locate(shutil.copytree(CHECKPOINT, "other/tiny"))
    locate(checkpoint)
    edit_json(checkpoint / "config.json", max_position_embeddings=77)
    path = locate(checkpoint)
    assert ModelFile.open(path).metadata["qwen3.context_length"] == 77
    assert set(path.parent.iterdir()) == {path, namesake}


def test_a_damaged_or_older_conversion_is_redone(checkpoint, monkeypatch):
    path = locate(checkpoint)
    path.write_bytes(path.read_bytes()[:-100])
    assert conversions(checkpoint) == 1
    monkeypatch.setattr(cache, "FORMAT_VERSION", cache.FORMAT_VERSION + 1)
    assert conversions(checkpoint) == 1


def convert_with_fewer_keys(model, monkeypatch):
    """As an earlier version, which knew no generation settings."""
    with monkeypatch.context() as patch:
        patch.setattr(conversions_cache, "KEYS_VERSION", 1)
        patch.setattr("strata.convert.vocabulary.generation_keys", lambda *_: {})
        return locate(model)


def test_an_earlier_conversion_is_redone_only_if_it_lacks_a_key(checkpoint, monkeypatch):
    path = convert_with_fewer_keys(checkpoint, monkeypatch)
    earlier = path.read_bytes()
    assert conversions(checkpoint, checkpoint) == 1
    assert "general.sampling.temp" in ModelFile.open(locate(checkpoint)).metadata
    assert path.read_bytes() == earlier  # receipts that were made with it still replay

    path.unlink()
    assert conversions(checkpoint) == 1 and set(path.parent.iterdir()) == {path}
    monkeypatch.setattr(conversions_cache, "KEYS_VERSION", conversions_cache.KEYS_VERSION + 1)
    assert conversions(checkpoint) == 0


def test_a_template_for_tools_that_is_added_later_is_carried_over(checkpoint):
    locate(checkpoint)
    (folder := checkpoint / "additional_chat_templates").mkdir()
    (folder / "tool_use.jinja").write_text("{{ tools }}")
    assert ModelFile.open(locate(checkpoint)).metadata.string("tokenizer.chat_template.tool_use") == "{{ tools }}"


def test_an_earlier_conversion_serves_if_it_cannot_be_redone(checkpoint, monkeypatch):
    edit_json(checkpoint / "generation_config.json", num_beams=4)
    path = convert_with_fewer_keys(checkpoint, monkeypatch)
    with pytest.warns(UserWarning, match="earlier conversion.*num_beams"):
        assert locate(checkpoint) == path


@pytest.mark.parametrize("downloaded", [True, False])
def test_an_earlier_conversion_of_a_repository_needs_no_network(downloaded, checkpoint_hub, monkeypatch):
    path = convert_with_fewer_keys("owner/repo", monkeypatch)
    checkpoint_hub.calls.clear()
    if not downloaded:
        shutil.rmtree(checkpoint_hub.folder)
    found = locate("owner/repo")
    assert (found != path, path.exists(), checkpoint_hub.calls) == (downloaded, True, [])
    assert ("general.sampling.temp" in ModelFile.open(found).metadata) == downloaded


def test_the_cache_follows_the_environment(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("STRATA_CACHE", str(checkpoint / "config.json"))
    with refused("STRATA_CACHE"):
        locate(checkpoint)
    monkeypatch.delenv("STRATA_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert locate(checkpoint).is_relative_to(tmp_path / "xdg" / "strata")


@pytest.mark.parametrize(
    ("quant", "files"),
    [
        ("Q4_K", ["m-Q4_K.gguf"]),
        ("q4_k_m", ["m-Q4_K_M.gguf"]),
        ("Q8_0", ["m.q8_0.gguf"]),
        ("UD-Q4_K_XL", ["m-UD-Q4_K_XL.gguf"]),
        ("IQ3_S", ["IQ3_S/m-00001-of-00002.gguf", "IQ3_S/m-00002-of-00002.gguf"]),
        ("b-BF16.gguf", ["b-BF16.gguf"]),
    ],
)
def test_a_quantization_is_fetched_once(quant, files, gguf_hub):
    calls = []
    path = locate(f"owner/repo:{quant}", lambda *report: calls.append(report))
    assert path.as_posix().endswith(f"{gguf_hub.commit}/{files[0]}")
    assert calls == sorted(calls) and calls[-1][1:] == (sum(len(gguf_hub.files[name]) for name in files),) * 2
    assert locate(f"owner/repo:{quant}") == path
    assert gguf_hub.calls == ["listing", *files]


def test_the_choices_are_listed(gguf_hub):
    for model in ("owner/repo", "owner/repo:F16", "owner/repo:Q3_S", "owner/repo:Q5_0"):
        with refused("one of BF16, IQ3_S, Q4_K, Q4_K_M, Q8_0, UD-Q4_K_XL."):
            locate(model)
    with refused("a-BF16.gguf, b-BF16.gguf"):
        locate("owner/repo:BF16")


def test_drafters_are_not_taken_for_the_model(hub):
    drafters = ["dflash-m-Q8_0", "dflash-m-Q4_0", "eagle3-m-Q8_0", "DSpark/m-Q8_0", "m-Q4_0-eagle3", "m-Draft-Q8_0"]
    drafters += ["m-DFlash-Q4_0"]
    hub.files = {f"{name}.gguf": gguf_bytes() for name in ["Eagle-m-Q8_0", *drafters]}
    assert locate("owner/repo:Q8_0").name == "Eagle-m-Q8_0.gguf"
    with refused("no quantization Q4_0", "one of Q8_0."):
        locate("owner/repo:Q4_0")


def test_a_repository_without_all_shards_is_refused_at_once(gguf_hub):
    del gguf_hub.files["IQ3_S/m-00002-of-00002.gguf"]
    with refused("lacks IQ3_S/m-00002-of-00002.gguf"):
        locate("owner/repo:IQ3_S")
    assert gguf_hub.calls == ["listing"]


def test_a_converted_repository_needs_neither_the_hub_nor_its_download(checkpoint_hub):
    path = locate("owner/repo")
    assert checkpoint_hub.calls[-1] == "model.safetensors" and "pytorch_model.bin" not in checkpoint_hub.calls
    assert path.read_bytes() == locate(CHECKPOINT).read_bytes()
    checkpoint_hub.calls.clear()
    shutil.rmtree(checkpoint_hub.folder)
    assert (locate("owner/repo"), checkpoint_hub.calls) == (path, [])


def test_only_a_complete_download_serves_offline(checkpoint_hub, monkeypatch):
    folder = locate_checkpoint("owner/repo")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert locate_checkpoint("owner/repo") == folder
    (folder / "model.safetensors").unlink()
    with refused("did not provide it", "HF_HUB_OFFLINE"):
        locate_checkpoint("owner/repo")


def test_an_unknown_family_is_refused_before_its_weights_are_fetched(checkpoint_hub):
    checkpoint_hub.files["config.json"] = b'{"model_type": "mamba"}'
    with refused("'mamba'"):
        locate("owner/repo")
    assert "model.safetensors" not in checkpoint_hub.calls


@pytest.mark.parametrize(
    ("call", "answer", "cause"),
    [
        ("listing", (404, {"X-Error-Code": "RepoNotFound"}), "neither a local path nor"),
        ("listing", (503, {}), "did not provide it (503 Service Unavailable)"),
        ("config.json", (403, {"X-Error-Code": "GatedRepo"}), "hf auth login"),
        ("model.safetensors", (403, {}), "failed (403 Forbidden)"),
    ],
)
def test_a_hub_failure_is_one_line(call, answer, cause, checkpoint_hub):
    checkpoint_hub.refusals[call] = repeat(answer)
    with refused("owner/repo", cause):
        locate("owner/repo")
    assert list(cache.cache_folder().iterdir()) == []


def test_checkpoints_and_gguf_models_are_not_confused(checkpoint_hub):
    assert locate_checkpoint(CHECKPOINT) == CHECKPOINT
    for model in (FIXTURES / "qwen3", FIXTURES / "qwen3" / "model.gguf", "owner/repo:Q8_0"):
        with refused(model, "not a safetensors checkpoint"):
            locate_checkpoint(model)
    with refused("Leave out :Q8_0"):
        locate("owner/repo:Q8_0")
