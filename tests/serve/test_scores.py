import asyncio
import threading

import numpy as np
import pytest

from strata.cpu.arithmetic import best
from strata.ops import LOGIT_ROWS
from strata.serve import scores
from strata.serve.scores import Scorer, Scores
from tests.serve.support import PATIENCE_SECONDS, eventually


@pytest.mark.parametrize("count", [0, 1, 5, 40])
def test_alternatives_are_ranked_as_the_sampler_ranks_them(count):
    rows = np.random.default_rng(0).choice(np.array([-1, -0.0, 0.0], np.float32), (9, 40))
    own = Scores(range(9), count)
    Scorer(2).add(own, rows)
    asyncio.run(own.gather())
    assert [choice.token for choice in own.choices] == [*range(1, 9)]
    assert [[token for token, _ in choice.alternatives] for choice in own.choices] == best(rows[:8], count).tolist()


def test_one_steps_rows_wait_at_most_and_none_is_scored_for_a_client_that_has_left(monkeypatch):
    allowed, scored = threading.Event(), []
    monkeypatch.setattr(scores, "log_softmax", lambda row: scored.append(row) or allowed.wait(PATIENCE_SECONDS) * row)
    own = Scores([0] * 3 * LOGIT_ROWS, 0)
    adding = threading.Thread(target=Scorer(1).add, args=[own, np.zeros((2 * LOGIT_ROWS, 2), np.float32)])
    adding.start()
    eventually(lambda: scored and len(own.futures) >= LOGIT_ROWS)
    adding.join(0.05)
    waiting, own.wanted = len(own.futures), False
    allowed.set()
    adding.join()
    asyncio.run(own.gather())
    assert (waiting, len(own.choices), len(scored)) == (LOGIT_ROWS, 2 * LOGIT_ROWS, 1)
