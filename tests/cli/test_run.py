import codecs
import re
from dataclasses import replace
from pathlib import Path

import pytest

from strata import Request, Sampling
from tests.cli.support import MODEL, TINY, always, on_terminal, tiny_engine

RUN = ("run", *TINY, "--max-new", 6)
SEEDED = (*RUN, "--seed", 0, "--json")


def test_the_answer_goes_to_stdout_and_one_line_of_speeds_to_stderr(strata):
    result = strata(*RUN, "Hello", "--spec", "0", *always("a"))
    assert (result.code, result.out) == (0, "aaaaaa\n")
    assert re.fullmatch(r"prompt \d+ tokens, [\d.]+/s \| answer 6 tokens, [\d.]+/s \| cpu\n", result.err)


def test_json_has_the_engines_answer_to_the_last_bit(strata):
    record = strata(*SEEDED, "Hello", "--system", "Be brief.", "--logprobs", 3).record
    with tiny_engine() as engine:
        ids = engine.template.encode([{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}])
        answer = engine.generate(Request(prompt=ids, max_new=6, sampling=replace(engine.sampling, seed=0), logprobs=3))
    assert (record["text"], record["token_ids"], record["prompt_token_ids"]) == (answer.text, answer.token_ids, ids)
    assert (record["finish_reason"], record["seed"], record["system_fingerprint"]) == ("length", 0, engine.fingerprint)
    for entry, choice in zip(record["logprobs"], answer.choices, strict=True):
        assert (entry["id"], entry["logprob"]) == (choice.token, choice.logprob)
        assert tuple((other["id"], other["logprob"]) for other in entry["top_logprobs"]) == choice.alternatives
    timings = record["timings"]
    assert (timings["cache_n"], timings["prompt_n"], timings["predicted_n"]) == (0, len(ids), 6)
    assert timings["prompt_per_token_ms"] == pytest.approx(timings["prompt_ms"] / len(ids))


def test_every_sampler_flag_reaches_the_request(strata, monkeypatch):
    seen = []
    submit = type(tiny_engine()).submit
    monkeypatch.setattr("strata.Engine.submit", lambda self, request: seen.append(request) or submit(self, request))
    settings = {"repeat_penalty": 1.5, "frequency_penalty": 0.25, "presence_penalty": 0.5, "penalty_last_n": -1}
    settings |= {"top_k": 0, "top_p": 0.75, "min_p": 0.125, "seed": 9}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    strata(*RUN, "Hello", *flags, "--temp", 2, "--logit-bias", "3=-100", "--logit-bias", "4=1.5")
    strata(*RUN, "Hello", "--top-k", 3)
    assert seen[0].sampling == Sampling(**settings, temperature=2.0, logit_bias={3: -100.0, 4: 1.5})
    assert seen[1].sampling == replace(tiny_engine().sampling, top_k=3)


def test_the_reported_seed_repeats_the_answer(strata):
    drawn = strata(*RUN, "Hello")
    repeated = strata(*RUN, "Hello", "--seed", re.search(r"seed (\d+)", drawn.err)[1])
    assert repeated.out == drawn.out and "seed" not in repeated.err


def test_only_the_kv_format_changes_the_logprobs(strata):
    plain = strata(*SEEDED, "Hello")
    squeezed = strata(*SEEDED, "Hello", "--expert-cache", 1, "--prefill", 3, "--threads", 1, "--ram", "1GiB")
    assert squeezed.record["logprobs"] == plain.record["logprobs"]
    assert "expert cache" in squeezed.err and "expert cache" not in plain.err
    assert strata(*SEEDED, "Hello", "--kv", "int16").record["logprobs"] != plain.record["logprobs"]


def test_a_head_from_its_own_file_drafts_and_changes_no_logprob(strata):
    model = MODEL.parents[1] / "qwen35/model.gguf"
    run = "run", "Hello", "--model", model, "--device", "cpu", "--max-new", 6, "--seed", 0, "--suffix-draft", 0
    drafting = *run, "--mtp", model.with_name("mtp.gguf"), "--spec-fixed"
    plain, drafted, off = (strata(*line, "--json").record for line in (run, drafting, (*drafting, "--spec", 1)))
    assert plain["logprobs"] == drafted["logprobs"] == off["logprobs"]
    assert "draft_n" not in plain["timings"] | off["timings"]
    kept, count = drafted["timings"]["draft_n_accepted"], drafted["timings"]["draft_n"]
    assert count and f"{kept} of {count} drafts kept" in strata(*drafting).err


def test_an_answer_ends_at_a_stop_string_the_end_of_turn_or_a_full_context(strata):
    stopped = strata(*SEEDED, "Hello", *always("a"), "--stop", "b", "--stop", "aa").record
    assert (stopped["text"], len(stopped["token_ids"]), stopped["finish_reason"]) == ("", 2, "stop")
    assert len(strata(*SEEDED, "Hello", *always("<|im_end|>")).record["token_ids"]) == 1
    assert len(strata(*SEEDED, "Hello", *always("<|im_end|>"), "--ignore-eos").record["token_ids"]) == 6
    full = strata(*RUN, "a", "--raw", *always("a"), "--max-context", 4)
    assert full.out == "aaa\n" and "the context of 4 tokens is full" in full.err


def test_logprobs_are_listed_after_the_text(strata):
    record = strata(*SEEDED, "Hello", *always("a"), "--logprobs", 2).record
    text, _, *lines = strata(*RUN, "Hello", *always("a"), "--logprobs", 2).out.splitlines()
    assert text == "aaaaaa"
    for line, entry in zip(lines, record["logprobs"], strict=True):
        assert re.findall(r"-\d+\.\d{4}", line) == [f"{one['logprob']:.4f}" for one in (entry, *entry["top_logprobs"])]


@pytest.mark.parametrize(
    "data",
    [b"One\nTwo\n", codecs.BOM_UTF8 + b"One\r\nTwo\r\n", "One\r\nTwo".encode("utf-16"), b"\n \nOne\nTwo\n\n\n"],
    ids=["plain", "bom-crlf", "utf-16", "blank-lines"],
)
def test_a_prompt_reads_the_same_from_an_argument_a_file_and_a_pipe(strata, data):
    Path("prompt.txt").write_bytes(data)
    results = strata(*SEEDED, "One\nTwo"), strata(*SEEDED, "--prompt-file", "prompt.txt"), strata(*SEEDED, stdin=data)
    assert len({tuple(result.record["prompt_token_ids"]) for result in results}) == 1


def test_raw_text_and_ids_skip_the_template(strata):
    ids = tiny_engine().tokenizer.encode("<|im_start|>Hello\n")
    Path("ids.txt").write_bytes(f"{ids}\r\n\r\n".encode("utf-16"))
    raw, listed = strata(*SEEDED, "--raw", "<|im_start|>Hello\n"), strata(*SEEDED, "--tokens-file", "ids.txt")
    assert raw.record["prompt_token_ids"] == listed.record["prompt_token_ids"] == ids
    assert raw.record["logprobs"] == listed.record["logprobs"]


def test_an_escape_in_an_answer_reaches_a_pipe_but_not_a_terminal(strata):
    assert strata(*RUN, "Hello", *always("\x1b")).out == "\x1b" * 6 + "\n"
    with on_terminal(*RUN, "Hello", *always("\x1b")) as terminal:
        assert r"\x1b" * 6 in terminal.until("answer 6 tokens")
