import re

from tests.cli.support import MODEL, TINY, edited_model


def rows(result):
    """Each line's cells, by its first."""
    lines = [re.split(r" {2,}", line.strip()) for line in result.out.splitlines()]
    return {first: rest for first, *rest in lines}


def test_the_contents_and_the_plan_are_shown_without_loading(strata, monkeypatch):
    monkeypatch.setattr("strata.engine.stage.CpuBackend", None)
    result = strata("info", *TINY, "--expert-cache", 4, "--kv", "int16", "--max-context", 100)
    shown = rows(result)
    assert (result.code, shown["file"], shown["architecture"]) == (0, [str(MODEL)], ["qwen3moe"])
    assert shown["BF16"] == ["16", "188,416", "368 KiB", "16.00"]
    assert shown["all"][:2] == ["27", "189,888"]
    assert (shown["expert cache"][1], shown["KV cache"][1]) == ("4 of 16 experts", "100 tokens in int16")
    assert "token_embd.weight" not in shown


def test_tensors_are_listed_on_request(strata):
    shown = rows(strata("info", MODEL, "--device", "cpu", "--tensors"))
    assert shown["token_embd.weight"] == ["BF16", "320 x 64", "40 KiB"]
    assert sum(name.endswith(".weight") for name in shown) == 27


def test_the_contents_come_before_a_refusal(strata):
    cramped = strata("info", *TINY, "--ram", "1MiB")
    assert cramped.refused("1 MiB", "--ram") and "BF16" in rows(cramped)
    unknown = strata("info", edited_model(b"qwen3moe", b"novelmoe"))
    assert unknown.refused("novelmoe") and rows(unknown)["layers"] == ["2"]


def test_a_files_text_is_neither_markup_nor_an_escape(strata):
    result = strata("info", edited_model(b"tiny-qwen3moe", b"[/b]\x1b[2J:cat:"), "--device", "cpu")
    assert rows(result)["name"] == [r"[/b]\x1b[2J:cat:"]
