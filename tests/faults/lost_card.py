"""As a program, `strata` with a GPU that fails for good after three tokens. On the CPU, numpy stands in for it."""

import itertools
import sys

import torch

from strata.cli import main
from strata.cpu.ops import CpuOps
from strata.gpu.device import vram_errors
from strata.text.stream import TextStream

CAUSE = "an illegal memory access was encountered"


def lost(*args):
    raise torch.AcceleratorError(f"CUDA error: {CAUSE}\nCUDA kernel errors might be asynchronously reported")


def lose_after(count):
    real, tokens = TextStream.push, itertools.count(1)

    def push(self, token):
        if next(tokens) == count:
            torch.cuda.synchronize = torch.cuda.Stream.synchronize = torch.cuda.Event.synchronize = lost
            CpuOps.embed = vram_errors()(lost)
        return real(self, token)

    TextStream.push = push


if __name__ == "__main__":
    lose_after(3)
    sys.exit(main())
