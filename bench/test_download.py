"""How fast a download is written, journalled and hashed when the link is no limit. The server shares the process."""

import random
import shutil

from strata.formats.locate import locate
from tests.formats.conftest import hub  # noqa: F401 (a fixture)
from tests.formats.samples import entry, gguf_bytes

BYTES = 256 << 20


def test_download(benchmark, report, hub):  # noqa: F811
    data = gguf_bytes([], [entry("weights", (BYTES // 4,))], random.Random(0).randbytes(1 << 20) * (BYTES >> 20))
    hub.files = {"m-Q8_0.gguf": data}
    hub.checksums = {"m-Q8_0.gguf": hub.checksum("m-Q8_0.gguf")}

    def empty_the_cache():
        shutil.rmtree(hub.folder, ignore_errors=True)

    path = benchmark.pedantic(lambda: locate("owner/repo:Q8_0"), setup=empty_the_cache, rounds=3)
    assert path.stat().st_size == len(data)
    report(mb_per_second=lambda seconds: len(data) / 1e6 / seconds)
    empty_the_cache()
