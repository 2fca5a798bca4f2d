"""Measure how far llama.cpp's and Strata's arithmetic move a GraniteMoe model's predictions.

    python bench/quality.py granite-q8_0.gguf ibm-granite/granite-3.1-1b-a400m-instruct llama.cpp/bin

The reference is transformers in float32 on the file's own weights, dequantized by the gguf package, so the error of
quantizing the weights is not counted. Every side reads the same ids, and every position is scored on float32 logits.

A llama.cpp built with BLAS, as conda-forge's is, multiplies dense matrices in float32 when a batch has 32 tokens or
more. Pass --llama-flags='-ub 16' to measure the kernels with 8-bit activations, which it generates text with.
"""

import argparse
import functools
import hashlib
import inspect
import json
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from pydoc_data.topics import topics

import gguf
import numpy as np
import torch
from transformers import AutoConfig, AutoTokenizer, GraniteMoeForCausalLM

import strata

LIMIT = 1.25
BLOCK = 64  # neighbouring positions err together, so standard errors count blocks of them


def default_text() -> str:
    """Python's language reference, then as many characters of argparse's source."""
    code = inspect.getsource(argparse)
    return "\n".join(topics[name] for name in sorted(topics))[: len(code)] + code


def call(command: list[str | Path], stdin: str = "") -> bytes:
    done = subprocess.run(command, input=stdin.encode(), capture_output=True)
    if done.returncode:
        sys.exit(f"{command[0]} failed:\n{done.stderr.decode(errors='replace')[-2000:]}")
    return done.stdout


def cut_passages(text: str, args: argparse.Namespace) -> list[str]:
    """Evenly spaced passages of --context tokens, or a few more."""
    tokenizer = AutoTokenizer.from_pretrained(args.checkpoint, clean_up_tokenization_spaces=False)
    ids = tokenizer.encode(text, add_special_tokens=False)
    count = -(-args.tokens // args.context)
    tokenize = [args.programs / "llama-tokenize", "-m", args.model, "--stdin", "--no-escape", "--ids"]

    def cut(start: int) -> str:
        for stop in range(start + args.context, start + len(ids) // count + 1):
            passage = tokenizer.decode(ids[start:stop])
            length = len(json.loads(call(tokenize, passage)))
            if length >= args.context and length % 4 == 0:  # llama-results (build 9222) aborts on other lengths
                return passage
        sys.exit(f"The text's {len(ids)} tokens are too few for {count} passages. Lower --tokens or add text.")

    return [cut(index * len(ids) // count) for index in range(count)]


class Cache:
    """One result a file, named by the model's bytes and a key."""

    def __init__(self, folder: Path, model: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        with model.open("rb") as file:
            self._model = hashlib.file_digest(file, "sha256").hexdigest()

    def file(self, key: object, suffix: str, write: Callable[[Path], object]) -> Path:
        path = self._folder / (hashlib.sha256(repr((self._model, key)).encode()).hexdigest()[:24] + suffix)
        if not path.exists():
            partial = path.with_stem(f"{path.stem}-partial")
            write(partial)
            partial.rename(path)
        return path

    def logits(self, side: str, ids: list[int], compute: Callable[[list[int]], np.ndarray]) -> np.ndarray:
        return np.load(self.file((side, ids), ".npy", lambda path: np.save(path, compute(ids))), mmap_mode="r")


def run_llama(command: list[str], passage: str, cache: Cache) -> tuple[list[int], np.ndarray]:
    """The ids that llama-results read, and its float32 logits. llama-perplexity would store only 16 bits."""

    def write(path: Path) -> None:
        prompt = path.with_suffix(".txt")
        prompt.write_bytes(passage.encode())
        call([*command, "--no-escape", "-bf", prompt, "-o", path])
        prompt.unlink()

    results = {t.name: t.data for t in gguf.GGUFReader(cache.file((command, passage), ".gguf", write)).tensors}
    ids = results["tokens"].tolist()
    return ids, results["logits"].reshape(len(ids), -1)


def reference_weights(model: Path, heads: int, kv_heads: int, layers: int) -> Iterator[tuple[str, torch.Tensor]]:
    """The file's weights in float32, under transformers' names and in its layout."""
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(model).tensors}

    def read(name: str) -> torch.Tensor:
        tensor = tensors[f"{name}.weight"]
        return torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type), dtype=torch.float32)

    def rotary(name: str, count: int) -> torch.Tensor:
        """RoPE pairs neighbouring rows in the file, and a head's two halves in transformers."""
        return read(name).unflatten(0, (count, -1, 2)).transpose(1, 2).flatten(0, 2)

    yield "model.embed_tokens.weight", read("token_embd")
    yield "model.norm.weight", read("output_norm")
    yield "lm_head.weight", read("output" if "output.weight" in tensors else "token_embd")
    for layer in range(layers):
        blk = f"blk.{layer}."
        gate_up = torch.cat([read(blk + "ffn_gate_exps"), read(blk + "ffn_up_exps")], dim=1)
        for name, weight in {
            "input_layernorm.weight": read(blk + "attn_norm"),
            "self_attn.q_proj.weight": rotary(blk + "attn_q", heads),
            "self_attn.k_proj.weight": rotary(blk + "attn_k", kv_heads),
            "self_attn.v_proj.weight": read(blk + "attn_v"),
            "self_attn.o_proj.weight": read(blk + "attn_output"),
            "post_attention_layernorm.weight": read(blk + "ffn_norm"),
            "block_sparse_moe.router.weight": read(blk + "ffn_gate_inp"),
            "block_sparse_moe.experts.gate_up_proj": gate_up,
            "block_sparse_moe.experts.down_proj": read(blk + "ffn_down_exps"),
        }.items():
            yield f"model.layers.{layer}.{name}", weight


def run_reference(model: Path, checkpoint: str, contexts: list[list[int]], cache: Cache) -> list[np.ndarray]:
    @functools.cache
    def network() -> GraniteMoeForCausalLM:
        config = AutoConfig.from_pretrained(checkpoint, tie_word_embeddings=False)
        shape = config.num_attention_heads, config.num_key_value_heads, config.num_hidden_layers
        weights = dict(reference_weights(model, *shape))
        return GraniteMoeForCausalLM.from_pretrained(None, config=config, state_dict=weights, dtype=torch.float32)

    def compute(ids: list[int]) -> np.ndarray:
        return network()(torch.tensor([ids]), use_cache=False).logits[0].numpy()

    with torch.no_grad():
        return [cache.logits(checkpoint, ids, compute) for ids in contexts]


def run_strata(model: Path, kv: str, contexts: list[list[int]], cache: Cache) -> list[np.ndarray]:
    with strata.Engine(model, strata.Config(device="cpu", kv=kv)) as engine:

        def compute(ids: list[int]) -> np.ndarray:
            return engine.generate(strata.Request(prompt=ids, max_new=0, logits=True)).logits

        return [cache.logits(engine.fingerprint, ids, compute) for ids in contexts]


def compare(reference: list[np.ndarray], side: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """At each position: KL(reference || side) in nats, and whether their likeliest tokens agree."""
    kl, agree = [], []
    for pair in zip(reference, side, strict=True):
        p, q = (torch.tensor(logits, dtype=torch.float64).log_softmax(-1) for logits in pair)
        kl.append((p.exp() * (p - q)).sum(-1).numpy())
        agree.append((p.argmax(-1) == q.argmax(-1)).numpy())
    return np.concatenate(kl), np.concatenate(agree)


def standard_error(values: np.ndarray) -> float:
    """Of the mean."""
    means = [block.mean() for block in np.array_split(values, max(len(values) // BLOCK, 2))]
    return np.std(means, ddof=1) / np.sqrt(len(means))


def table_row(name: str, kl: np.ndarray, agree: np.ndarray, baseline: np.ndarray) -> str:
    """The ratio's error is paired: positions that are hard for both sides cancel."""
    ratio = kl.mean() / baseline.mean()
    ratio_error = standard_error(kl - ratio * baseline) / baseline.mean()
    return (
        f"| {name:17} | {kl.mean():.5f} ± {standard_error(kl):.5f} | {np.median(kl):9.5f} "
        f"| {agree.mean():6.2%} | {ratio:.3f} ± {ratio_error:.3f} |"
    )


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, help="a GGUF file")
    parser.add_argument("checkpoint", help="the Hugging Face id that gives the architecture")
    parser.add_argument("programs", type=Path, help="the folder that holds llama-results and llama-tokenize")
    parser.add_argument("--text", type=Path, help="default: Python's language reference and argparse.py")
    parser.add_argument("--tokens", type=int, default=4096, help="positions to score (default: %(default)s)")
    parser.add_argument("--context", type=int, default=512, help="tokens in a passage (default: %(default)s)")
    parser.add_argument("--llama-flags", type=shlex.split, default=[], help="such as --llama-flags='-ub 16'")
    parser.add_argument("--cache", type=Path, help="keep logits here; empty it when a program changes")
    args = parser.parse_args()
    if args.tokens < 1 or not 2 <= args.context <= 2000:
        parser.error("--tokens must be positive, and --context from 2 to 2000, to fit one batch of llama.cpp")
    for path in (args.model, args.programs / "llama-results", args.programs / "llama-tokenize", args.text):
        if path and not path.is_file():
            parser.error(f"{path} is not a file")
    return args


def main() -> None:
    args = parse_arguments()
    text = args.text.read_text(encoding="utf-8") if args.text else default_text()
    passages = cut_passages(text, args)
    room = str(2 * args.context)
    command = [str(args.programs / "llama-results"), "-m", str(args.model), "-c", room, *args.llama_flags]
    with tempfile.TemporaryDirectory() as scratch:
        cache = Cache(args.cache or Path(scratch), args.model)
        results = [run_llama(command, passage, cache) for passage in passages]
        contexts = [ids for ids, _ in results]
        reference = run_reference(args.model, args.checkpoint, contexts, cache)
        baseline, agree = compare(reference, [logits for _, logits in results])
        digest = hashlib.sha256(text.encode()).hexdigest()[:12]
        print(f"{args.model.name}: {len(baseline)} positions in {len(contexts)} passages of text {digest}\n")
        print("|                   | Mean KL           | Median KL | Top-1  | Ratio         |\n|---|---|---|---|---|")
        print(table_row("llama.cpp", baseline, agree, baseline), flush=True)
        ratios = []
        for kv in ("int8", "int16"):
            scores = compare(reference, run_strata(args.model, kv, contexts, cache))
            print(table_row(f"strata --kv {kv}", *scores, baseline), flush=True)
            ratios.append(scores[0].mean() / baseline.mean())
    if max(ratios) > LIMIT:
        sys.exit(f"Strata's mean KL is more than {LIMIT} times llama.cpp's.")


if __name__ == "__main__":
    main()
