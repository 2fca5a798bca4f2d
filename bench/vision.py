"""Measure a vision encoder of the flagship's size, with random weights, beside a model in little VRAM.

    python -m bench.vision twin-00001-of-00002.gguf

The model's vocabulary must have Qwen's three image markers. Prints a line of JSON as each part ends. Fails unless a
1280 x 720 image is encoded in at most twice the time of transformers' bf16 encoder, the cap on VRAM holds, and decoding
after an image keeps 97% of its speed.

encode_ms     from resized pixels in RAM to rows in RAM. `after_decoding_ms` includes shrinking the expert cache
transformers  from normalized pixels in VRAM to rows in VRAM, with PyTorch's fused attention
decode        tokens/s of random answers, which follow images and texts of the same length in turn
"""

import argparse
import dataclasses
import json
import os
import statistics
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import torch

from bench.versus.profile import charges, tracing
from strata import Config, Engine
from strata.cli.speed import random_request
from strata.sizes import parse_size
from tests.vision.support import TINY, QwenEncoder, noise

SCREENSHOT, PHOTO = (720, 1280), (3024, 4032)
ON_GPU = torch.cuda.is_available()


def milliseconds(work):
    start = time.perf_counter()
    work()
    if ON_GPU:
        torch.cuda.synchronize()
    return round(1000 * (time.perf_counter() - start), 1)


def median_ms(work, repeats):
    return statistics.median_low([milliseconds(work) for _ in range(1 + repeats)][1:])


def show(figures):
    print(json.dumps(figures), flush=True)
    return figures


@contextmanager
def watching_vram():
    """Yields a list of the card's use in bytes, which grows until the block ends. Nothing else may use the card."""
    used, done = [0], threading.Event()

    def watch():
        while ON_GPU and not done.wait(0.002):
            free, total = torch.cuda.mem_get_info(0)
            used.append(total - free)

    (thread := threading.Thread(target=watch)).start()
    try:
        yield used
    finally:
        done.set()
        thread.join()


def with_image(engine, image, answer, seed):
    request = random_request(engine, 1, answer, seed)
    return dataclasses.replace(request, prompt=[engine.image_processor.placeholder, 0], images=[image])


def measure_encoding(engine, size, repeats):
    def encode():
        engine._backend.encode(image.tiles)

    def after_decoding(seed):
        engine.generate(random_request(engine, 1, 4, seed))
        return milliseconds(encode)

    pixels = noise(*size)
    image = engine.read_image(pixels)
    figures = {"tokens": len(image.tokens), "resize_ms": median_ms(lambda: engine.read_image(pixels), 3)}
    figures["encode_ms"] = median_ms(encode, repeats)
    figures["after_decoding_ms"] = statistics.median(map(after_decoding, range(3)))
    return image, figures


def measure_decoding(engine, size, tokens, answer):
    def speed(request):
        return round(engine.generate(request).finish.timings.predicted_per_second, 1)

    speed(random_request(engine, 1, answer, 100))  # to warm the expert cache
    figures = {"before": speed(random_request(engine, tokens, answer, 101)), "after_image": [], "after_text": []}
    for seed in range(3):
        image = engine.read_image(noise(*size, seed))
        figures["after_image"].append(speed(with_image(engine, image, answer, 110 + seed)))
        figures["after_text"].append(speed(random_request(engine, tokens, answer, 120 + seed)))
    return figures


def measure_vram(engine, sizes):
    """Apart from the timings, since the watcher calls the driver. The largest image is a photograph."""
    with watching_vram() as used:
        for seed, size in enumerate(sizes, 200):
            engine.generate(with_image(engine, engine.read_image(noise(*size, seed)), 8, seed))
    return {"peak_vram_gib": round(max(used) / 2**30, 3)}


def profile(engine, image):
    """[microseconds, launches] of each kernel. The copies of the weights run beside them, and are left out."""
    with tracing() as kernels:
        engine._backend.encode(image.tiles)
    found = charges([kernel for kernel in kernels if not kernel[0].startswith("Memcpy")], 1)
    return {name: [round(number) for number in pair] for name, pair in found.items()}


@torch.no_grad()
def measure_transformers(encoder, image, repeats):
    from transformers.models.qwen3_5 import Qwen3_5VisionConfig, Qwen3_5VisionModel

    sizes = {"depth": encoder.layers, "hidden_size": encoder.width, "intermediate_size": encoder.hidden}
    sizes |= {"num_heads": encoder.heads, "patch_size": encoder.patch, "out_hidden_size": encoder.model_width}
    config = Qwen3_5VisionConfig(**sizes, num_position_embeddings=encoder.table_side**2, attn_implementation="sdpa")
    rows, columns = (2 * side for side in image.grid)
    with torch.device("cuda" if ON_GPU else "cpu"):
        model = Qwen3_5VisionModel(config).bfloat16().eval()
        pixels = torch.randn(rows * columns, 6 * encoder.patch**2, dtype=torch.bfloat16)
        grid = torch.tensor([[1, rows, columns]])
    model(pixels, grid)
    return {"transformers_ms": median_ms(lambda: model(pixels, grid), repeats)}


def complaints(figures, cap):
    decoded = figures["decode"]
    kept = statistics.mean(decoded["after_image"]) / statistics.mean([decoded["before"], *decoded["after_text"]])
    ratios = show({"time_ratio": round(figures["encode_ms"] / figures["transformers_ms"], 2), "kept": round(kept, 3)})
    if ratios["time_ratio"] > 2:
        yield "Encoding takes more than twice transformers' time."
    if kept < 0.97:
        yield "Decoding is over 3% slower after an image."
    if figures["peak_vram_gib"] > cap / 2**30:
        yield "The cap on VRAM did not hold."


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--vram", default="11GiB")
    parser.add_argument("--answer", type=int, default=200, help="tokens of each answer (default: %(default)s)")
    parser.add_argument("--tiny", action="store_true", help="rehearse with a model of tests/fixtures/vision")
    args = parser.parse_args()
    encoder, sizes, repeats = (TINY, [(64, 64), (96, 96)], 2) if args.tiny else (QwenEncoder(), [SCREENSHOT, PHOTO], 9)
    config = Config(vram=args.vram if ON_GPU else "auto", parallel=1, spec=0, prompt_cache=0)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["STRATA_CACHE"] = folder  # so the GPU is checked against numpy, and no earlier run chose its experts
        text_only = Engine(args.model, config).plan
        with Engine(
            args.model, dataclasses.replace(config, mmproj=encoder.write(Path(folder, "mmproj.gguf")))
        ) as engine:
            engine.load()
            show({"expert_slots": engine.plan.expert_slots, "without_encoder": text_only.expert_slots})
            tokens = engine.image_processor.rows(*sizes[0]) + 1
            figures = show({"decode": measure_decoding(engine, sizes[0], tokens, args.answer)})
            image, encoding = measure_encoding(engine, sizes[0], repeats)
            figures |= show(encoding) | show(measure_vram(engine, sizes))
            if ON_GPU:
                show({"kernels": profile(engine, image)})
    figures |= show(measure_transformers(encoder, image, repeats))
    sys.exit(" ".join(complaints(figures, parse_size(args.vram, "--vram"))) or None)


if __name__ == "__main__":
    main()
