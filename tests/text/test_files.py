from io import BytesIO
from pathlib import Path

import pytest

from strata.errors import RequestError
from strata.text.files import parse_token_ids, read_stream, read_text


def read_token_ids(path):
    return parse_token_ids(read_text(path), str(path))


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("bom", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_prompt_reads_the_same_however_it_was_saved(tmp_path, encoding, bom, newline):
    text = "  Café 一 🦩\n\nsecond line\n"
    path = tmp_path / "prompt.txt"
    path.write_bytes((bom + text.replace("\n", newline)).encode(encoding))
    assert read_text(path) == text


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"ok\r\ncaf\xe9", "stdin, line 2: byte 0xE9 is not valid UTF-8"),
        ("a\nb".encode("utf-16")[:-1], "stdin, line 2: byte 0x62 is not valid UTF-16-LE"),
        (b"\xef\xbb\xbfok\ncaf\xe9", "stdin, line 2: byte 0xE9 is not valid UTF-8"),
        (b"one\ntwo\0three", "stdin, line 2: byte 0x00"),
        ("二三".encode("utf-16-le"), "stdin, line 1: byte 0x8C"),
    ],
)
def test_what_is_not_text_is_refused(data, message):
    with pytest.raises(RequestError, match=message):
        read_stream(BytesIO(data), "stdin")


def test_an_endless_file_is_refused(monkeypatch):
    monkeypatch.setattr("strata.text.files.MOST_BYTES", 1 << 20)
    with pytest.raises(RequestError, match="more than 1 MiB"):
        read_text(Path("/dev/zero"))


@pytest.mark.parametrize("name", ["missing.txt", "."])
def test_an_unreadable_path_is_named(tmp_path, name):
    with pytest.raises(RequestError) as caught:
        read_text(tmp_path / name)
    assert f"Cannot read {tmp_path / name}: " in str(caught.value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize(
    "text", ["0 17 1024", "[0, 17, 1024]\n", "0;17,1024,", "\r\n0\r\n\r\n17\t1024", "[[0 17 1024]]"]
)
def test_ids_read_the_same_however_they_were_written(tmp_path, text, encoding):
    path = tmp_path / "ids.txt"
    path.write_bytes(text.encode(encoding))
    assert read_token_ids(path) == [0, 17, 1024]


@pytest.mark.parametrize("value", ["1.0", "-1", "1e3", "0x10", "1_000", "024", "٣", "ten", "...", "99999999999"])
def test_anything_else_is_named_with_its_line(tmp_path, value):
    path = tmp_path / "ids.txt"
    path.write_text(f"1\n\n2, {value}, 3", encoding="utf-8")
    with pytest.raises(RequestError) as caught:
        read_token_ids(path)
    assert f"{path}, line 3: {value!r} is not a token id" in str(caught.value)


def test_an_empty_list_is_refused(tmp_path):
    path = tmp_path / "ids.txt"
    path.write_text("[]")
    with pytest.raises(RequestError, match="has no token ids"):
        read_token_ids(path)
