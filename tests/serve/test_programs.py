"""Tests that need other programs or minutes. Each is skipped unless a variable in docs/development.md asks for it."""

import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from strata import Engine, Request
from strata.cpu.sampling import log_softmax
from tests.serve import agents
from tests.serve.scripted import ScriptedEngine, saying
from tests.serve.support import CHAT, ROOT, TOOLS, TRAINED, serving, user
from tests.text.speakers import xml_call


def asked_for(variable, meaning):
    return os.environ.get(variable) or pytest.skip(f"set {variable} to {meaning}")


@pytest.mark.parametrize("name", ["claude", "codex"])
def test_an_agent_finishes_a_turn_with_a_tool_call(name, tmp_path):
    program = Path(asked_for("STRATA_TEST_AGENTS", "the node_modules/.bin of Claude Code and Codex CLI")) / name
    command = ["unshare", "--map-root-user", "--net", sys.executable, "-m", "tests.serve.agents", program, tmp_path]
    turn = json.loads(subprocess.check_output(command, cwd=ROOT))
    assert (turn["code"], turn["out"].strip()) == (0, agents.VERDICT), turn["err"]
    first, *_, last = turn["prompts"]
    assert agents.SECRET in last and "<think>\nI need it.\n</think>" in last
    assert last.startswith(first.rpartition("<|im_start|>")[0]), "the second request cannot reuse the first"


def test_lm_evaluation_harness_scores_a_local_task(trained, tmp_path):
    program = asked_for("STRATA_TEST_LM_EVAL", "the lm_eval program, installed as lm_eval[api]")
    questions = [
        {"code": "def __init__(", "options": ["self):", "zq]]"], "right": 0},
        {"code": "for i in", "options": [" else else", " range(n):"], "right": 1},
        {"code": "raise Value", "options": ["Error(", "import"], "right": 0},
    ]
    (tmp_path / "data.json").write_text(json.dumps(questions))
    task = {
        "task": "python",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "data.json")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "code",
        "doc_to_choice": "options",
        "doc_to_target": "right",
        "target_delimiter": "",
        "metric_list": [{"metric": "acc"}],
    }
    (tmp_path / "python.yaml").write_text(json.dumps(task))
    flags = f"--model local-completions --model_args model=x,base_url={trained.url}/v1/completions --batch_size 4"
    flags += " --tasks python --include_path . --output_path out --log_samples"
    offline = {"HOME": str(tmp_path), "PATH": os.defpath, "HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}
    subprocess.run([program, *flags.split()], cwd=tmp_path, env=offline, check=True)

    samples = [*map(json.loads, next(tmp_path.glob("out/*/samples_*")).read_text().splitlines())]
    assert [sample["acc"] for sample in samples] == [1, 1, 1]
    with Engine(TRAINED, trained.engine.config) as engine:
        start, ids = len(engine.tokenizer.encode("for i in")), engine.tokenizer.encode("for i in range(n):")
        rows = log_softmax(engine.generate(Request(prompt=ids, max_new=0, logits=True)).logits)
    expected = sum(float(rows[i - 1, ids[i]]) for i in range(start, len(ids)))
    assert float(samples[1]["filtered_resps"][1][0]) == expected


def test_templates_render_as_in_transformers_and_calls_are_read_back():
    paths = sorted(Path(asked_for("STRATA_TEST_TEMPLATES", "a folder of Qwen3.5's .jinja templates")).glob("*.jinja"))
    render = pytest.importorskip("transformers.utils.chat_template_utils").render_jinja_template
    settings = ({}, {"enable_thinking": False}, {"reasoning_effort": "low"})
    cases = list(itertools.product((2, 4, 5), ([], user("a < b[0]?")), (False, True), settings))
    assert paths
    said = f"Hm é.\n</think>\n\nNow.\n\n{xml_call('ship', zip='02134', count=5)}"
    tools = [{"type": "function", "function": {"name": "ship", "description": "<&é>"} | TOOLS[CHAT][0]["function"]}]
    for path in paths:
        with serving(ScriptedEngine(template=path.read_text())) as client:
            turns = [{"role": "system", "content": "Be brief."}, *user(saying(said))]
            message = client.json(CHAT, {"messages": turns, "tools": tools})["choices"][0]["message"]
            opening = client.engine.prompts[-1]
            turns += [message, {"role": "tool", "content": "Sent 🦩"}, {"role": "assistant", "content": "Done."}]
            parsed = json.loads(json.dumps(turns))
            parsed[2]["tool_calls"][0]["function"]["arguments"] = {"zip": "02134", "count": 5}
            for count, more, declare, variables in cases:
                body = {"messages": turns[:count] + more, "tools": tools * declare, "chat_template_kwargs": variables}
                client.json(CHAT, body | {"max_tokens": 1})
                options = {"chat_template": path.read_text(), "add_generation_prompt": True, **variables}
                (expected,), _ = render([parsed[:count] + more], tools if declare else None, **options)
                assert client.engine.requests[-1].prompt == client.engine.tokenizer.encode(expected)
            client.json(CHAT, {"messages": turns[:4], "tools": tools})
            assert client.engine.prompts[-1].startswith(opening + said), "the next turn cannot reuse the answer"


LITELLM_SCRIPT = """
import json, sys, litellm
raised = {}
for model, path in [("openai/x", "/v1"), ("hosted_vllm/x", "/v1"), ("anthropic/x", "")]:
    for stream in (False, True):
        for text in ("Hi", "a" * 5000):
            try:
                messages = [{"role": "user", "content": text}]
                reply = litellm.completion(model, messages, api_base=sys.argv[1] + path, api_key="a", stream=stream)
                outcome = "answered" if (list(reply) if stream else reply.choices) else "empty"
            except Exception as error:
                outcome = type(error).__name__
            raised.setdefault(model, []).append(outcome)
print(json.dumps(raised))
"""


def test_litellm_raises_its_context_window_error(seeing):
    python = asked_for("STRATA_TEST_LITELLM", "the python of an environment with litellm")
    offline = ("LITELLM_LOCAL_MODEL_COST_MAP", "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS")  # or it would download these
    environment = os.environ | dict.fromkeys(offline, "True")
    printed = subprocess.check_output([python, "-c", LITELLM_SCRIPT, seeing.url], env=environment)
    outcomes = json.loads(printed.splitlines()[-1])
    assert outcomes == {model: ["answered", "ContextWindowExceededError"] * 2 for model in outcomes} and outcomes
