"""A scripted engine for the page's tests, whose prompts stay readable and whose answers can be held at any token."""

import math
import time
from collections import deque

import numpy as np

from strata import Update
from tests.serve.scripted import ScriptedEngine


class Storyteller(ScriptedEngine):
    """Gives the `replies` in turn, and holds them once it has written `allowance` tokens.

    While it holds an answer, it reports each `PromptProgress` that is put into `progress`. Its expert cache has a hit
    rate of 90% and changes with every token.
    """

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.replies, self.progress = deque(), deque()
        self.allowance, self.written = math.inf, 0
        self._warmth = np.random.default_rng(0).random((48, 512))

    def expert_uses(self):
        return 10**6 + 9 * self.written, 10**6 + self.written

    def expert_map(self):
        return (self._warmth + self.written / 4096) % 1 < 0.25

    def submit(self, request):
        request_id = super().submit(request)
        reply = self.replies.popleft() if self.replies else "</think>\n\nYes."
        self._jobs[request_id].script = [*self.tokenizer.encode(reply), self.tokenizer.eos_id]
        return request_id

    def step(self):
        if self.allowance > 0 or self._ended:
            updates = super().step()
            written = sum(update.choice is not None for update in updates)
            self.allowance -= written
            self.written += written
            return updates
        time.sleep(0.02)
        return [Update(request_id=job, progress=self.progress.popleft()) for job in self._jobs if self.progress]
