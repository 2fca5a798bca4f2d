"""`python -m tests.serve.agents PROGRAM FOLDER`: one turn of Claude Code or Codex CLI with a scripted model.

It refuses to run where there is any network but loopback. The agent gets a clean environment, an empty home folder and
a dummy key. The script makes it read a file. The output is JSON: the agent's own, and the prompts that the model saw.
"""

import json
import shutil
import socket
import subprocess
import sys
from pathlib import Path

from tests.serve.scripted import ScriptedEngine, saying
from tests.serve.support import PATIENCE_SECONDS, serving
from tests.text.speakers import xml_call

SECRET, VERDICT = "The flamingo is in the attic.", "I have read the note."


def claude(url, note):
    environment = {
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_AUTH_TOKEN": "dummy",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    }
    return ["--print"], environment, xml_call("Read", file_path=note)


def codex(url, note):
    provider = f'{{name="strata", base_url="{url}/v1", wire_api="responses", env_key="STRATA_KEY"}}'
    settings = ["model=scripted", "model_provider=strata", f"model_providers.strata={provider}"]
    arguments = ["exec", "--skip-git-repo-check", *(word for setting in settings for word in ("-c", setting))]
    return arguments, {"STRATA_KEY": "dummy"}, xml_call("exec_command", cmd=f"cat {note.name}")


def main(program, folder):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run this under `unshare --net`"
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    home, work = folder / "home", folder / "work"
    home.mkdir()
    work.mkdir()
    (note := work / "note.txt").write_text(SECRET)
    with serving(ScriptedEngine(), api_keys=["dummy"]) as client:
        arguments, environment, call = {"claude": claude, "codex": codex}[program.name](client.url, note)
        task = "Read the note. " + saying(f"I need it.\n</think>\n\n{call}", f"Good.\n</think>\n\n{VERDICT}")
        path = f"{Path(shutil.which('node') or '/usr/bin/node').parent}:/usr/bin:/bin"
        done = subprocess.run(
            [program, *arguments, task],
            cwd=work,
            env=environment | {"HOME": str(home), "PATH": path},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=PATIENCE_SECONDS,
        )
    record = {"code": done.returncode, "out": done.stdout, "err": done.stderr, "prompts": client.engine.prompts}
    print(json.dumps(record | {"log": client.log}))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
