"""What is measured, in which loads of which engine, and under what names the results are kept."""

from typing import NamedTuple

RESIDENT, DRAFTS, CAPPED_DRAFTS = "resident", "drafts", "capped drafts"
CAP, CAPPED_GAIN = "11GiB", 0.98  # what a 12 GB card leaves beside a desktop, and what drafts must keep there
README_CONTEXT, README_STREAMS = 32768, 4  # CAPPED_DRAFTS has the settings of the README's `serve --mtp` line
FORCED_GAINS = {1: 1.8, 4: 1.15, 8: 1.0}  # what drafts must gain, by the number of streams


class Probe(NamedTuple):
    """One result of a load. `tokens` is a prompt's length, or the depth at which decoding starts.

    prompt, decode          medians of three rounds, each with a prompt of its own
    long-prompt, long-decode  one prompt, and three rounds of decoding that follow it
    the others              see ours.py
    """

    kind: str
    tokens: int = 1
    streams: int = 1

    def __str__(self):
        return f"{self.kind} {self.streams}x{self.tokens}"


class Load(NamedTuple):
    """A process. Strata's `placement` is one of the three above, or a cap; llama.cpp's is resident or its cache."""

    engine: str
    placement: str
    probes: tuple[Probe, ...]


class Row(NamedTuple):
    """`placement` is one of the three above, CAP or small. A row with a `required` ratio to llama.cpp runs on both."""

    title: str
    placement: str
    probe: Probe
    required: float | None = None
    needs: tuple[str, ...] = ()  # the rows that it is measured against


ROWS = {
    "hashes": Row("Hashes of the logits", RESIDENT, Probe("hashes")),
    "decode": Row("Decode, experts resident, no drafts", RESIDENT, Probe("decode"), 2.5),
    "decode-32k": Row("Decode at depth {tokens:,}, resident", RESIDENT, Probe("decode", 32768), 2.0),
    **{
        f"streams-{count}": Row("{streams} streams, resident, in all", RESIDENT, Probe("decode", 1, count), ratio)
        for count, ratio in {4: 2.2, 8: 2.2, 16: 1.9, 17: 1.5, 32: 1.5, 64: 1.5}.items()
    },
    **{
        f"prompt-{length}": Row("Prompt of {tokens:,}, resident", RESIDENT, Probe("prompt", length), ratio)
        for length, ratio in {28: 1.5, 101: 1.5, 256: 1.2, 512: 1.2, 1024: 1.3}.items()
    },
    "prompt-4k": Row("Prompt of {tokens:,}, resident", RESIDENT, Probe("prompt", 4096), 1.5),
    "prompt-32k": Row("Prompt of {tokens:,}, resident", RESIDENT, Probe("prompt", 32768), 1.1),
    "small-decode": Row("Decode in {vram}", "small", Probe("decode"), 3.0),
    "small-prompt-512": Row("Prompt of {tokens:,} in {vram}", "small", Probe("prompt", 512), 1.8),
    "small-prompt-4k": Row("Prompt of {tokens:,} in {vram}", "small", Probe("prompt", 4096), 2.0),
    **{
        f"drafts-{count}": Row(
            "Drafts forced right 80% of the time, against none: {streams} at once", DRAFTS, Probe("forced", 1, count)
        )
        for count in FORCED_GAINS
    },
    "capped-drafts": Row(
        f"Drafts scripted to be right 80% of the time, against none, in {CAP}", CAPPED_DRAFTS, Probe("scripted")
    ),
    "readme-decode": Row(f"The README's settings in {CAP}: decode without drafts", CAPPED_DRAFTS, Probe("plain")),
    "readme-streams": Row("The same: {streams} streams, in all", CAPPED_DRAFTS, Probe("plain", 1, README_STREAMS)),
    "readme-vram": Row(
        "The same: peak VRAM with {streams} busy clients", CAPPED_DRAFTS, Probe("busy", 4096, README_STREAMS)
    ),
    "round": Row("A four-row round with drafts, in plain steps", DRAFTS, Probe("round"), needs=("decode",)),
    "policy": Row("Decode with drafts that never match, against none", DRAFTS, Probe("policy"), needs=("decode",)),
    "sweep": Row("Cliffs, up to {streams} streams and prompts of {tokens:,}", RESIDENT, Probe("sweep", 4096, 64)),
    "capped-sweep": Row(  # the state of 45 sequences would leave no room for experts
        f"Cliffs in {CAP}, up to {{streams}} streams and prompts of {{tokens:,}}", CAP, Probe("sweep", 4096, 33)
    ),
    "idle": Row("The GPU's idle share of decoding", RESIDENT, Probe("idle")),
    "prompt-128k": Row(
        "Time a token in a prompt of {tokens:,}, against the short prompt's",
        RESIDENT,
        Probe("long-prompt", 131072),
        needs=("prompt-4k",),
    ),
    "decode-128k": Row(
        "Decode at depth {tokens:,}, against short context", RESIDENT, Probe("long-decode", 131072), needs=("decode",)
    ),
    "profile": Row("The kernels of a decoding step", RESIDENT, Probe("profile")),
}
PLOTTED = ("decode", "prompt-4k")


def shrunk(factor):
    """The rows, with shorter prompts and depths."""
    return {
        name: row._replace(probe=row.probe._replace(tokens=-(-row.probe.tokens // factor)))
        for name, row in ROWS.items()
    }


def loads(rows, plotted, caps, caches):
    """In the order of their worth. The first of Strata's `caps` and of llama.cpp's `caches` is for the small rows."""

    def probes(placement, wanted=lambda row: True):
        return tuple(row.probe for row in rows if row.placement == placement and wanted(row))

    hashes = probes(RESIDENT, lambda row: row.probe.kind == "hashes")
    drafts, small = probes(DRAFTS), probes("small")
    ours = [
        Load("strata", RESIDENT, probes(RESIDENT)),
        Load("strata", DRAFTS, drafts and hashes + drafts),
        Load("strata", caps[0], small and hashes + small),
        Load("strata", CAPPED_DRAFTS, probes(CAPPED_DRAFTS)),
        Load("strata", CAP, probes(CAP)),
    ]
    # llama-batched-bench would run every length with every number of streams, so several streams have their own load.
    theirs = [
        Load("llama.cpp", RESIDENT, probes(RESIDENT, lambda row: row.required and row.probe.streams == 1)),
        Load("llama.cpp", caches[0], small),
        Load("llama.cpp", RESIDENT, probes(RESIDENT, lambda row: row.required and row.probe.streams > 1)),
    ]
    more = [Load("strata", cap, hashes + plotted) for cap in caps[1:]]
    more += [Load("llama.cpp", cache, plotted) for cache in caches[1:]]
    return [load for load in (*ours, *theirs, *more) if load.probes]


def results(saved, engine, placement):
    """All that a saved comparison holds for one placement, by probe."""
    own = (load for load in saved["loads"] if (load["engine"], load["placement"]) == (engine, placement))
    return {probe: figures for load in own for probe, figures in load["results"].items()}
