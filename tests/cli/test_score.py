from pathlib import Path

import numpy as np
import pytest

from strata import Request
from tests.cli.support import TINY, on_terminal, tiny_engine

IDS = [(7 * index) % 300 for index in range(300)]  # more than one step's logits
SCORE = ("score", *TINY, "--tokens-file", "ids.txt")


@pytest.fixture(autouse=True)
def ids_file(isolated):
    Path("ids.txt").write_text(str(IDS))


def test_the_logits_are_the_engines_and_the_perplexity_is_theirs(strata):
    record = strata(*SCORE, "--json", "--logits", "out.npy").record
    logits = np.load("out.npy")
    with tiny_engine() as engine:
        expected = engine.generate(Request(prompt=IDS, max_new=0, logits=True)).logits
    assert (logits.dtype, logits.shape, logits.tobytes()) == (np.float32, (300, 320), expected.tobytes())

    wide = logits[:-1].astype(np.float64)
    nll = np.mean(np.log(np.exp(wide).sum(axis=1)) - wide[np.arange(299), IDS[1:]])
    assert (record["tokens"], record["nll"], record["perplexity"]) == pytest.approx((300, nll, np.exp(nll)), rel=1e-5)
    assert strata(*SCORE).out.startswith(f"perplexity {record['perplexity']:.4f} over 300 tokens")


def test_chunks_and_caches_change_no_digit(strata):
    assert strata(*SCORE, "--json", "--prefill", 37, "--expert-cache", 0).record == strata(*SCORE, "--json").record


def test_a_text_scores_as_its_ids(strata):
    Path("text.txt").write_text("The other layer.\n")
    Path("ids.txt").write_text(str(tiny_engine().tokenizer.encode("The other layer.\n", add_bos=True)))
    assert strata("score", *TINY, "--text-file", "text.txt", "--json").record == strata(*SCORE, "--json").record


def test_the_context_grows_to_the_input_unless_it_is_given(strata, monkeypatch):
    monkeypatch.setattr("strata.config.DEFAULT_CONTEXT", 64)
    assert strata(*SCORE, "--json").record["tokens"] == 300
    assert strata(*SCORE, "--max-context", 299).refused("300 tokens", "299")


@pytest.mark.parametrize(("count", "remedy"), [(1, "longer"), (513, "shorter")])
def test_an_input_that_the_model_cannot_score(strata, count, remedy):
    Path("ids.txt").write_text("5 " * count)
    assert strata(*SCORE).refused(f"ids.txt has {count} token", "2 to 512", remedy)


@pytest.mark.parametrize("path", ["ids.txt", ".", "ids.txt/out.npy"])
def test_a_bad_logits_path_is_refused_before_the_model_is_looked_for(strata, path):
    assert strata("score", "-m", "absent.gguf", "--tokens-file", "ids.txt", "--logits", path).refused(f"error: {path} ")
    assert Path("ids.txt").read_text() == str(IDS)


def test_logits_are_written_through_a_link(strata):
    Path("out.npy").symlink_to("elsewhere.npy")
    strata(*SCORE, "--logits", "out.npy")
    assert Path("out.npy").is_symlink() and np.load("elsewhere.npy").shape == (300, 320)


def test_an_interruption_leaves_the_old_logits_and_nothing_else(strata, monkeypatch):
    def interrupt(row):
        raise KeyboardInterrupt

    Path("out.npy").write_bytes(b"old")
    monkeypatch.setattr("strata.cpu.sampling.log_softmax", interrupt)
    assert strata(*SCORE, "--logits", "out.npy").code == 130
    assert sorted(path.name for path in Path().iterdir()) == ["ids.txt", "out.npy"]
    assert Path("out.npy").read_bytes() == b"old"


def test_progress_shows_only_on_a_terminal(strata):
    assert strata(*SCORE).err == ""
    with on_terminal(*SCORE) as terminal:
        screen = terminal.until("perplexity")
    assert "Scoring" in screen and "of 300" in screen
