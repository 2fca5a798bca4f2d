"""Every write to a cache. As a program, it does one on a disk that takes only so many bytes of a file:

    python -m tests.faults.writers WRITER full|kill|none BYTES

The write that crosses that size is cut there. Then it fails, or the process is killed. Otherwise the program prints a
hash of what a start would use. The environment says where the caches and the Hub are.
"""

import hashlib
import os
import resource
import signal
import sys
from pathlib import Path

from strata.errors import StrataError
from strata.formats.gguf import ModelFile
from strata.formats.locate import locate

FIXTURES = Path(__file__).parents[1] / "fixtures"


def conversion():
    return locate(FIXTURES / "qwen3/checkpoint").read_bytes()


def head():
    from strata.formats.heads import with_head

    model = with_head(ModelFile.open(FIXTURES / "qwen35/model.gguf"), FIXTURES / "qwen35/mtp.safetensors")
    return b"".join(tensor.data.tobytes() for tensor in model.tensors.values())


def download():
    return locate("owner/repo:Q8_0").read_bytes()


def usage():
    """A start reads the record, and its end writes one."""
    import numpy as np

    from strata.gpu.experts.usage import load_usage, save_usage
    from strata.models import read_network

    layers = read_network(ModelFile.open(FIXTURES / "qwen3moe/model.gguf")).inventory.experts
    found = load_usage(layers)
    save_usage(layers, np.ones_like(found))
    return found.tobytes()


def model_hash():
    from strata.cache import identity
    from strata.formats.progress import silent

    return identity.model_hash([FIXTURES / "llama/model.gguf"], silent).encode()


def kernel():
    """Triton's own cache, which needs no GPU to be filled."""
    import triton
    from triton.backends.compiler import GPUTarget

    from tests.faults.kernel import fill

    source = triton.compiler.ASTSource(fill, {"out": "*i32"})
    return triton.compile(source, GPUTarget("cuda", 90, 32)).asm["cubin"]


def main(writer, fault, size):
    if fault == "kill":
        signal.signal(signal.SIGXFSZ, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
    if fault != "none":
        resource.setrlimit(resource.RLIMIT_FSIZE, (int(size), int(size)))
    try:
        print(hashlib.sha256(globals()[writer]()).hexdigest())
    except StrataError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    sys.dont_write_bytecode = True
    main(*sys.argv[1:])
