"""Whatever happens to a download, it ends with the right file or a clear error, and fetches nothing twice."""

import errno
import hashlib
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import constants

from strata.formats.hub import client, partial
from strata.formats.locate import locate, locate_checkpoint
from tests.formats.samples import FIXTURES, entry, gguf_bytes, refused, shard_bytes

NAME, MODEL, PART = "m-Q8_0.gguf", "owner/repo:Q8_0", 100_000
DATA = gguf_bytes([], [entry("weights", (250_000,))], random.Random(0).randbytes(1_000_000))
HALF = 550_000
PROGRAM = f"""
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)  # a test run in the background ignores it
from strata.formats import locate
from strata.formats.hub import partial
partial._PART_BYTES = {PART}
locate.locate("{MODEL}", lambda label, done, total: print(label.split()[0], done, flush=True))
"""


@pytest.fixture(autouse=True)
def _one_model(hub, monkeypatch):
    hub.files = {NAME: DATA}
    monkeypatch.setattr(partial, "_PART_BYTES", PART)


def unfinished(hub):
    return sorted(hub.folder.rglob("*.incomplete"))


def stored(hub):
    return partial.stored_bytes(hub.folder / "models--owner--repo/blobs" / hub.checksum(NAME))


def assert_finishes(hub, sent):
    """The next attempt gets the right file, by which time the Hub has sent so many bytes."""
    hub.tamper = lambda name, span, data: data
    assert locate(MODEL).read_bytes() == DATA
    assert (hub.sent_bytes(), unfinished(hub)) == (sent, [])


def lose_the_link(hub):
    """Leave a download of which just the first HALF bytes have arrived."""

    hub.tamper = lambda name, span, data: data[: max(HALF - span.start, 0)]
    with pytest.MonkeyPatch.context() as patch, refused(NAME, "try again", "is kept"):
        patch.setattr(client, "_CONNECTIONS", 1)
        locate(MODEL)
    assert stored(hub) == hub.sent_bytes() == HALF


def start():
    return subprocess.Popen([sys.executable, "-c", PROGRAM], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def stall_at_half(hub):
    """The connections beyond HALF go silent until the event is set, and then break."""
    release = threading.Event()

    def tamper(name, span, data):
        if span.start >= HALF and not release.is_set():
            release.wait()
            return b""
        return data if release.is_set() else data[: HALF - span.start]

    hub.tamper = tamper
    return release


def test_the_file_is_where_the_hub_s_own_client_finds_it(hub):
    assert_finishes(hub, len(DATA))
    assert huggingface_hub.try_to_load_from_cache("owner/repo", NAME, revision=hub.commit) == str(locate(MODEL))
    (repo,) = huggingface_hub.scan_cache_dir(hub.folder).repos
    assert (repo.size_on_disk, locate(MODEL).resolve().name) == (len(DATA), hashlib.sha256(DATA).hexdigest())


def test_what_the_hub_s_own_client_fetched_serves_offline(hub, monkeypatch):
    path = huggingface_hub.hf_hub_download("owner/repo", NAME, cache_dir=hub.folder)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert locate(MODEL) == Path(path)


def test_a_cached_checkpoint_needs_no_write_to_the_cache(hub):
    hub.files = {path.name: path.read_bytes() for path in (FIXTURES / "qwen3/checkpoint").iterdir()}
    folder = locate_checkpoint("owner/repo")
    shutil.rmtree(hub.folder / ".locks")
    (hub.folder / ".locks").touch()
    assert locate_checkpoint("owner/repo") == folder


def test_a_file_that_an_earlier_commit_had_is_not_fetched_again(hub):
    locate(MODEL).unlink()
    hub.commit = "1" * 40
    assert_finishes(hub, len(DATA))


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT], ids=["kill -9", "Ctrl-C"])
def test_a_killed_download_goes_on_at_the_byte_where_it_stopped(number, hub):
    release = stall_at_half(hub)
    with start() as process:
        try:
            assert f"Downloading {HALF}\n" in process.stdout
            process.send_signal(number)
            assert process.wait(5) == -number  # well before the silent connections time out
        finally:
            process.kill()
            release.set()
    assert_finishes(hub, len(DATA))


def test_a_lost_link_is_a_clear_error_and_loses_nothing(hub):
    lose_the_link(hub)
    assert_finishes(hub, len(DATA))


def test_connections_that_keep_breaking_are_opened_again(hub):
    hub.most_bytes = 30_001
    assert_finishes(hub, len(DATA))


@pytest.mark.parametrize("headers", [{"Retry-After": 70}, {"RateLimit": '"resolvers";r=0;t=70'}])
def test_a_throttled_download_waits_as_long_as_it_is_asked_to(headers, hub, monkeypatch):
    pauses, made = [], client._Retries.__init__

    def noting(self):
        made(self)
        self.cancelled.wait = pauses.append

    monkeypatch.setattr(client._Retries, "__init__", noting)
    hub.refusals = {"listing": iter([(429, headers)]), NAME: iter([None, (429, headers), None, (503, headers)])}
    with pytest.warns(UserWarning, match="waits 70 seconds"):
        assert_finishes(hub, len(DATA))
    assert pauses == [70, 70, 70]


@pytest.mark.parametrize("headers", [{}, {"Retry-After": 86_400}])
def test_a_throttle_without_end_is_a_clear_error(headers, hub):
    hub.refusals[NAME] = repeat((429, headers))
    with refused("429 Too Many Requests", "Try again later"):
        locate(MODEL)


@pytest.mark.parametrize("mirror", [False, True])
def test_a_wrong_byte_is_found_and_the_other_shards_are_kept(mirror, hub):
    first, second = (f"m-Q8_0-0000{number}-of-00002.gguf" for number in (1, 2))
    hub.mirror, hub.files = mirror, {first: shard_bytes(1, 2, 2, ["a"]), second: shard_bytes(2, 2, 2, ["b"])}
    hub.tamper = lambda name, span, data: data[:-1] + b"?" if name == second else data
    with refused(second, "arrived damaged", "sha256", hub.checksum(second)):
        locate(MODEL)
    hub.tamper = lambda name, span, data: data
    assert locate(MODEL).with_name(second).read_bytes() == hub.files[second]
    assert (hub.sent_bytes(first), unfinished(hub)) == (len(hub.files[first]), [])


def test_a_wrong_byte_in_a_header_does_not_refuse_the_model_for_ever(hub):
    hub.tamper = lambda name, span, data: b"?" + data[1:]
    with refused("not a GGUF file"):
        locate(MODEL)
    hub.sent.clear()
    assert_finishes(hub, len(DATA))


def test_a_wrong_byte_in_a_small_file_is_found(hub):
    hub.files = {path.name: path.read_bytes() for path in (FIXTURES / "qwen3/checkpoint").iterdir()}
    hub.tamper = lambda name, span, data: data.replace(b"1", b"2", 1) if name == "config.json" else data
    with refused("config.json arrived damaged"):
        locate_checkpoint("owner/repo")


def test_only_the_part_that_a_power_cut_spoiled_is_fetched_again(hub):
    lose_the_link(hub)
    with unfinished(hub)[0].open("r+b") as file:
        file.seek(2 * PART + 5)
        file.write(bytes(4096))
        file.truncate(5 * PART + 1)
    assert_finishes(hub, len(DATA) + PART + HALF % PART)


def test_a_full_disk_loses_nothing(hub, monkeypatch):
    def write(descriptor, data, offset, write=os.pwrite):
        if offset >= HALF:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(descriptor, data[: HALF - offset], offset)

    with monkeypatch.context() as patch, refused("No space left", "HF_HUB_CACHE"):
        patch.setattr(client, "_CONNECTIONS", 1)
        patch.setattr(os, "pwrite", write)
        locate(MODEL)
    assert stored(hub) == HALF and locate(MODEL).read_bytes() == DATA


def test_room_is_needed_only_for_what_is_missing_and_a_refusal_keeps_the_rest(hub, monkeypatch):
    lose_the_link(hub)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=len(DATA) - HALF - 1))
    with refused("not enough disk space"):
        locate(MODEL)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=len(DATA) - HALF))
    assert_finishes(hub, len(DATA))


def test_a_download_whose_data_was_deleted_needs_all_its_room_again(hub, monkeypatch):
    lose_the_link(hub)
    unfinished(hub)[0].unlink()
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=len(DATA) - HALF))
    with refused("not enough disk space"):
        locate(MODEL)


def test_a_replaced_file_is_not_mixed_with_the_old_one_and_strands_nothing(hub):
    hub.files[NAME] = DATA[:-1] + b"?"
    lose_the_link(hub)
    hub.commit, hub.files[NAME] = "1" * 40, DATA
    unfinished(hub)[0].with_name(f"{hub.checksum(NAME)}.0123abcd.incomplete").touch()  # of the Hub's own client
    assert_finishes(hub, HALF + len(DATA))


def test_two_processes_share_one_download(hub):
    release = stall_at_half(hub)
    with start() as first:
        try:
            assert f"Downloading {HALF}\n" in first.stdout
            with start() as second:
                waited = "Waiting 0\n" in second.stdout
                release.set()
                assert (waited, first.wait(60), second.wait(60)) == (True, 0, 0)
        finally:
            release.set()
    assert_finishes(hub, len(DATA))


def test_threads_share_one_download(hub):
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(locate, [MODEL] * 4))) == 1
    assert_finishes(hub, len(DATA))


@pytest.mark.parametrize("mirror", [False, True])
def test_the_token_does_not_follow_a_redirect(mirror, hub):
    hub.mirror = mirror
    locate(MODEL)
    assert hub.tokens == {"hub": {"Bearer hf_test"}, "cdn": {None}}


def test_a_server_without_ranges_sends_the_file_in_one_piece(hub):
    hub.ranges = False
    assert locate(MODEL).read_bytes() == DATA


def test_a_disk_without_links_gets_the_file_itself(hub, monkeypatch):
    def refuse(*arguments, **options):
        raise OSError(errno.EPERM, os.strerror(errno.EPERM))

    monkeypatch.setattr(Path, "symlink_to", refuse)
    assert_finishes(hub, len(DATA))


@pytest.mark.parametrize(
    "setting", [{"commit": "../out"}, {"checksums": {NAME: "../out"}}, {"files": {"../" + NAME: DATA}}]
)
def test_a_name_from_the_server_cannot_lead_out_of_the_cache(setting, hub):
    vars(hub).update(setting)
    with refused("The server gives '.."):
        locate(MODEL)
    assert hub.sent == []


def test_a_file_above_50_gb_downloads(hub, monkeypatch):
    """The Hub serves such a file only by ranges. All of it would take minutes, so this stops after two parts."""

    class Huge:
        header = gguf_bytes([], [entry("weights", (55 * 10**9 // 4,))], b"")

        def __len__(self):
            return len(self.header) + 55 * 10**9

        def __getitem__(self, span):
            assert span.stop - span.start <= 1 << 20
            return self.header[span].ljust(span.stop - span.start, b"\1")

    def interrupt(label, done, total):
        if done >= 2 << 20 and total == len(Huge()):
            raise KeyboardInterrupt

    hub.files, hub.checksums = {NAME: Huge()}, {NAME: "0" * 64}
    monkeypatch.setattr(partial, "_PART_BYTES", 1 << 20)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=60 * 10**9))
    with pytest.raises(KeyboardInterrupt):
        locate(MODEL, interrupt)
    last = range(55 * 10**9 - 9, 55 * 10**9)
    assert stored(hub) >= 2 << 20
    assert [*client.Revision.latest("owner/repo").file(NAME).read([last])] == [(last.start, b"\1" * 9)]
