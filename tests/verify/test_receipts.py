import dataclasses
import errno
import hashlib
import json
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

from strata import Request, Sampling, numerics
from strata.cache import identity
from strata.cli import terminal
from strata.formats.progress import silent
from strata.verify.receipt import RecordedSampling
from tests.cli.support import CHECKPOINT, MODEL, PATIENCE_SECONDS, ROOT, TINY, always, on_terminal, tiny_engine
from tests.cli.test_chat import PROMPT
from tests.fixtures.make_receipts import RUNS

RECEIPT = Path("receipt.json")
RUN = ("run", "Hello there", "--max-new", 6, "--ignore-eos", "--receipt", RECEIPT)
VERIFY = ("verify", RECEIPT, "--device", "cpu")


def saved():
    return json.loads(RECEIPT.read_text())


def edit(*path, to):
    """Replace one value of the receipt by `to`, or by what `to` makes of it."""
    place = whole = saved()
    for key in path[:-1]:
        place = place[key]
    place[path[-1]] = to(place[path[-1]]) if callable(to) else to
    RECEIPT.write_text(json.dumps(whole))


def sha256(data):
    return hashlib.sha256(data).hexdigest()


@pytest.fixture
def made(strata):
    """The record of a run that left a receipt."""
    return strata(*RUN, *TINY, "--seed", 5, "--json").record


@pytest.mark.parametrize("name", RUNS)
def test_a_gpus_receipt_verifies_on_a_cpu_until_a_rounding_changes(name, strata, change_rounding):
    path = ROOT / f"tests/fixtures/receipts/{name}.json"
    receipt = json.loads(path.read_text())
    assert receipt["device"].startswith("NVIDIA")
    command = "verify", path, "-m", ROOT / receipt["model"]["source"], "--device", "cpu"
    result = strata(*command)
    assert result.code == 0 and result.out.startswith(f"Made on {receipt['device']}, replayed on cpu.\nNo bit differs")
    assert result.out.endswith("all the same: 24.\n")

    change_rounding()
    result = strata(*command)
    assert result.code == 3 and "the logits first differ after token" in result.out


def test_only_a_receipt_with_yarn_has_its_keys_and_version_2(strata, made):
    assert saved()["version"] == 1 and not saved().keys() & {"rope_scale", "yarn_orig_ctx"}
    assert "was made without it" in strata(*VERIFY, "--rope-scale", 2).err

    assert strata(*RUN, *TINY, "--rope-scale", 2.5, "--yarn-orig-ctx", 64).code == 0
    assert [saved()[key] for key in ("version", "rope_scale", "yarn_orig_ctx")] == [2, 2.5, 64]
    assert strata(*VERIFY).code == 0
    assert "was made with 2.5" in strata(*VERIFY, "--rope-scale", 2).err
    edit("rope_scale", to=2.0)
    assert strata(*VERIFY).code == 3
    for damage in (0.5, None):
        edit("rope_scale", to=damage)
        assert "is damaged" in strata(*VERIFY).err


def test_a_receipt_holds_what_the_manual_says_and_changes_no_answer(strata, made):
    assert strata(*RUN[:-2], *TINY, "--seed", 5, "--json").record["logprobs"] == made["logprobs"]
    read = made["prompt_token_ids"] + made["token_ids"][:-1]
    logits = tiny_engine().generate(Request(prompt=read, max_new=0, logits=True)).logits
    rows, (exchange,) = [sha256(row.astype("<f4").tobytes()) for row in logits], saved()["exchanges"]
    assert (exchange["prompt"], exchange["answer"]) == (made["prompt_token_ids"], made["token_ids"])
    assert exchange["marks"] == "".join(row[:8] for row in rows)
    assert exchange["digest"] == sha256(("\n".join(rows) + "\n").encode())
    assert saved()["model"]["hash"] == sha256(f"{sha256(MODEL.read_bytes())}\n".encode())
    assert (
        exchange["sampling"].keys()
        == RecordedSampling.model_fields.keys()
        == {f.name for f in dataclasses.fields(Sampling)}
    )


def test_the_digest_is_of_the_run_that_was_made(strata, change_rounding):
    """Only steps of one row round otherwise, which reading the text again in one piece would not show."""
    faulty = [True]
    change_rounding(lambda rows: rows == 1 and faulty)
    assert strata(*RUN, *TINY, "--seed", 5, "--spec", 0).code == 0
    faulty.clear()
    assert (result := strata(*VERIFY)).code == 3 and result.out.endswith(", in the answer).\n")


@pytest.mark.parametrize(
    "flags",
    [
        ("--kv", "int16", "--repeat-penalty", 1.5, "--logit-bias", "7=-100", "--top-k", 0, "--seed", 2**64 - 1),
        ("--max-new", 0),
        ("--max-context", 24, "--max-new", 99),
        ("--stop", "zz", *always("z")),
    ],
    ids=["settings", "no answer", "a full context", "a stop string"],
)
def test_round_trip(strata, flags):
    assert strata(*RUN, *TINY, *flags).code == 0
    assert strata(*VERIFY, "--prefill", 3).code == 0


def test_a_replay_widens_a_kv_pool_and_blames_none_that_was_not_given(strata, made):
    assert strata(*VERIFY, "--kv-pool", 2).code == 0
    assert strata(*VERIFY, "--ram", "1MiB").refused("Lower --max-context")


def test_tokens_of_rejection_sampling_are_taken_as_given(strata):
    flags = "-m", ROOT / "tests/fixtures/trained/model.gguf", "--device", "cpu", "--spec-accept", "reject"
    assert strata(*RUN, *flags, "--seed", 1, "--temperature", 2, "--json").record["timings"]["draft_n"]
    assert (result := strata(*VERIFY)).code == 0 and "taken as given" in result.out


@pytest.mark.parametrize(
    ("path", "to", "words"),
    [
        (("prompt", 4), 9, "first differ after token 4 (id 9 '*', in the prompt)"),
        (("marks",), lambda marks: marks[:16] + "0" * 8 + marks[24:], "first differ after token 2 "),
        (("answer", 5), 2**62, f"(id {2**62}, in the answer), but here the sampler chose"),
        (("sampling", "seed"), 6, "but here the sampler chose"),
        (("digest",), "0" * 64, "the digest does not"),
    ],
)
def test_an_edit_is_found(strata, made, path, to, words):
    edit("exchanges", 0, *path, to=to)
    assert (result := strata(*VERIFY)).code == 3 and words in result.out, result


@pytest.mark.parametrize(
    ("path", "to", "words"),
    [
        (("format",), "other", "is not a receipt"),
        (("version",), 4, "Upgrade Strata"),
        (("numerics",), numerics.VERSION + 1, f"numerics version {numerics.VERSION + 1}"),
        (("kv",), "\x1b[2J", "damaged (kv"),
        (("model", "hash"), "0" * 64, "not found here"),
        (("exchanges",), [], "damaged (exchanges"),
        (("exchanges", 0, "shared"), 2**40, "shares"),
        (("exchanges", 0, "prompt"), [], "the prompt is empty"),
        (("exchanges", 0, "prompt", 0), 1.5, "damaged (exchanges.0.prompt.0"),
        (("exchanges", 0, "prompt", 0), 10**6, "outside the vocabulary"),
        (("exchanges", 0, "marks"), "", "digits of marks"),
        (("exchanges", 0, "sampling", "top_p"), float("nan"), "top_p"),
        (("exchanges", 0, "sampling", "seed"), 2**64, "seed is"),
    ],
)
def test_a_damaged_receipt_is_one_line(strata, made, path, to, words):
    edit(*path, to=to)
    assert strata(*VERIFY).refused(words)


@pytest.mark.parametrize("bom", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_receipt_replays_however_it_was_saved(strata, made, encoding, bom):
    RECEIPT.write_bytes((bom + RECEIPT.read_text().replace("\n", "\r\n")).encode(encoding))
    result = strata(*VERIFY)
    assert result.code == 0 and "No bit differs" in result.out


def test_what_is_no_receipt(strata, made):
    whole = RECEIPT.read_bytes()
    for data in (b"", whole[:-9], b"[" * 100_000, b'{"version": ' + b"9" * 9999 + b"}", MODEL.read_bytes()):
        RECEIPT.write_bytes(data)
        assert strata(*VERIFY).refused("is not a receipt")
    assert strata("verify", "absent.json").refused("absent.json cannot be read")


def test_later_keys_are_ignored_and_text_stays_text(strata, made):
    edit("note", to="from a later release")
    edit("device", to="\x1b[2J\nNo bit differs")
    assert strata(*VERIFY).out.startswith("Made on \\x1b[2J No bit differs, replayed on cpu.\n")
    assert strata(*VERIFY, "--kv", "int16").refused("made with int8", code=2)


def test_a_model_is_found_on_disk_or_named_by_the_user(strata, tmp_path, monkeypatch):
    shutil.copy(MODEL, "mine.gguf")
    strata(*RUN, "-m", "mine.gguf", "--device", "cpu")
    monkeypatch.chdir(tmp_path.parent)
    elsewhere = "verify", tmp_path / RECEIPT, "--device", "cpu"
    shutil.rmtree(tmp_path / "cache")
    assert strata(*elsewhere).code == 0  # beside the receipt

    (tmp_path / "mine.gguf").write_bytes(MODEL.read_bytes()[:-1] + b"\x01")
    for _ in range(2):  # the changed file is hashed once
        result = strata(*elsewhere)
        assert result.code == 1 and "Name it with -m" in result.err
    assert result.refused("'mine.gguf'", "Name it with -m")
    assert strata(*elsewhere, "-m", tmp_path / "mine.gguf").refused("is not the model")
    assert strata(*elsewhere, "-m", MODEL).code == 0
    assert strata(*elsewhere).code == 0  # by its hash


def test_nothing_that_a_receipt_names_is_fetched_or_converted(strata, made, monkeypatch):
    for fetch in ("fetch_gguf", "fetch_checkpoint"):
        monkeypatch.setattr(f"strata.formats.hub.fetch.{fetch}", lambda *_: pytest.fail("fetched"))
    shutil.rmtree("cache")
    os.mkfifo("pipe")
    for source in ("owner/repo", "owner/repo:Q8_0", str(CHECKPOINT), "pipe", "a\0b", "x" * 4000, ""):
        edit("model", "source", to=source)
        assert strata(*VERIFY).refused("Name it with -m")
    assert not Path("cache").exists()


def test_a_hash_is_taken_in_pieces_and_again_only_after_a_change(monkeypatch):
    monkeypatch.setattr(identity, "PIECE_BYTES", 1000)
    shards, data, reports = [Path("a"), Path("b")], np.random.default_rng(0).bytes(4500), []
    shards[0].write_bytes(data[:2500])
    shards[1].write_bytes(data[2500:])
    pieces = data[:1000], data[1000:2000], data[2000:2500], data[2500:3500], data[3500:]
    expected = sha256("".join(f"{sha256(piece)}\n" for piece in pieces).encode())
    assert identity.model_hash(shards, lambda *report: reports.append(report)) == expected
    assert reports[-1][1:] == (4500, 4500)
    assert identity.model_hash(shards, lambda *_: pytest.fail("hashed again")) == expected

    (record,) = Path("cache").rglob("*.json")
    for damaged in (record.read_text().replace(expected, "0" * 64), "", "[]"):
        record.write_text(damaged)
        assert identity.model_hash(shards, silent) == expected

    Path("c").write_bytes(data[:2000])
    shutil.copystat(shards[1], "c")
    Path("c").replace(shards[1])
    assert identity.model_hash(shards, silent) != expected


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_an_interrupted_answer_has_a_receipt_as_far_as_it_came(strata, monkeypatch, number, code):
    def write(text):
        shown.append(text)
        if len(shown) == 3:
            signal.raise_signal(number)

    shown, usual = [], signal.signal(signal.SIGINT, signal.default_int_handler)
    with monkeypatch.context() as patch:
        patch.setattr(terminal, "write", write)
        try:
            assert strata(*RUN, *TINY).code == code
        except SystemExit as leaving:
            assert leaving.code == code
        finally:
            signal.signal(signal.SIGINT, usual)
    assert len(saved()["exchanges"][0]["answer"]) == 3 and strata(*VERIFY).code == 0


def test_a_chat_saves_each_exchange_once(strata):
    with on_terminal("run", *TINY, *always("z"), "--max-new", 3, "--receipt", RECEIPT) as screen:
        for line in ("one", "two", "/undo", "two", "q" * 600, "/clear", "three"):
            screen.until(PROMPT)
            screen.type(line + "\r")
        screen.until(PROMPT)
        assert len(saved()["exchanges"]) == 4
        screen.type("\x04")
        assert screen.process.wait(PATIENCE_SECONDS) == 0
    first, second, again, _ = saved()["exchanges"]
    assert second["shared"] == len(first["prompt"]) + 2 and not again["prompt"]
    assert strata(*VERIFY).code == 0
    edit("exchanges", 1, "prompt", 3, to=9)
    assert f"in exchange 2 of 4: the logits first differ after token {second['shared'] + 3} " in strata(*VERIFY).out


def test_a_receipt_keeps_its_permissions_and_a_link_to_it(strata):
    Path("private").touch(0o600)
    RECEIPT.symlink_to("private")
    assert strata(*RUN, *TINY).code == 0
    assert RECEIPT.is_symlink() and saved()["exchanges"] and RECEIPT.stat().st_mode & 0o777 == 0o600


def test_no_other_file_is_overwritten_and_a_full_disk_loses_nothing(strata, made, monkeypatch):
    Path("notes.json").write_text("{}")
    for path, words in (("notes.json", "not a receipt"), (".", "not a receipt"), ("notes.json/r", "cannot be written")):
        assert strata("run", "Hello", "-m", "absent.gguf", "--receipt", path).refused(words)

    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = RECEIPT.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    result = strata(*RUN, *TINY, *always("z"))
    assert (result.code, result.out) == (1, "zzzzzz\n") and "cannot be written: No space" in result.err
    assert RECEIPT.read_bytes() == before and {*map(str, Path().iterdir())} == {"cache", "notes.json", str(RECEIPT)}
