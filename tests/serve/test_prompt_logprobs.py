import asyncio
import threading

import numpy as np
import pytest

from strata.cpu.arithmetic import best
from strata.engine import scoring
from strata.ops import LOGIT_ROWS
from strata.serve.prompt_logprobs import PromptLogprobs, Scorer
from tests.serve.support import PATIENCE_SECONDS, eventually


@pytest.mark.parametrize("count", [0, 1, 5, 40])
def test_alternatives_are_ranked_as_the_sampler_ranks_them(count):
    rows = np.random.default_rng(0).choice(np.array([-1, -0.0, 0.0], np.float32), (9, 40))
    scores = PromptLogprobs(range(9), count)
    Scorer(2).add(scores, rows)
    asyncio.run(scores.gather())
    assert [choice.token for choice in scores.choices] == [*range(1, 9)]
    assert [[token for token, _ in choice.alternatives] for choice in scores.choices] == best(rows[:8], count).tolist()


def test_one_steps_rows_wait_at_most_and_none_is_scored_for_a_client_that_has_left(monkeypatch):
    allowed, scored = threading.Event(), []
    monkeypatch.setattr(scoring, "log_softmax", lambda row: scored.append(row) or allowed.wait(PATIENCE_SECONDS) * row)
    scores = PromptLogprobs([0] * 3 * LOGIT_ROWS, 0)
    adding = threading.Thread(target=Scorer(1).add, args=[scores, np.zeros((2 * LOGIT_ROWS, 2), np.float32)])
    adding.start()
    eventually(lambda: scored and len(scores.futures) >= LOGIT_ROWS)
    adding.join(0.05)
    waiting, scores.cancelled = len(scores.futures), True
    allowed.set()
    adding.join()
    asyncio.run(scores.gather())
    assert (waiting, len(scores.choices), len(scored)) == (LOGIT_ROWS, 2 * LOGIT_ROWS, 1)
