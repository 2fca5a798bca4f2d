"""What the user docs show works: their Python examples, flags, names and paths."""

import pkgutil
import re
from dataclasses import fields
from pathlib import Path

import pytest
import typer

import strata
from strata.cli import pasted
from strata.cli.app import make_app
from tests.vision.support import noise, saved

ROOT = Path(__file__).parent.parent
MODEL = ROOT / "tests/fixtures/qwen3moe/model.gguf"
SEEING_MODEL = ROOT / "tests/fixtures/vision/idefics3/checkpoint"
PAGES = {
    path.name: path.read_text()
    for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if path.stem not in ("architecture", "development")
}
FLAG = re.compile(r"(?<![\w-])--[a-z][a-z0-9_-]*[a-z0-9](?![\w*-])")
# Those of the benchmarks and of other programs, by the page that shows them.
OTHER_FLAGS = {
    "cli.md": {"--create-home", "--home-dir", "--now"},
    "cluster.md": {"--address", "--disable-usage-stats", "--generate", "--head", "--include-dashboard"},
    "gpus.md": {"--index-url"},
    "memory.md": {"--shutdown"},
    "models.md": {"--outtype"},
    "performance.md": {"--answer", "--prompt", "--cores", "--llama-cpp", "--other", "--rows", "--tokens"},
    "server.md": {"--model_args"},
    "verify.md": {"--filter"},
}


@pytest.fixture(scope="module")
def commands():
    """Each command's flags."""
    found = typer.main.get_command(make_app()).commands
    return {name: {flag for param in command.params for flag in param.opts} for name, command in found.items()}


def test_the_python_examples_run(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    Path("chart.png").write_bytes(saved(noise(10, 40), "PNG"))
    pages = "".join(PAGES[name] for name in ("README.md", "api.md", "calls.md", "text.md"))
    examples = re.findall(r"```python\n(.*?)```", pages, re.DOTALL)
    assert examples
    for example in examples:
        model = SEEING_MODEL if "read_image" in example else MODEL
        example, engines = re.subn(r'Engine\("[^"]+"', f"Engine({str(model)!r}", example)
        assert engines, "the example would download a model"
        exec(
            re.sub(r"max_context=\d+", 'max_context=256, device="cpu"', example).replace("max_new=40", "max_new=3"), {}
        )
        assert capsys.readouterr().out.strip()


def test_the_api_page_lists_what_exists():
    def first_column(heading):
        section = PAGES["api.md"].split(f"## {heading}\n")[1].split("\n## ")[0]
        return {name for cell in re.findall(r"^\| (`.*?) \|", section, re.M) for name in re.findall(r"`(\w+)", cell)}

    assert first_column("Request") == {field.name for field in fields(strata.Request)}
    with strata.Engine(MODEL, strata.Config(device="cpu")) as engine:
        assert first_column("Engine") - set(dir(engine)) == {"Engine"}
    assert all(getattr(strata, name) for name in strata.__all__)


@pytest.mark.parametrize("page", PAGES)
def test_a_page_names_only_flags_that_exist(page, commands):
    known = {"--help", "--version", *pasted.FLAGS}.union(*commands.values())
    run = typer.main.get_command(make_app()).commands["run"]
    known |= {f"--no-{switch.opts[0][2:]}" for switch in run.params if getattr(switch, "is_flag", False)}
    assert set(FLAG.findall(PAGES[page])) - known - OTHER_FLAGS.get(page, set()) == set()
    for command, rest in re.findall(rf"\bstrata ({'|'.join(commands)}) ([^`|#\n]*)", PAGES[page]):
        foreign = pasted.FLAGS.keys() if command == "serve" else set()
        assert set(FLAG.findall(rest)) - commands[command] - foreign == set(), f"strata {command} {rest}"


def test_every_flag_is_documented(commands):
    named = set(FLAG.findall("".join(PAGES.values())))
    assert {flag for flags in commands.values() for flag in flags if flag.startswith("--")} - named == set()


@pytest.mark.parametrize("page", PAGES)
def test_a_page_names_only_modules_and_files_that_exist(page):
    for name in re.findall(r"(?<![\w/.-])strata(?:\.\w+)+", PAGES[page]):
        assert pkgutil.resolve_name(name) is not None
    paths = re.findall(r"`((?:strata|tests|bench)/[\w/.]*)", PAGES[page])
    assert [path for path in paths if not (ROOT / path).exists()] == []
