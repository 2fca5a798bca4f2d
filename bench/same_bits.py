"""Check on a model of your own that `strata run` and `strata score` give the GPU and numpy the same bytes.

    python bench/same_bits.py granite-iq3_s.gguf

Prints a hash for each command and placement of the experts, and fails if a command's hashes differ.
"""

import argparse
import hashlib
import json
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics

PLACEMENTS = (
    "--device cpu",
    "--device cuda",
    "--device cuda --expert-cache 0",
    "--device cuda --expert-cache 1",
    "--device cuda --expert-cache 100 --prefill 50",
    "--device cuda --expert-cache 100 --pcie-frac 0.5",
)
QUESTION = [
    "--system",
    "Be brief.",
    "Explain how a hash table grows.",
    "--max-new",
    "48",
    "--seed",
    "1",
    "--logprobs",
    "5",
]


def measure(model: str, placement: str) -> tuple[str, str, str]:
    """The hashes of the answer with its log-probabilities and of the scored logits, and the answer's text."""

    def strata(command: str, *flags: str | Path) -> dict:
        line = [sys.executable, "-m", "strata", command, "--model", model, "--max-context", "1024", "--json"]
        done = subprocess.run([*line, *placement.split(), *flags], capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr)
        return json.loads(done.stdout)

    answer = strata("run", *QUESTION)
    with tempfile.TemporaryDirectory() as folder:
        text, logits = Path(folder, "text.txt"), Path(folder, "logits.npy")
        text.write_text(topics["exceptions"][:1300], encoding="utf-8")
        scored = (
            repr(strata("score", "--text-file", text, "--logits", logits)["perplexity"]).encode() + logits.read_bytes()
        )
    answered = json.dumps(answer | {"timings": None}).encode()
    return hashlib.sha256(answered).hexdigest()[:16], hashlib.sha256(scored).hexdigest()[:16], answer["text"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--jobs", type=int, default=1, help="placements to run at once (default: %(default)s)")
    args = parser.parse_args()
    with ThreadPoolExecutor(args.jobs) as pool:
        results = list(pool.map(lambda placement: measure(args.model, placement), PLACEMENTS))
    for placement, (run, score, _) in zip(PLACEMENTS, results, strict=True):
        print(f"run {run}  score {score}  {placement}")
    print(results[0][2])
    if len(set(results)) > 1:
        sys.exit("The bytes differ.")


if __name__ == "__main__":
    main()
