"""`strata run --device cpu` as a process of its own, so that its peak memory is its own too."""

import json
import os
import subprocess
import sys
import time

import numpy as np

from strata.formats.locate import DEFAULT_MODEL
from strata.quant.types import WeightType
from tests.synthetic import Model

PROMPT, ANSWER = 256, 64


def test_run(benchmark, report, pytestconfig, tmp_path):
    model = pytestconfig.getoption("--cpu-model") or Model(types=(WeightType.Q8_0,)).write(tmp_path / "model.gguf")
    (ids := tmp_path / "ids.txt").write_text(str(np.random.default_rng(0).integers(20, 300, PROMPT).tolist()))
    flags = f"--device cpu --max-new {ANSWER} --seed 0 --ignore-eos --json".split()
    command = [sys.executable, "-m", "strata", "run", "--model", model, "--tokens-file", ids, *flags]
    runs = []

    def run():
        start = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            answer, (_, status, usage) = json.load(process.stdout), os.wait4(process.pid, 0)
        assert (status, len(answer["token_ids"])) == (0, ANSWER)
        cores = (usage.ru_utime + usage.ru_stime) / (time.perf_counter() - start)
        runs.append(
            (answer["timings"]["prompt_per_second"], answer["timings"]["predicted_per_second"], usage.ru_maxrss, cores)
        )

    benchmark.pedantic(run, rounds=3)
    prompt, decode, kibibytes, cores = np.median(runs, axis=0).tolist()
    figures = report(
        prompt=lambda _: prompt,
        decode=lambda _: decode,
        peak_gb=lambda _: kibibytes * 1024 / 1e9,
        cores=lambda _: cores,
    )
    if figures and model == DEFAULT_MODEL:
        assert figures["decode"] >= 3 and figures["prompt"] >= 15 and figures["peak_gb"] < 4
