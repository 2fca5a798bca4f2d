"""A process that answers some prompts with a prefix cache on disk, and is then killed without closing its engine.

    python -m tests.spec.killed MODEL FOLDER PROMPTS VICTIM

PROMPTS is JSON. Unless VICTIM is 0, the kill comes sooner: in the middle of writing the file of that number.
"""

import itertools
import json
import os
import signal
import sys

from strata import Config, Engine, Request
from strata.cache.entries import Entry


def main(model, folder, prompts, victim):
    write, numbers = Entry.write, itertools.count(1)

    def dying(entry, file, key):
        write(entry, file, key)
        if next(numbers) == int(victim):
            file.truncate(100)
            os.kill(os.getpid(), signal.SIGKILL)

    Entry.write = dying
    engine = Engine(model, Config(device="cpu", threads=1, prompt_cache_dir=folder))
    for prompt in json.loads(prompts):
        engine.generate(Request(prompt=prompt, max_new=1))
    os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main(*sys.argv[1:])
