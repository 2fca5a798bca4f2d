"""An engine that says what its prompt tells it to. As a program, it is `strata serve` with that engine."""

import itertools
import random
import re
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np

import strata
from strata import Choice, Config, Finish, RequestError, Sampling, Timings, Update
from strata.cli import main
from strata.formats.gguf import ModelFile
from strata.text.stream import TextStream
from tests.text.speakers import Speaker

FOR_EVER = "[for ever]"


def saying(*replies):
    """Words for a message. The model gives the first reply, and the next after each turn of tool results."""
    return "".join(f"[say {reply.encode().hex()}]" for reply in replies)


class ScriptedEngine:
    """Where a constraint forbids the script, or the script says FOR_EVER, it draws tokens by the seed.

    A step waits for `gate`, and raises what `failures` holds. `prompts` has the text of every prompt so far.
    """

    def __init__(self, model="xml", config=None, progress=None, template=None):
        speaker = Speaker(model, template)
        self.tokenizer, self.template = speaker.tokenizer, speaker.template
        self.config = config or Config()
        self.file = ModelFile((Path("/models/scripted.gguf"),), speaker.metadata, {})
        self.image_processor, self.asleep = speaker.image_processor, False
        self.vocabulary = self.tokenizer.size + 3
        context = self.config.max_context or 2**18
        self.plan = SimpleNamespace(
            max_context=context, on_gpu=False, capacity=SimpleNamespace(pages=64, sequences=self.config.parallel)
        )
        self.stages = []
        self.sampling, self.device, self.fingerprint = Sampling(), "paper", "scripted"
        self.retrieval = SimpleNamespace(require_output_head=lambda: None, writes_text=True)
        self.gate, self.failures, self.prompts, self.requests = threading.Event(), [], [], []
        self.gate.set()
        self._jobs, self._ended, self._ids = {}, [], itertools.count()

    busy = property(lambda self: bool(self._jobs or self._ended))
    running = property(lambda self: min(len(self._jobs), self.config.parallel))
    waiting = property(lambda self: len(self._jobs) - self.running)
    free_pages = property(lambda self: 64 - self.running)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        pass

    def load(self):
        self.gate.wait()

    def sleep(self):
        self.asleep = True

    def expert_uses(self):
        return 900, 100

    def expert_map(self):
        return np.random.default_rng(0).random((48, 512)) < 0.2

    def submit_group(self, requests):
        return [self.submit(request) for request in requests]

    def submit(self, request):
        self.prompts.append(self.tokenizer.decode(request.prompt))
        self.requests.append(request)
        job = _Job(next(self._ids), request, self)
        self._jobs[job.id] = job
        return job.id

    def cancel(self, request_id):
        if job := self._jobs.pop(request_id, None):
            self._ended.append(job.update(None, "cancelled"))

    def step(self):
        self.gate.wait()
        self.asleep = False
        if self.failures:
            raise self.failures.pop()
        updates, self._ended = self._ended, []
        for job in list(self._jobs.values())[: self.config.parallel]:
            updates.append(job.advance())
            if updates[-1].finish:
                del self._jobs[job.id]
        return updates


class _Job:
    def __init__(self, request_id, request, engine):
        self.id, self.request, self.tokenizer = request_id, request, engine.tokenizer
        prompt = engine.prompts[-1]
        scripts = list(re.finditer(r"(?:\[say [0-9a-f]*\])+", prompt))
        reply = ""
        if scripts:
            replies = re.findall(r"say ([0-9a-f]*)", scripts[-1][0])
            results = len(re.findall(r"(?:<\|im_start\|>tool\n[^|]*\|im_end\|>\n?)+", prompt[scripts[-1].end() :]))
            reply = bytes.fromhex(replies[min(results, len(replies) - 1)]).decode()
        if prompt.endswith("</think>\n\n"):
            reply = reply.rpartition("</think>\n\n")[2]
        self.endless = FOR_EVER in prompt
        self.script = self.tokenizer.encode(reply) + ([] if self.endless else [self.tokenizer.eos_id])
        room = engine.plan.max_context - len(request.prompt)
        self.room = room if request.max_new is None else min(room, request.max_new)
        self.random = random.Random(request.sampling.seed)
        self.text = TextStream(self.tokenizer, request.stop)
        self.count = 0

    def advance(self):
        if not self.room:
            return self.update(None, "length")
        try:
            token = self.choose()
        except RequestError as error:
            return self.update(None, "error", error)
        self.count += 1
        if token < self.tokenizer.size:
            self.text.push(token)
        ended = self.text.stopped or token in self.request.end_ids(self.tokenizer.stop_ids)
        others = tuple((other, -1.0 - other / 3) for other in range(65, 65 + self.request.logprobs))
        choice = Choice(token, -((token * 7 % 11) ** 2) / 60, others)
        return self.update(choice, "stop" if ended else "length" if self.count == self.room else None)

    def choose(self):
        if self.endless:
            time.sleep(0.002)
        token = self.script[0] if self.script else self.random.choice(b"abc ")
        constraint = self.request.constraint
        if constraint and (mask := constraint.masks([])[0]) is not None:
            allowed = np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist()
            if token not in allowed:
                token = self.tokenizer.eos_id if self.tokenizer.eos_id in allowed else self.random.choice(allowed)
        if constraint:
            constraint.accept(token)
        if self.script[:1] == [token]:
            del self.script[0]
        return token

    def update(self, choice, reason, error=None):
        prompt = {"cache_n": 1, "prompt_n": len(self.request.prompt) - 1, "prompt_ms": 2.0}
        drafts = {"draft_n": 4, "draft_n_accepted": 3}
        timings = Timings(**prompt, **drafts, predicted_n=self.count, predicted_ms=5.0 * self.count)
        finish = reason and Finish(reason=reason, seed=self.request.sampling.seed, timings=timings, error=error)
        return Update(request_id=self.id, choice=choice, finish=finish)


if __name__ == "__main__":
    strata.Engine = ScriptedEngine
    sys.modules["strata.cli.serve"].locate = lambda style, *_: style
    sys.exit(main(["serve", "--model", "xml", *sys.argv[1:]]))
