"""The flags and variables of the C++ Strata and of llama-server."""

import re

import pytest

from strata.cli import main, pasted
from tests.serve.support import LLAMA, PATIENCE_SECONDS, REAL, TRAINED, process

STRATA = (
    "--serve --pack P --native M --ple-gguf M --ple-io direct --expert-profile P --expert-cache auto --adapt-swaps 0 "
    "--adapt-every=4 --prefill auto:8192 --mtp DIR --spec 4 --spec-min-p 0.5 --suffix-draft 0 --max-context 512 "
    "--kv fp16 --kv-resident 32768 --pool-workers 1 --prompt-cache 6 --slots 2 --vision --greedy"
)
LLAMA_SERVER = (
    "-m M -c 512 -np 2 -ngl 99 -fa on --jinja --spec-type draft-mtp -md M -ngld 99 -devd CUDA0 -ctk f16 -ctv f16 "
    "--spec-draft-n-max 3 --spec-draft-p-min 0 --ctx-checkpoints 32 -lv 5 --slots --temp 0 -s -1"
)


@pytest.fixture
def runtime(tmp_path):
    """The folder that the C++ Strata's setup gives to --mtp."""
    (folder := tmp_path / "rt").mkdir()
    (folder / "experts.bin").touch()
    return folder


@pytest.mark.parametrize(
    ("line", "dropped"),
    [
        (
            STRATA,
            "--serve, --pack, --expert-profile, --adapt-swaps, --adapt-every, --prefill auto:8192",
        ),
        (LLAMA_SERVER, "-ngl 99, -fa, --jinja, --spec-type draft-mtp, -ngld, -devd, -lv, -s -1"),
    ],
    ids=["Strata", "llama-server"],
)
def test_a_pasted_command_line_starts_the_engine(line, dropped, runtime):
    (runtime.parent / "mtp-q2_0.gguf").symlink_to(TRAINED)
    arguments = [{"M": TRAINED, "DIR": runtime}.get(word, word) for word in line.split()]
    with process(*REAL, *arguments, environment={"STRATA_SPEC_PROB": "1", "STRATA_IQ_MT_MIN": "1"}) as client:
        first_lines = client.log().splitlines()[:2]
        assert re.search(" is not supported: |--vision has no effect", "".join(first_lines))
        assert f"Not needed here, and ignored: STRATA_IQ_MT_MIN, {dropped}." in first_lines
        props, reply = client.json("/props"), client.json(LLAMA, {"prompt": "def add(", "n_predict": 12})
        client.process.terminate()
        assert client.process.wait(PATIENCE_SECONDS) == 0
    assert (props["total_slots"], props["default_generation_settings"]["n_ctx"]) == (2, 512)
    assert reply["system_fingerprint"].endswith("int16") and reply["generation_settings"]["temperature"] == 0
    assert reply["timings"]["draft_n"]


@pytest.mark.parametrize(
    ("line", "own"),
    [
        ("--native a --ple-gguf b", "--model b --model a"),
        ("--rope-scaling yarn --rope-scale 4 --yarn-orig-ctx 32768", "--rope-scale 4 --yarn-orig-ctx 32768"),
        ("--rope-freq-scale 0.25 --yarn-orig-ctx 0 --yarn-beta-fast 32.0 --yarn-ext-factor -1", "--rope-scale 4.0"),
        ("--rope-scaling none", "--rope-scale 1"),
        ("--spec-draft-n-max=3 --draft-max 16 --spec-type none", "--spec 4 --spec 8 --spec 1"),
        ("--prefill auto -c 0 --kv k8v4 --kv int16", "--max-context 0 --kv int8 --kv int16"),
        ("--mtp owner/repo --spec-min-p 2 --prefill 64", "--mtp owner/repo --spec-min-p 2 --prefill 64"),
        ("-ngl 0 -ngl 10 --device CUDA0", "--device cpu --device cuda"),
        ("-fa --port 1 -n 9 --unknown", "--port 1 --max-new 9 --unknown"),
        ("--parallel -1 --threads -1 --parallel 2 --threads 3", "--parallel 2 --threads 3"),
        ("--override-tensor exps=CPU --reasoning-format auto --no-context-shift -sm layer --cache-reuse 256", ""),
        ("-cram 512 --cache-ram 0 --cache-ram -1", "--prompt-cache 512MiB --prompt-cache 0"),
        ("--slot-save-path /a", "--prompt-cache-dir /a"),
        ("-fitt 512,1024 --vram-reserve-mib 700", "--vram-reserve-mib 1024 --vram-reserve-mib 700"),
        ("--alias --vision", "--alias --vision"),
        ("--reasoning auto --reasoning-budget 9", "--reasoning-budget 9"),
        ("--sleep-idle-seconds -1 --sleep-idle-seconds 60", "--sleep-idle 60"),
        ("-ts 3,1", "--split 3,1 --devices cuda:0,cuda:1"),
        ("--devices cpu,cpu --tensor-split=3,1", "--devices cpu,cpu --split 3,1"),
        ("-mmodel.gguf --api-key -abc", "-mmodel.gguf --api-key -abc"),
    ],
)
def test_translation(line, own):
    assert pasted.translate(line.split(), {})[0] == own.split()
    assert pasted.translate(line.split(), {"STRATA_SPEC_PROB": "1"})[0] == ["--spec-accept", "reject", *own.split()]


def test_llama_servers_switch_for_reasoning_sets_the_templates_variable():
    assert pasted.translate(["-rea", "off"], {})[0] == ["--chat-template-kwargs", '{"enable_thinking": false}']
    assert pasted.translate([], {"LLAMA_ARG_THINK_BUDGET": "0"})[0] == ["--reasoning-budget=0"]


def test_a_head_in_the_other_stratas_format_alone_is_left_out_with_a_warning(runtime):
    with pytest.warns(UserWarning, match="no mtp-q2_0.gguf beside it"):
        assert pasted.translate(["--mtp", str(runtime)], {}) == ([], [f"--mtp {runtime}"])


def test_help_has_every_flag_that_the_table_leads_to_and_no_other_of_its_names(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    assert main(["serve", "--help"]) == 0
    shown = set(capsys.readouterr().out.replace(",", " ").split())
    assert "<bool>" not in shown
    targets = {word for foreign in pasted.FLAGS.values() for word in foreign.translate("2")[:1]}
    shared = {"--device", "--kv", "--mtp", "--parallel", "--prefill", "--seed", "--threads"}
    shared |= {"--mmproj", "--image-min-tokens", "--image-max-tokens"}
    shared |= {"--pooling", "--yarn-orig-ctx"}
    assert targets | set(pasted._SHARED_FLAGS) <= shown and shown & set(pasted.FLAGS) == shared


@pytest.mark.parametrize(
    ("line", "warning"),
    [
        ("--reasoning-format none", "--reasoning-format is not supported: reasoning is always apart"),
        ("--tokens-file ids.txt", "--tokens-file is not supported"),
        ("--ram-keep-gib 8", "--ram-keep-gib is not supported"),
        ("--no-webui", "--no-webui is not supported"),
        ("--slots", "--slots is not supported: there is no /slots"),
    ],
)
def test_a_missing_feature_is_not_called_unneeded(line, warning):
    with pytest.warns(UserWarning, match=warning):
        assert pasted.translate(line.split(), {}) == ([], [])


def test_a_pack_alone_does_not_serve_the_default_model(strata):
    assert strata("--serve", "--pack", "iq3_s").refused("Name the model's GGUF file", code=2)


def test_llama_servers_variables_are_flags_that_the_command_line_overrides():
    given = {"CTX_SIZE": "0", "MODEL": "a=b.gguf", "N_GPU_LAYERS": "99", "N_PARALLEL": "2", "TOP_K": "5", "PORT": ""}
    own, dropped = pasted.translate(["-np", "3"], {f"LLAMA_ARG_{name}": value for name, value in given.items()})
    assert own == ["--max-context", "0", "--model=a=b.gguf", "--parallel", "2", "--top-k=5", "--parallel", "3"]
    assert dropped == ["LLAMA_ARG_N_GPU_LAYERS"]


@pytest.mark.parametrize(
    ("name", "value", "warning"),
    [
        ("CHAT_TEMPLATE", "chatml", "answers may differ from llama-server's: LLAMA_ARG_CHAT_TEMPLATE"),
        ("THINK", "none", "LLAMA_ARG_THINK is not supported"),
        ("HOST", "0.0.0.0", "LLAMA_ARG_HOST is ignored.*Pass --host"),
    ],
)
def test_a_variable_that_is_not_followed_is_named(name, value, warning):
    with pytest.warns(UserWarning, match=warning):
        assert pasted.translate([], {f"LLAMA_ARG_{name}": value}) == ([], [])
