from contextlib import ExitStack

import pytest

from strata import Config, Engine
from tests.spec.support import CONTEXT, TRAINED, audit, overlapping

PLACES = {"numpy": {"device": "cpu"}, "resident": {"device": "cuda"}, "cached": {"device": "cuda", "expert_cache": 5}}


@pytest.fixture(params=[pytest.param(name, marks=[] if name == "numpy" else pytest.mark.gpu) for name in PLACES])
def place(request):
    return request.param


@pytest.fixture(scope="package")
def _loaded():
    with ExitStack() as stack:
        yield {}, stack


@pytest.fixture
def engines(place, _loaded):
    """Gives an idle engine with an empty prefix cache. Tests share it, since a GPU takes a while to load one."""
    (loaded, stack), used = _loaded, []

    def get(model=TRAINED, **settings):
        config = Config(**{"max_context": CONTEXT, "threads": 1, "spec_fixed": True, **PLACES[place], **settings})
        if (model, config) not in loaded or loaded[model, config].busy:
            loaded[model, config] = stack.enter_context(Engine(model, config))
        used.append(engine := overlapping(loaded[model, config]))
        engine._allocator.reset()
        return engine

    yield get
    for engine in used:
        audit(engine)
        assert engine.free_pages == engine.plan.capacity.pages
