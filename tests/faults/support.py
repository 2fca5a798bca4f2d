"""Ways to make things fail, and to damage a copy of a model."""

import itertools
import os
import shutil

import pytest

from strata.mapping import origin
from tests.spec.support import STATELESS, TRAINED

every_model = pytest.mark.parametrize("model", [TRAINED, STATELESS], ids=["hybrid", "stateless"])
every_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])

TABLE = "per_layer_token_embd.weight"


def fail(patch, owner, name, error, calls=range(2**62)):
    """Make those calls of a function raise `error`, counting from 0. Returns a list that grows with each that does."""
    real, count, failed = getattr(owner, name), itertools.count(), []

    def failing(*args, **keywords):
        if (call := next(count)) in calls:
            failed.append(call)
            raise error
        return real(*args, **keywords)

    patch.setattr(owner, name, failing)
    return failed


def failure(answer, kind, *phrases):
    """Whether an answer ended in a one-line error of this kind, with a cause, a remedy and all the phrases."""
    error, line = answer.finish.error, str(answer.finish.error)
    assert answer.finish.reason == "error" and isinstance(error, kind), answer.finish
    assert line.isprintable() and ". " in line and all(str(phrase) in line for phrase in phrases), line
    return True


def begin(engine, request):
    """Submit a request, and step until its answer has begun."""
    request_id = engine.submit(request)
    while not engine.step():
        pass
    return request_id


def old_copy(model, folder):
    """Its time is long past, as a model's is, so that a write within the clock's tick still changes it."""
    path = shutil.copyfile(model, folder / "model.gguf")
    os.utime(path, (0, 0))
    return path


def overwrite(view, data):
    """Write to the place of a view in its file."""
    file, offset = origin(view)
    with file.path.open("r+b") as stream:
        stream.seek(offset)
        stream.write(data)
