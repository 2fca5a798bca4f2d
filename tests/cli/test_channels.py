"""`strata run` shows a reply that has channels as it shows any other."""

import json

import pytest

from strata import Request, Sampling
from strata.cli.answer import Answerer
from tests.serve.scripted import ScriptedEngine, saying
from tests.text.reading import SPEAKER, THOUGHTS


def printed(style, capsys, **options):
    engine = ScriptedEngine(style)

    def stream(request):
        engine.submit(request)
        while engine.busy:
            yield from engine.step()

    engine.stream = stream
    script = saying(THOUGHTS[style] + SPEAKER[style].dialect.calls.answer_opening + "Yes.")
    answerer = Answerer(engine, Request(prompt="", sampling=Sampling(seed=0)), list_tokens=False, raw=False, **options)
    answerer.answer(engine.template.encode([{"role": "user", "content": script}]))
    return capsys.readouterr().out


@pytest.mark.parametrize("style", THOUGHTS)
def test_reasoning_stands_between_think_tags(style, capsys):
    text = "<think>\nHm.\n</think>\n\nYes."
    assert printed(style, capsys, as_json=False) == text + "\n"
    assert json.loads(printed(style, capsys, as_json=True))["text"] == text
