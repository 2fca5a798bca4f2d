"""A model's hash, and a cache of those already computed, which also serves to find a model by its hash."""

import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import chain
from pathlib import Path

from strata.cpu.workers import available_cores
from strata.errors import ModelError, read_errors
from strata.formats.atomic import replacing
from strata.formats.cache import cache_folder
from strata.formats.gguf import ModelFile
from strata.formats.progress import Progress, tally
from strata.mapping import in_memory, origin
from strata.ops import Inventory

PIECE_BYTES = 64 << 20  # part of the receipt's format

_READ_BYTES = 1 << 20


def digest(hashes: Sequence[str]) -> str:
    """The SHA-256 of some hashes, written one to a line."""
    return hashlib.sha256("".join(f"{line}\n" for line in hashes).encode()).hexdigest()


def model_bytes(shards: Sequence[Path]) -> int:
    return sum(shard.stat().st_size for shard in shards)


def model_hash(shards: Sequence[Path], progress: Progress) -> str:
    """The digest of the SHA-256 of each piece of each shard. It is computed again only when a shard has changed."""
    shards = [shard.absolute() for shard in shards]
    record = _records() / f"{hashlib.sha256(os.fsencode(shards[0])).hexdigest()[:16]}.json"
    state, known = _state(shards), _read(record)
    if known and known["seal"] == digest([state, known["hash"]]):
        return known["hash"]

    found = digest(_piece_hashes(shards, progress))
    if _state(shards) != state:
        raise ModelError(f"{shards[0]} changed while it was being hashed. Wait until it is whole, and try again.")
    with suppress(OSError), replacing(record) as scratch:  # without a record, it only takes longer
        scratch.write_text(json.dumps({"path": str(shards[0]), "hash": found, "seal": digest([state, found])}))
    return found


def opened_hash(file: ModelFile, progress: Progress) -> str:
    """`model_hash` of a model that is in use. Its paths must still name the files that it reads."""
    with read_errors(file.paths[0]):
        found = model_hash(file.paths, progress)
        for mapped in {place[0] for tensor in file.tensors.values() if (place := origin(tensor.data))}:
            with mapped.reading():
                if not os.path.samestat(os.fstat(mapped.descriptor), mapped.path.stat()):
                    raise ModelError(f"{mapped.path} has been replaced since it was opened. Start again.")
    return found


def dense_hash(inventory: Inventory) -> str:
    """Of some parts' vectors and dense matrices. For a draft head, those are the weights that fill its KV cache."""
    vectors = (vector.values.tobytes() for vector in inventory.vectors)
    matrices = (in_memory(part.data).tobytes() for matrix in inventory.matrices for part in matrix.parts)
    return digest([hashlib.sha256(data).hexdigest() for data in chain(vectors, matrices)])


def last_seen(wanted: str) -> Iterator[Path]:
    """Where models of this hash were when they were hashed."""
    for record in sorted(_records().glob("*.json")):
        if (known := _read(record)) and known["hash"] == wanted:
            yield Path(known["path"])


def _records() -> Path:
    return cache_folder() / "model-hashes"


def _read(record: Path) -> dict[str, str] | None:
    with suppress(OSError, ValueError, KeyError, TypeError):
        fields = json.loads(record.read_bytes())
        return {key: str(fields[key]) for key in ("path", "hash", "seal")}
    return None


def _state(shards: Sequence[Path]) -> str:
    """What changes when a shard is rewritten. A copy can keep the size and mtime, but not the ctime."""
    return repr([(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino) for stat in map(Path.stat, shards)])


def _piece_hashes(shards: Sequence[Path], progress: Progress) -> list[str]:
    advance = tally(progress, "Hashing the model", model_bytes(shards))

    def hashed(piece: tuple[Path, int]) -> str:
        shard, start = piece
        hasher, left = hashlib.sha256(), PIECE_BYTES
        with shard.open("rb") as file:
            file.seek(start)
            while data := file.read(min(_READ_BYTES, left)):
                hasher.update(data)
                left -= len(data)
        advance(PIECE_BYTES - left)
        return hasher.hexdigest()

    pieces = [(shard, start) for shard in shards for start in range(0, shard.stat().st_size, PIECE_BYTES)]
    pool = ThreadPoolExecutor(min(available_cores(), 16))
    try:
        return list(pool.map(hashed, pieces))
    finally:
        pool.shutdown(cancel_futures=True)
