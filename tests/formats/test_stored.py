"""`strata pull`, `strata list` and `strata rm`, on a mock Hub and caches of their own."""

import errno
import hashlib
import os
import shutil
import subprocess
from pathlib import Path

import huggingface_hub
import pytest

from strata.cli import main
from strata.formats.atomic import exclusive, scratch_of
from strata.formats.cache import cache_folder
from strata.formats.hub.cache import folder_of, lock_of
from strata.formats.locate import locate
from tests.cli.support import Result
from tests.formats.samples import FIXTURES, entry, gguf_bytes, refused, shard_bytes

REPO = "owner/repo"
CHECKPOINT = FIXTURES / "qwen3/checkpoint"
SHARDS = ["IQ3_S/m-00001-of-00002.gguf", "IQ3_S/m-00002-of-00002.gguf"]


@pytest.fixture
def strata(hub, capsys):
    hub.files = {name: shard_bytes(number, 2, 2, [name]) for number, name in enumerate(SHARDS, 1)}
    hub.files |= {f"m-{quant}.gguf": gguf_bytes(data=quant.encode() * 5000) for quant in ("Q4_0", "Q8_0")}
    return lambda *arguments: Result(main([*map(str, arguments)]), *capsys.readouterr())


@pytest.fixture
def checkpoint(hub, strata):
    hub.files = {path.name: path.read_bytes() for path in CHECKPOINT.iterdir()}


def listed(strata, key="state"):
    return {model["name"]: model[key] for model in strata("list", "--json").record}


def files():
    """Every file of both caches, and any of the user's, with what it takes on disk."""
    paths = (path for path in Path.cwd().rglob("*") if ".locks" not in path.parts)
    return {path: path.lstat().st_blocks * 512 for path in paths if path.is_file() and not path.is_symlink()}


def removes(strata, *arguments):
    """Run `rm`, check what it says that it freed, and return the files that went."""
    before, result = files(), strata("rm", *arguments)
    assert result.code == 0, result.err
    gone = before.keys() - files().keys()
    number, unit = result.out.split("freed ")[1].rstrip(".\n").split()
    weights = sum(before[path] for path in gone if path.parent.name not in ("sources-v1", "refs"))
    assert float(number) * 1024 ** "BKM".index(unit[0]) == pytest.approx(weights, rel=1e-3)
    return gone


def test_nothing_is_listed_or_made_in_empty_caches(strata):
    result = strata("list")
    assert (result.code, result.out) == (0, "") and "strata pull" in result.err
    assert strata("rm", REPO).refused("no model called 'owner/repo'")
    assert not [*Path.cwd().iterdir()]


def test_a_checkpoint_is_pulled_listed_and_removed(strata, hub, checkpoint):
    path = Path((first := strata("pull", REPO)).out.strip())
    hub.calls.clear()
    assert (second := strata("pull", "-m", REPO)).out.strip() == str(path) == str(locate(REPO))
    assert ["not updated" in result.err for result in (first, second, strata("pull", path))] == [False, True, False]
    download = sum(size for file, size in files().items() if hub.folder in file.parents)
    conversion = files()[path]
    sizes = {"size": path.stat().st_size, "download": download, "conversion": conversion}
    assert strata("list", "--json").record == [
        {"name": REPO, "state": "ready", **sizes, "on_disk": download + conversion}
    ]
    assert strata("list").out.splitlines()[1].split()[:2] == [REPO, "ready"]
    assert removes(strata, REPO) and not files() and not folder_of(REPO).exists()
    assert hub.calls == []


def test_a_narrow_terminal_leaves_a_name_whole_to_be_copied(strata, monkeypatch):
    locate(f"{REPO}:Q8_0")
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "50")
    assert f"{REPO}:Q8_0 " in strata("list").out


def test_pull_refuses_what_cannot_run_before_its_weights(strata, hub):
    assert strata("pull", f"{REPO}:Q8_0").refused("general.architecture")
    assert listed(strata) == {}


def test_pull_fetches_a_head(strata, hub):
    family = FIXTURES / "qwen4exp"
    hub.files = {"model.safetensors": (family / "mtp.safetensors").read_bytes()}
    assert strata("pull", family / "model.gguf", "--mtp", REPO).code == 0
    assert listed(strata) == {REPO: "head or encoder"}
    assert removes(strata, REPO) and not files()


def test_a_head_that_is_named_like_a_model_does_not_stand_for_it(strata, hub):
    model, head = (FIXTURES / "qwen4exp" / name for name in ("model.gguf", "mtp.gguf"))
    hub.files = {"m-Q8_0.gguf": model.read_bytes(), "m-MTP-Q8_0.gguf": head.read_bytes()}
    hub.files["m-MTP-Q4_0.gguf"] = (FIXTURES / "trained/model.gguf").read_bytes()  # a model with its head inside
    assert strata("pull", f"{REPO}:Q4_0").code == strata("pull", model, "--mtp", f"{REPO}:Q8_0").code == 0
    assert listed(strata) == {f"{REPO}:Q4_0": "ready", f"{REPO}:m-MTP-Q8_0.gguf": "head or encoder"}
    hub.calls.clear()
    assert locate(f"{REPO}:Q4_0").name == "m-MTP-Q4_0.gguf" and not hub.calls
    assert locate(f"{REPO}:Q8_0").name == "m-Q8_0.gguf"


def test_pull_fetches_an_encoder(strata, hub):
    family = FIXTURES / "vision/qwen35"
    hub.files = {"m-F32.gguf": (family / "model.gguf").read_bytes()}
    assert strata("pull", f"{REPO}:F32", "--vision").code == 1
    hub.files["mmproj-F32.gguf"] = (family / "mmproj.gguf").read_bytes()
    assert strata("pull", f"{REPO}:F32", "--vision").code == 0
    assert listed(strata) == {f"{REPO}:F32": "ready", f"{REPO}:mmproj-F32.gguf": "head or encoder"}


def test_either_half_of_a_checkpoint_can_be_kept(strata, hub, checkpoint):
    path = locate(REPO)
    assert path in removes(strata, REPO, "--keep", "download")
    assert listed(strata) == {REPO: "not converted"}
    assert strata("rm", REPO, "--keep", "conversion").refused("has no conversion")
    locate(REPO)
    removes(strata, REPO, "--keep", "conversion")
    hub.calls.clear()
    assert locate(REPO) == path and not hub.calls and listed(strata, "download") == {REPO: 0}


def test_other_programs_models_and_files_stay(strata, hub, checkpoint):
    locate(REPO)
    hub.files |= {"model.onnx": b"weights"}
    onnx = Path(huggingface_hub.hf_hub_download(REPO, "model.onnx"))
    hub.files |= {"config.json": b'{"model_type": "bert"}'}
    for name in ("config.json", "tokenizer.json", "model.safetensors"):
        huggingface_hub.hf_hub_download("owner/bert", name)
    assert listed(strata) == {REPO: "ready"}
    assert strata("rm", "owner/bert").refused("no model")
    assert "Other files of owner/repo stay" in strata("rm", REPO).err
    assert onnx.exists() and onnx.with_name("config.json").exists() and not onnx.with_name("model.safetensors").exists()
    assert listed(strata) == {} and not huggingface_hub.scan_cache_dir(hub.folder).warnings


@pytest.mark.parametrize("name", [":IQ3_S", ":iq3_s", ":m-00002-of-00002.gguf", f"/{SHARDS[0]}"])
def test_one_quantization_goes_with_all_its_shards(strata, hub, name):
    locate(f"{REPO}:IQ3_S"), locate(f"{REPO}:Q8_0")
    assert listed(strata, "size")[f"{REPO}:IQ3_S"] == sum(len(hub.files[shard]) for shard in SHARDS)
    assert {path.name for path in removes(strata, REPO + name)} == set(map(hub.checksum, SHARDS))
    assert listed(strata) == {f"{REPO}:Q8_0": "ready"}


def test_a_wrong_name_among_several_removes_nothing(strata, hub):
    hub.files["mmproj-F16.gguf"] = gguf_bytes()
    locate(f"{REPO}:Q8_0"), huggingface_hub.hf_hub_download(REPO, "mmproj-F16.gguf")
    before = files()
    for name in (REPO, f"{REPO}:Q4_0", f"{REPO}:F16", f"{REPO}:", "Owner/Repo:Q8_0"):
        assert strata("rm", f"{REPO}:Q8_0", name).refused(f"{REPO}:mmproj-F16.gguf and {REPO}:Q8_0")
    assert files() == before
    assert strata("rm", f"{REPO}:Q8_0", f"{REPO}:q8_0", f"{REPO}:mmproj-F16.gguf").out.count("Removed") == 2
    assert not folder_of(REPO).exists()


def test_a_blob_stays_while_any_commit_links_to_it(strata, hub):
    locate(f"{REPO}:Q8_0")
    hub.commit, hub.files["m-Q5_0.gguf"] = "1" * 40, hub.files["m-Q8_0.gguf"]
    renamed = locate(f"{REPO}:Q5_0")
    assert strata("list").out.split()[-2:] == strata("list").out.splitlines()[1].split()[-2:]  # the total
    assert not removes(strata, f"{REPO}:Q8_0") and renamed.read_bytes() == hub.files["m-Q8_0.gguf"]
    assert removes(strata, f"{REPO}:Q5_0") and not files()


def test_every_version_goes_and_an_older_commit_stays_older(strata, hub):
    for age, commit in enumerate(("0" * 40, "1" * 40)):
        hub.commit, hub.files = commit, {name: data + b"more" for name, data in hub.files.items()}
        newest = Path(huggingface_hub.hf_hub_download(REPO, "m-Q4_0.gguf"))
        huggingface_hub.hf_hub_download(REPO, "m-Q8_0.gguf")
        if not age:
            locate(f"{REPO}:IQ3_S")
        os.utime(newest.parent, (age, age))
    removes(strata, f"{REPO}:IQ3_S")
    assert locate(f"{REPO}:Q4_0") == newest
    assert len(removes(strata, f"{REPO}:Q8_0")) == 2 and not huggingface_hub.scan_cache_dir(hub.folder).warnings


def test_an_emptied_commit_takes_its_ref_along(strata, hub):
    locate(f"{REPO}:Q4_0")
    hub.commit = "1" * 40
    huggingface_hub.hf_hub_download(REPO, "m-Q8_0.gguf")
    removes(strata, f"{REPO}:Q8_0")
    found = huggingface_hub.scan_cache_dir(hub.folder)
    assert not found.warnings and [repo.nb_files for repo in found.repos] == [1]


def test_a_file_in_the_store_that_repositories_share_goes_with_the_last(strata, hub):
    store = pytest.importorskip("huggingface_hub.utils._shared_blobs")
    for repo in (REPO, "owner/copy"):
        blob = locate(f"{repo}:Q8_0").resolve()
        assert store.publish_blob_to_shared_store(
            blob_path=str(blob), xet_hash="ab" * 32, cache_dir=hub.folder, expected_size=blob.stat().st_size
        )
    assert not removes(strata, f"{REPO}:Q8_0") and listed(strata) == {"owner/copy:Q8_0": "ready"}
    assert "freed 20 KiB" in strata("rm", "owner/copy:Q8_0").out
    assert not store.shared_blob_path(hub.folder, "ab" * 32).exists()


def test_an_unfinished_download_is_listed_and_removed_by_its_name(strata, hub):
    hub.files = {f"m-{quant}.gguf": gguf_bytes([], [entry(quant, (50_000,))], bytes(200_000)) for quant in ("Q4", "Q8")}
    hub.tamper = lambda name, span, data: data[: max(100_000 - span.start, 0)]
    for quant in ("Q4", "Q8"):
        with refused("is kept"):
            locate(f"{REPO}:{quant}")
    assert listed(strata) == {f"{REPO}:Q4": "unfinished", f"{REPO}:Q8": "unfinished"}
    assert {path.name.partition(".")[0] for path in removes(strata, f"{REPO}:Q4")} == {hub.checksum("m-Q4.gguf")}
    assert removes(strata, f"{REPO}:Q8") and not folder_of(REPO).exists()


@pytest.mark.parametrize("spoil", [lambda path: path.rename(scratch_of(path)), lambda path: os.truncate(path, 50_000)])
def test_what_a_killed_conversion_left_goes_too(strata, checkpoint, spoil):
    spoil(locate(REPO))
    assert listed(strata) == {REPO: "unfinished"}
    assert strata("rm", REPO, "--keep", "conversion").refused("is unfinished")
    assert removes(strata, REPO) and not files()


def test_conversions_of_the_first_release_are_known(strata):
    """They have no note of their source."""
    folder = shutil.copytree(CHECKPOINT, Path("mine").absolute())
    cache_folder().mkdir(parents=True)
    digests = {source: hashlib.sha256(str(source).encode()).hexdigest()[:10] for source in (REPO, folder, "a/b")}
    paths = [cache_folder() / f"m-Q8_0.{digest}.e3b0c44298.gguf" for digest in digests.values()]
    for path in paths:
        path.write_bytes(gguf_bytes())
    assert listed(strata) == {f"m-Q8_0.{digest}": "ready" for digest in digests.values()}
    for name, path in zip((REPO, "mine/", f"m-Q8_0.{digests['a/b']}"), paths, strict=True):
        assert removes(strata, name) == {path}


def test_a_user_s_own_files_are_never_removed(strata):
    folder = shutil.copytree(CHECKPOINT, Path("mine").absolute())
    snapshot = locate(f"{REPO}:Q8_0").parent
    for path in (Path("own.gguf"), snapshot / "m-Q2_K.gguf"):
        path.write_bytes(gguf_bytes())
    (snapshot / "m-Q6_K.gguf").symlink_to(Path("own.gguf").absolute())
    cache_folder().mkdir(parents=True)
    (cache_folder() / "own.gguf").touch()
    own = files().keys() - {(snapshot / "m-Q8_0.gguf").resolve()}
    locate(folder)
    assert listed(strata) == {str(folder): "ready", f"{REPO}:Q8_0": "ready"}
    assert removes(strata, "mine") and removes(strata, f"{REPO}:Q8_0")
    for name in ("mine", "own.gguf", ".", snapshot, cache_folder()):
        assert strata("rm", name).refused("your own files are never removed")
    for name in ("", f"{REPO}:Q2_K", f"{REPO}:Q6_K", f"{REPO}:../../../../own.gguf"):
        assert strata("rm", name).refused("no model")
    assert files().keys() == own


def test_a_disk_without_links_is_freed_too(strata, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(Path, "symlink_to", refuse)
    path = locate(f"{REPO}:Q8_0")
    assert removes(strata, f"{REPO}:Q8_0") == {path}


def test_a_model_that_is_in_use_or_in_the_making_stays(strata, hub, checkpoint):
    path = locate(REPO)
    before = files()
    with path.open("rb") as file, subprocess.Popen(["cat"], stdin=subprocess.PIPE, pass_fds=[file.fileno()]) as user:
        assert strata("rm", REPO).refused(f"in use by process {user.pid}")
    with lock_of(REPO, hub.checksum("model.safetensors")):
        assert strata("rm", REPO).refused("being downloaded or converted")
    with exclusive(path.with_suffix(".lock")):
        assert strata("rm", REPO).refused("being downloaded or converted")
    assert files() == before
